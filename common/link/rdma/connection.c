/*
 * The owner's side of a link, on the main loop. Whatever calls librdmacm or a provider is a step,
 * which a thread of the blocking pool takes. A link takes one step at a time, and review() picks
 * the next.
 */
#include "common/link/rdma/connection.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/link/rdma/host.h"
#include "common/link/rdma/strerror.h"

/* The steps that set a link up. They block, and run in the blocking pool. */

enum {
	RESOLVE_TIMEOUT_MS = 3000,
	ACK_TIMEOUT_EXPONENT = 16, /* 4.096 us << 16 is 268 ms */
	RETRY_COUNT = 6,           /* 7 can mean for ever */
	READS_IN_FLIGHT_MAX = 128,
};

static struct rdma_preamble preamble_of(size_t length)
{
	return (struct rdma_preamble){htole32(RDMA_MAGIC), htole16(RDMA_VERSION),
				      htole16((uint16_t)length)};
}

static int learn_device(struct connection *connection, struct error *error)
{
	struct ibv_context *verbs = connection->id->verbs;
	struct link_info *info = &connection->link.info;

	if (verbs == NULL)
		return strerror_zero_guid(error);
	text_copy(info->device, sizeof(info->device), verbs->device->name);
	info->is_iwarp = verbs->device->transport_type == IBV_TRANSPORT_IWARP;
	connection->port_number = connection->id->port_num;
	return 0;
}

static int join_pd(struct connection *connection, struct error *error)
{
	struct rdma_cm_id *id = connection->id;

	if (connection->pd == NULL)
		return pd_create(id->verbs, &connection->pd, error);
	if (connection->pd->pd->context != id->verbs)
		return error_set(error, -EXDEV,
				 "one path's connections use both %s and %s; give each device its "
				 "own subnet, or choose a source address",
				 pd_device(connection->pd), id->verbs->device->name);
	return 0;
}

static int create_buffers(struct connection *connection, struct error *error)
{
	size_t count =
		connection_receive_count(connection) + connection->queue_params.message_count;

	connection->buffer_stride = round_down(connection->queue_params.message_bytes, 8);

	size_t size = round_up(count * connection->buffer_stride +
				       LINK_SPARE_RECEIVES * sizeof(struct rdma_header),
			       4096);
	void *pages = pages_map(size);

	if (pages == NULL)
		return error_set(error, -ENOMEM, "no memory for message buffers; free some");

	int err =
		mr_add(connection->pd, pages, size, RDMA_USE_MESSAGES, &connection->buffers, error);

	if (err < 0)
		pages_unmap(pages, size);
	return err;
}

/* All that must exist before the peer may send. The teardown undoes any part of it. */
static int equip(struct connection *connection, struct error *error)
{
	int err = port_check(connection->id, &connection->link.info.mtu, error);

	if (err == 0)
		err = join_pd(connection, error);
	if (err == 0)
		err = create_buffers(connection, error);
	if (err == 0)
		err = queues_create(&connection->queues, &connection->device_user, connection->id,
				    connection->pd, &connection->queue_params, error);
	if (err < 0)
		return err;
	connection->is_soft_roce = connection->pd->limits.vendor_id == VENDOR_SOFT_ROCE;
	connection->is_soft_iwarp = connection->pd->limits.vendor_id == VENDOR_SOFT_IWARP;
	/*
	 * A stale acknowledgement amid a READ's answer makes Soft-RoCE fail the queue pair, and
	 * report that READ as a success with only part of its data. Lost packets bring this about.
	 */
	connection->link.info.has_unsure_reads = connection->is_soft_roce;
	sender_init(connection);
	return receiver_init(connection, error);
}

static void set_ack_timeout(struct connection *connection)
{
	uint8_t exponent = ACK_TIMEOUT_EXPONENT;

	if (rdma_set_option(connection->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &exponent,
			    sizeof(exponent)) != 0)
		log_limited(
			LOG_LEVEL_WARNING,
			"cannot set the RDMA retransmission time-out (%s), so lost packets cost "
			"more time; use Linux 5.1 or later",
			strerror(errno));
}

/* A power of two, since ConnectX rounds any other number up, and would overrun its peer. */
static uint8_t reads_in_flight(int device_limit, uint8_t peer_limit)
{
	uint64_t limit = min_u64((unsigned)device_limit, peer_limit);
	uint8_t count = READS_IN_FLIGHT_MAX;

	while (count > 1 && count > limit)
		count /= 2;
	return count;
}

static struct rdma_conn_param parameters(const struct connection *connection, const void *data,
					 uint8_t size)
{
	const struct ibv_device_attr *limits = &connection->pd->limits;

	return (struct rdma_conn_param){
		.private_data = data,
		.private_data_len = size,
		.initiator_depth =
			reads_in_flight(limits->max_qp_init_rd_atom, connection->initiator_depth),
		.responder_resources =
			reads_in_flight(limits->max_qp_rd_atom, connection->responder_resources),
		.retry_count = RETRY_COUNT,
		.rnr_retry_count = RETRY_COUNT,
	};
}

/* The connector. */

/* Before rdma-core 56, resolving an address through such a device crashes inside librdmacm. */
static bool source_has_zero_guid(const struct link_route *route)
{
	struct sockaddr_storage source = route->source;
	struct device_port port;

	return (source.ss_family != AF_UNSPEC || source_towards(&route->peer, &source)) &&
	       cm_find_port(&source, &port) == -ENXIO;
}

static int setup_resolve(struct connection *connection, struct error *error)
{
	struct link_route *route = &connection->route;
	struct sockaddr *source = (struct sockaddr *)&route->source;
	uint8_t tos = (uint8_t)route->tos;
	int err = cm_create(&connection->id, error);

	if (err < 0)
		return err;
	if (source_has_zero_guid(route))
		return strerror_zero_guid(error);
	if (route->tos >= 0 &&
	    rdma_set_option(connection->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos)))
		return strerror_call(verbs_errno(), "set the type of service", error);
	if (rdma_resolve_addr(connection->id, source->sa_family != AF_UNSPEC ? source : NULL,
			      (struct sockaddr *)&route->peer, RESOLVE_TIMEOUT_MS) != 0)
		return strerror_resolution(verbs_errno(), route, error);
	return 0;
}

static int resolve_route(struct connection *connection, struct error *error)
{
	int err = learn_device(connection, error);

	if (err < 0)
		return err;
	connection->has_port_mapper = connection->link.info.is_iwarp && port_mapper_runs();
	set_ack_timeout(connection);
	if (rdma_resolve_route(connection->id, RESOLVE_TIMEOUT_MS) == 0)
		return 0;
	err = verbs_errno();
	if (socket_is_loopback(&connection->route.peer))
		return strerror_resolution(err, &connection->route, error);
	return strerror_call(err, "find an RDMA route to the server", error);
}

static void warn_of_port_mapper(const struct connection *connection, uint64_t connect_time)
{
	if (connection->has_port_mapper && connect_time >= PORT_MAPPER_WAIT)
		log_limited(LOG_LEVEL_WARNING,
			    "connecting to %s takes 10s more if its iwpmd does not answer "
			    "ours; " PORT_MAPPER_ADVICE,
			    address_of_socket(LINK_RDMA, &connection->route.peer).host);
}

static int setup_connect(struct connection *connection, struct error *error)
{
	struct rdma_request *request = &connection->request;
	int err = equip(connection, error);

	if (err < 0)
		return err;
	request->preamble = preamble_of(sizeof(*request));
	request->message_bytes = htole32(connection->queue_params.message_bytes);
	request->message_count = htole32(connection->queue_params.message_count);
	connection->initiator_depth = connection->responder_resources = READS_IN_FLIGHT_MAX;
	connection->sender.must_speak_first = true;

	struct rdma_conn_param offer = parameters(connection, request, sizeof(*request));
	uint64_t started = clock_now();

	/* Soft-iWARP returns only once its TCP connection is made, or has failed. */
	if (rdma_connect(connection->id, &offer) != 0)
		return strerror_connect(verbs_errno(), &connection->link.info, error);
	warn_of_port_mapper(connection, clock_now() - started);
	return 0;
}

static int check_acceptance(struct connection *connection, const struct cm_event *event,
			    struct error *error)
{
	struct rdma_preamble preamble;

	/* The acceptor's event may repeat the request, or carry anything. */
	if (connection->is_connected)
		return 0;
	connection->is_connected = true;
	memcpy(&preamble, event->data, sizeof(preamble));
	/* iWARP may drop the private data. */
	if (event->data_size > 0 && le32toh(preamble.magic) != RDMA_MAGIC)
		return error_set(error, -EPROTO,
				 "what listens there is not an rdma-nbd server; check the port");
	return 0;
}

/* The acceptor. */

static void setup_reject(struct rdma_cm_id *id, const char *reason)
{
	struct rdma_rejection rejection = {.preamble = preamble_of(sizeof(rejection))};

	memcpy(rejection.reason, reason, strnlen(reason, sizeof(rejection.reason)));
	/* If this fails, destroying the id rejects without a reason. */
	rdma_reject(id, &rejection, sizeof(rejection));
}

static void reject_for_our_fault(struct rdma_cm_id *id, const struct error *error)
{
	struct error reason;

	text_format(reason.text, sizeof(reason.text), "on the server, %s", error->text);
	setup_reject(id, reason.text);
}

static const char *fault_in_request(const struct rdma_request *request, size_t size)
{
	if (le32toh(request->preamble.magic) != RDMA_MAGIC)
		return "this port belongs to an rdma-nbd server; check the port";
	if (le16toh(request->preamble.version) != RDMA_VERSION || size < sizeof(*request))
		return "the server speaks another version of the RDMA link; run the same on both "
		       "ends";
	return NULL;
}

static bool take_request(struct connection *connection, const struct cm_event *event)
{
	struct error error;

	memcpy(&connection->request, event->data, sizeof(connection->request));
	connection->id = event->id;
	connection->initiator_depth = event->initiator_depth;
	connection->responder_resources = event->responder_resources;
	connection->link.info.peer = socket_copy(rdma_get_peer_addr(event->id));

	const char *fault = fault_in_request(&connection->request, event->data_size);

	if (fault != NULL) {
		setup_reject(event->id, fault);
		return false;
	}

	int err = learn_device(connection, &error);

	if (err == 0)
		err = cm_adopt(event->id, &error);
	if (err < 0) {
		log_limited(LOG_LEVEL_WARNING, "refused %s: %s",
			    address_of_socket(LINK_RDMA, &connection->link.info.peer).host,
			    error.text);
		reject_for_our_fault(event->id, &error);
	}
	return err == 0;
}

static struct connection *connection_create(struct loop *main_loop, enum connection_state state);

struct connection *setup_take_request(struct loop *main_loop, const struct cm_event *event)
{
	struct connection *connection = connection_create(main_loop, CONNECTION_REQUESTED);

	if (take_request(connection, event))
		return connection;
	rdma_destroy_id(event->id);
	free(connection);
	return NULL;
}

static int open_to_peer(struct connection *connection, struct error *error)
{
	struct rdma_preamble acceptance = preamble_of(sizeof(acceptance));

	if (le32toh(connection->request.message_bytes) != connection->queue_params.message_bytes ||
	    le32toh(connection->request.message_count) != connection->queue_params.message_count)
		return error_set(
			error, -EPROTO,
			"the two ends disagree about message buffers; run the same version "
			"on both");

	int err = equip(connection, error);

	if (err < 0)
		return err;

	struct rdma_conn_param answer = parameters(connection, &acceptance, sizeof(acceptance));

	connection->sender.must_listen_first = true;
	set_ack_timeout(connection);
	if (rdma_accept(connection->id, &answer) != 0)
		return strerror_call(verbs_errno(), "accept an RDMA connection", error);
	return 0;
}

static int setup_accept(struct connection *connection, struct error *error)
{
	int err = open_to_peer(connection, error);

	if (err < 0)
		reject_for_our_fault(connection->id, error);
	connection->is_connected = err == 0;
	return err;
}

static int setup_notify(struct connection *connection, struct error *error)
{
	/* It fails if the handshake has ended by itself meanwhile. */
	rdma_notify(connection->id, IBV_EVENT_COMM_EST);
	return 0;
}

/* Both. */

/* Fetches one event into connection->event, and answers it as far as that is the card's work. */
static int setup_take_event(struct connection *connection, struct error *error)
{
	struct cm_event event = {
		.type = RDMA_CM_EVENT_TIMEWAIT_EXIT}; /* which means nothing to us */
	int err = cm_fetch_event(connection->id, 0, &event);

	if (err < 0 && err != -EAGAIN)
		return strerror_call(err, "read RDMA connection events", error);
	connection->event = event.type;
	switch (event.type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return resolve_route(connection, error);
	case RDMA_CM_EVENT_ADDR_ERROR:
		return strerror_address_error(event.status, &connection->route, error);
	case RDMA_CM_EVENT_ESTABLISHED:
		return check_acceptance(connection, &event, error);
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
	case RDMA_CM_EVENT_TIMEWAIT_EXIT:
		return 0;
	default:
		return strerror_cm_event(&event, &connection->link.info, error);
	}
}

/* Takes a link apart, in the blocking pool. The owner hears as soon as its memory is safe. */

/*
 * A step that cannot fail. Chelsio's driver would close in an orderly way, and flush nothing until
 * the peer has answered.
 */
static int teardown_hang_up(struct connection *connection, struct error *error)
{
	queues_halt(&connection->queues);
	if (connection->is_connected)
		rdma_disconnect(connection->id);
	connection->is_connected = false;
	return 0;
}

/*
 * In the error state a card may still be finishing a transfer, and on Intel's and Chelsio's a reset
 * does nothing: only destroying the queue pair proves that it has stopped. Soft-RoCE does stop on a
 * reset, and can take seconds to destroy, which a failover must not wait for.
 */
static void stop_card(struct connection *connection)
{
	teardown_hang_up(connection, NULL);
	if (!connection->is_soft_roce || !queues_reset(&connection->queues))
		queues_destroy(&connection->queues, connection->id);
}

static void free_buffers(struct connection *connection)
{
	if (connection->buffers == NULL)
		return;

	struct link_mr pages = *connection->buffers;

	mr_remove(connection->buffers);
	pages_unmap(pages.base, pages.size);
}

static bool is_abandoned(const struct connection *connection)
{
	return connection->destroying == NULL;
}

static void report_stopped(struct task *task)
{
	struct connection *connection = container_of(task, struct connection, report_stopped);

	wait_group_done(connection->destroying, connection->main_loop);
}

static void teardown_work(struct job *job)
{
	struct connection *connection = container_of(job, struct connection, job);

	if (connection->rejection[0] != '\0')
		setup_reject(connection->id, connection->rejection);
	stop_card(connection);
	free_buffers(connection);
	if (!is_abandoned(connection))
		loop_post(connection->main_loop, &connection->report_stopped);
	queues_destroy(&connection->queues, connection->id);
	pd_release(connection->pd);
	cm_destroy(&connection->id);
}

static void teardown_done(struct job *job)
{
	struct connection *connection = container_of(job, struct connection, job);

	abandoned_remove(&connection->abandoned);
	free(connection->sender.slots);
	free(connection->receiver.slots);
	free(connection);
}

/* On the main loop, with no step under way. Frees the connection in the end. */
static void teardown_start(struct connection *connection)
{
	connection->report_stopped.run = report_stopped;
	/* exit() must wait, or it would run the RDMA libraries' destructors under this thread. */
	connection->job = (struct job){.work = teardown_work,
				       .done = teardown_done,
				       .must_finish = !is_abandoned(connection)};
	loop_offload_urgent(connection->main_loop, &connection->job);
}

struct step {
	int (*work)(struct connection *connection, struct error *error);
	/* On the main loop, after a success, unless the link has ended meanwhile. May be NULL. */
	void (*then)(struct connection *connection);
};

static void review(struct connection *connection);

static void report_end(struct task *task)
{
	struct connection *connection = container_of(task, struct connection, report_end);
	struct failure end = connection->end; /* the owner may destroy us */

	connection->owner->failed(connection->owner_context, end.code, &end.error);
}

static void end_quietly(struct connection *connection)
{
	connection->state = CONNECTION_ENDED;
	task_cancel(&connection->report_end);
	timer_stop(&connection->backoff);
	watch_stop(&connection->cm_watch);
}

static void end_with(struct connection *connection, int code, const struct error *error)
{
	if (connection->state == CONNECTION_ENDED)
		return;
	end_quietly(connection);
	connection->end = (struct failure){code, *error};
	loop_defer(connection->main_loop, &connection->report_end);
}

/* Steps. */

static void step_work(struct job *job)
{
	struct connection *connection = container_of(job, struct connection, job);

	connection->outcome.code = connection->step->work(connection, &connection->outcome.error);
}

static bool connect_has_ended(const struct connection *connection)
{
	enum rdma_cm_event_type event = connection->event;

	if (connection->step->work == setup_connect)
		return connection->outcome.code < 0;
	return event == RDMA_CM_EVENT_ESTABLISHED || event == RDMA_CM_EVENT_REJECTED ||
	       event == RDMA_CM_EVENT_UNREACHABLE || event == RDMA_CM_EVENT_CONNECT_ERROR;
}

static void step_done(struct job *job)
{
	struct connection *connection = container_of(job, struct connection, job);
	const struct step *step = connection->step;

	if (connect_has_ended(connection))
		connection->awaits_answer = false;
	/* The step counts as running, so if the owner destroys the link now, that is only recorded.
	 */
	if (connection->outcome.code < 0)
		end_with(connection, connection->outcome.code, &connection->outcome.error);
	else if (connection->state != CONNECTION_ENDED && step->then != NULL)
		step->then(connection);
	connection->step = NULL;
	review(connection);
}

static void take_step(struct connection *connection, const struct step *step)
{
	connection->step = step;
	connection->next_step = NULL;
	connection->job = (struct job){.work = step_work, .done = step_done};
	loop_offload_urgent(connection->main_loop, &connection->job);
}

static void on_cm_ready(struct watch *watch, unsigned events)
{
	review(container_of(watch, struct connection, cm_watch));
}

static void watch_events(struct connection *connection)
{
	watch_start(&connection->cm_watch, connection->main_loop, connection->id->channel->fd,
		    POLLIN);
}

static void report_connected(struct connection *connection)
{
	connection->state = CONNECTION_OPEN;
	connection->link.pd = &connection->pd->base;
	connection->owner->connected(connection->owner_context);
}

static void after_event(struct connection *connection);

static const struct step resolve_step = {setup_resolve, watch_events};
static const struct step event_step = {setup_take_event, after_event};
static const struct step connect_step = {setup_connect, NULL};
static const struct step accept_step = {setup_accept, report_connected};
static const struct step notify_step = {setup_notify, NULL};
static const struct step hang_up_step = {teardown_hang_up, NULL};

static void on_backoff_over(struct timer *timer)
{
	struct connection *connection = container_of(timer, struct connection, backoff);

	connection->state = CONNECTION_CONNECTING;
	connection->awaits_answer = true;
	connection->next_step = &connect_step;
	review(connection);
}

static void after_event(struct connection *connection)
{
	if (connection->event == RDMA_CM_EVENT_ROUTE_RESOLVED) {
		connection->link.connect_delay = connection->has_port_mapper ? PORT_MAPPER_WAIT : 0;
		device_join(&connection->device_user, connection->main_loop, connection->id->verbs);
		timer_start(&connection->backoff, connection->main_loop,
			    abandoned_backoff(&connection->route.peer,
					      loop_now(connection->main_loop)));
	} else if (connection->event == RDMA_CM_EVENT_ESTABLISHED &&
		   connection->state == CONNECTION_CONNECTING) {
		report_connected(connection);
	}
}

static void review(struct connection *connection)
{
	if (connection->step != NULL)
		return;
	if (connection->is_destroyed) {
		teardown_start(connection);
	} else if (connection->state == CONNECTION_ENDED) {
		/* This tells the peer, and flushes the queues, which is how the user finds out. */
		if (connection->is_connected)
			take_step(connection, &hang_up_step);
	} else if (connection->next_step != NULL) {
		take_step(connection, connection->next_step);
	} else if (cm_has_event(connection->id)) {
		take_step(connection, &event_step);
	}
}

static void on_async_event(struct device_user *user, const struct ibv_async_event *event)
{
	struct connection *connection = container_of(user, struct connection, device_user);
	enum ibv_event_type type = event->event_type;
	struct error error;

	/* Data has arrived before the connection manager's last message. */
	if (type == IBV_EVENT_COMM_EST && connection->next_step == NULL)
		connection->next_step = &notify_step;
	else if (type != IBV_EVENT_COMM_EST &&
		 (type != IBV_EVENT_PORT_ERR || event->element.port_num == connection->port_number))
		end_with(connection, strerror_async_event(type, &connection->link.info, &error),
			 &error);
	review(connection);
}

/* The owner's calls. */

static void take_setup(struct connection *connection, const struct link_setup *setup)
{
	assert(setup->queue_params.message_count >= 2 &&
	       setup->queue_params.message_count <= UINT16_MAX);
	assert(setup->queue_params.message_bytes > LINK_MESSAGE_OVERHEAD);
	connection->queue_params = setup->queue_params;
	connection->link.message_capacity =
		setup->queue_params.message_bytes - LINK_MESSAGE_OVERHEAD;
	connection->pd = pd_hold(setup->pd);
	connection->owner = setup->owner;
	connection->owner_context = setup->context;
}

static int connection_accept(struct link *link, const struct link_setup *setup, struct error *error)
{
	struct connection *connection = connection_of(link);

	assert(connection->state == CONNECTION_REQUESTED);
	take_setup(connection, setup);
	connection->state = CONNECTION_ACCEPTING;
	device_join(&connection->device_user, connection->main_loop, connection->id->verbs);
	watch_events(connection);
	take_step(connection, &accept_step);
	return -EINPROGRESS;
}

static void connection_reject(struct link *link, const char *reason)
{
	struct connection *connection = connection_of(link);

	assert(connection->state == CONNECTION_REQUESTED);
	text_copy(connection->rejection, sizeof(connection->rejection), reason);
	end_quietly(connection);
}

static void connection_disconnect(struct link *link)
{
	end_quietly(connection_of(link));
	review(connection_of(link));
}

static void connection_destroy(struct link *link, struct wait_group *group)
{
	struct connection *connection = connection_of(link);

	assert(connection->traffic == TRAFFIC_STOPPED);
	if (connection->awaits_answer && link->info.is_iwarp) {
		abandoned_add(&connection->abandoned, &connection->route.peer,
			      loop_now(connection->main_loop));
	} else {
		connection->destroying = group;
		wait_group_add(group);
	}
	connection->is_destroyed = true;
	device_leave(&connection->device_user);
	connection_disconnect(link);
}

/* From any thread. */
static struct connection *connection_create(struct loop *main_loop, enum connection_state state)
{
	static const struct link_request_ops request_ops = {connection_accept, connection_reject};
	static const struct link_ops ops = {
		.disconnect = connection_disconnect,
		.destroy = connection_destroy,
		.start = traffic_start,
		.stop = traffic_stop,
		.room = sender_room,
		.open_message = sender_open_message,
		.send_message = sender_send_message,
		.write = sender_write,
		.read = sender_read,
		.flush = sender_flush,
		.drain = sender_drain,
	};
	struct connection *connection = allocate(sizeof(*connection));

	connection->link.ops = &ops;
	connection->link.request_ops = &request_ops;
	connection->link.info.kind = LINK_RDMA;
	connection->state = state;
	connection->main_loop = main_loop;
	connection->cm_watch.ready = on_cm_ready;
	connection->backoff.expired = on_backoff_over;
	connection->device_user.handle = on_async_event;
	connection->report_end.run = report_end;
	return connection;
}

int connection_connect(struct loop *main_loop, const struct link_route *route,
		       const uint8_t private_data[LINK_PRIVATE_DATA_BYTES],
		       const struct link_setup *setup, struct link **link, struct error *error)
{
	struct connection *connection = connection_create(main_loop, CONNECTION_RESOLVING);

	take_setup(connection, setup);
	connection->route = *route;
	connection->link.info.peer = route->peer;
	memcpy(connection->request.private_data, private_data, LINK_PRIVATE_DATA_BYTES);
	take_step(connection, &resolve_step);
	*link = &connection->link;
	return 0;
}
