#include "common/link/rdma/connection.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/link/rdma/explain.h"
#include "common/link/rdma/interfaces.h"
#include "common/link/rdma/port.h"

enum {
	RESOLVE_TIMEOUT_MS = 3000,
	ACK_TIMEOUT_EXPONENT = 16, /* 4.096 us << 16 is 268 ms */
	RETRY_COUNT = 6,           /* 7 can mean for ever */
	READS_IN_FLIGHT_MAX = 128,
	SOFT_ROCE_VENDOR = 0xffffff,
};

static const struct link_ops connection_ops;

static struct rdma_preamble preamble_of(size_t length)
{
	return (struct rdma_preamble){htole32(RDMA_MAGIC), htole16(RDMA_VERSION),
				      htole16((uint16_t)length)};
}

static void report_end(struct task *task)
{
	struct connection *connection = container_of(task, struct connection, report_end);
	struct failure end = connection->end; /* the owner may destroy us */

	connection->owner->failed(connection->owner_context, end.code, &end.error);
}

/* Chelsio's driver would close in an orderly way, and flush nothing until the peer has answered. */
static void hang_up(struct connection *connection)
{
	if (connection->state != CONNECTION_OPEN)
		return;
	queues_halt(&connection->queues);
	rdma_disconnect(connection->id);
}

static void end_with(struct connection *connection, int code, const struct error *error)
{
	if (connection->state == CONNECTION_ENDED)
		return;
	/* This answers the peer, and flushes the queues, which is how the user finds out. */
	hang_up(connection);
	connection->state = CONNECTION_ENDED;
	connection->end = (struct failure){code, *error};
	loop_defer(connection->home, &connection->report_end);
}

static int join_domain(struct connection *connection, struct ibv_pd **pd, struct error *error)
{
	struct link *link = &connection->link;

	if (link->domain == NULL) {
		int err = domain_create(connection->id->verbs, &connection->own_domain, error);

		if (err < 0)
			return err;
		link->domain = &connection->own_domain->base;
	}
	*pd = container_of(link->domain, struct rdma_domain, base)->pd;
	if ((*pd)->context != connection->id->verbs)
		return error_set(error, -EXDEV,
				 "one path's connections use both %s and %s; give each device its "
				 "own subnet, or use --source",
				 (*pd)->context->device->name, link->facts.device);
	return 0;
}

static int create_buffers(struct connection *connection, struct error *error)
{
	struct link *link = &connection->link;
	size_t count = connection_receive_count(connection) + connection->shape.message_count;

	connection->buffer_stride = round_down(connection->shape.message_bytes, 8);
	link->message_capacity = connection->shape.message_bytes - LINK_MESSAGE_OVERHEAD;

	size_t size = round_up(count * connection->buffer_stride +
				       LINK_SPARE_RECEIVES * sizeof(struct rdma_header),
			       4096);
	void *pages = pages_map(size);

	if (pages == NULL)
		return error_set(error, -ENOMEM, "no memory for message buffers; free some");

	int err = link->domain->add_region(link->domain, pages, size, RDMA_USE_MESSAGES,
					   &connection->buffers, error);

	if (err < 0)
		pages_unmap(pages, size);
	return err;
}

/* All that must exist before the peer may send. link_destroy() undoes any part of it. */
static int equip(struct connection *connection, struct error *error)
{
	struct ibv_pd *pd = NULL;
	int err = hub_join_device(&connection->device_user, connection->id->verbs, error);

	if (err == 0)
		err = port_check(connection->id, &connection->link.facts.mtu, error);
	if (err == 0)
		err = join_domain(connection, &pd, error);
	if (err == 0)
		err = create_buffers(connection, error);
	if (err == 0)
		err = queues_create(&connection->queues, &connection->device_user, connection->id,
				    pd, &connection->shape, error);
	if (err < 0)
		return err;
	/*
	 * A stale acknowledgement amid a READ's answer makes Soft-RoCE fail the queue pair, and
	 * report that READ as a success with only part of its data. Lost packets bring this about.
	 */
	connection->link.facts.has_unsure_reads =
		connection->device_user.device->limits.vendor_id == SOFT_ROCE_VENDOR;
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

static uint8_t reads_in_flight(int device_limit, uint8_t peer_limit)
{
	return (uint8_t)max_u64(1, min_u64((unsigned)device_limit, peer_limit));
}

static struct rdma_conn_param terms(const struct connection *connection, const void *data,
				    uint8_t size)
{
	const struct ibv_device_attr *limits = &connection->device_user.device->limits;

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

static void note_device(struct connection *connection)
{
	struct link_facts *facts = &connection->link.facts;

	text_copy(facts->device, sizeof(facts->device), connection->id->verbs->device->name);
}

static int on_address_resolved(struct connection *connection, struct error *error)
{
	/* librdmacm leaves the id without a device if it has no provider for that one. */
	if (connection->id->verbs == NULL)
		return explain_unusable_host(-ENODEV, error);
	note_device(connection);
	set_ack_timeout(connection);
	if (rdma_resolve_route(connection->id, RESOLVE_TIMEOUT_MS) == 0)
		return 0;

	int err = verbs_errno();

	if (socket_is_loopback(&connection->route.peer))
		return explain_resolution(err, &connection->route, error);
	return explain_call(err, "find an RDMA route to the server", error);
}

static int on_route_resolved(struct connection *connection, struct error *error)
{
	int err = equip(connection, error);

	if (err < 0)
		return err;

	struct rdma_conn_param offer =
		terms(connection, &connection->request, sizeof(connection->request));

	connection->sender.must_speak_first = true;
	connection->state = CONNECTION_CONNECTING;
	if (rdma_connect(connection->id, &offer) != 0)
		return explain_call(verbs_errno(), "request an RDMA connection", error);
	return 0;
}

static int on_established(struct connection *connection, const struct cm_event *event,
			  struct error *error)
{
	struct rdma_preamble preamble;

	if (connection->state != CONNECTION_CONNECTING)
		return 0;
	connection->state = CONNECTION_OPEN;
	memcpy(&preamble, event->data, sizeof(preamble));
	/* iWARP may drop the private data. */
	if (event->data_size > 0 && le32toh(preamble.magic) != RDMA_MAGIC)
		return error_set(error, -EPROTO,
				 "what listens there is not an rdma-nbd server; check the port");
	connection->owner->connected(connection->owner_context); /* which may destroy us */
	return 0;
}

static int advance(struct connection *connection, const struct cm_event *event, struct error *error)
{
	switch (event->type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return on_address_resolved(connection, error);
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return on_route_resolved(connection, error);
	case RDMA_CM_EVENT_ESTABLISHED:
		return on_established(connection, event, error);
	case RDMA_CM_EVENT_ADDR_ERROR:
		return explain_resolution(-abs(event->status), &connection->route, error);
	case RDMA_CM_EVENT_TIMEWAIT_EXIT:
		return 0;
	default:
		return explain_cm_event(event, &connection->link.facts, error);
	}
}

static void on_cm_event(struct cm_handler *handler, const struct cm_event *event)
{
	struct connection *connection = container_of(handler, struct connection, cm_handler);
	struct error error;
	int err = connection->state != CONNECTION_ENDED ? advance(connection, event, &error) : 0;

	if (err < 0)
		end_with(connection, err, &error);
}

static void on_async_event(struct device_user *user, const struct ibv_async_event *event)
{
	struct connection *connection = container_of(user, struct connection, device_user);
	enum ibv_event_type type = event->event_type;
	struct error error;

	if (type == IBV_EVENT_COMM_EST) /* data has overtaken the end of the handshake */
		rdma_notify(connection->id, type);
	else if (type != IBV_EVENT_PORT_ERR || event->element.port_num == connection->id->port_num)
		end_with(connection, explain_async_event(type, &connection->link.facts, &error),
			 &error);
}

static struct connection *connection_create(struct loop *home, enum connection_state state)
{
	struct connection *connection = allocate(sizeof(*connection));

	connection->link.ops = &connection_ops;
	connection->link.facts.kind = LINK_RDMA;
	connection->state = state;
	connection->home = home;
	connection->cm_handler.handle = on_cm_event;
	connection->device_user.handle = on_async_event;
	connection->report_end.run = report_end;
	connection->initiator_depth = READS_IN_FLIGHT_MAX;
	connection->responder_resources = READS_IN_FLIGHT_MAX;
	return connection;
}

static void take_setup(struct connection *connection, const struct link_setup *setup)
{
	assert(setup->shape.message_count >= 2 && setup->shape.message_count <= UINT16_MAX);
	assert(setup->shape.message_bytes > LINK_MESSAGE_OVERHEAD);
	connection->shape = setup->shape;
	connection->link.domain = setup->domain;
	connection->owner = setup->owner;
	connection->owner_context = setup->context;
}

static void connection_destroy(struct link *link)
{
	struct connection *connection = connection_of(link);

	assert(connection->traffic == TRAFFIC_STOPPED);
	task_cancel(&connection->report_end);
	hang_up(connection);
	queues_destroy(&connection->queues, connection->id, link->domain);
	if (connection->buffers != NULL) {
		struct link_region pages = *connection->buffers;

		link->domain->remove_region(link->domain, connection->buffers);
		pages_unmap(pages.base, pages.size);
	}
	domain_release(connection->own_domain);
	hub_leave_device(&connection->device_user);
	hub_destroy_id(&connection->id);
	free(connection->sender.slots);
	free(connection->receiver.slots);
	free(connection);
}

static int resolve_address(struct connection *connection, struct error *error)
{
	struct link_route *route = &connection->route;
	struct sockaddr *source = (struct sockaddr *)&route->source;
	uint8_t tos = (uint8_t)route->tos;

	if (route->tos >= 0 &&
	    rdma_set_option(connection->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos)))
		return explain_call(verbs_errno(), "set the type of service", error);
	if (rdma_resolve_addr(connection->id, source->sa_family != AF_UNSPEC ? source : NULL,
			      (struct sockaddr *)&route->peer, RESOLVE_TIMEOUT_MS) != 0)
		return explain_resolution(verbs_errno(), route, error);
	return 0;
}

int connection_connect(struct loop *home, const struct link_route *route,
		       const uint8_t greeting[LINK_GREETING_BYTES], const struct link_setup *setup,
		       struct link **link, struct error *error)
{
	struct connection *connection = connection_create(home, CONNECTION_RESOLVING);

	take_setup(connection, setup);
	connection->route = *route;
	connection->link.facts.peer = route->peer;
	connection->request = (struct rdma_request){
		.preamble = preamble_of(sizeof(struct rdma_request)),
		.message_bytes = htole32(setup->shape.message_bytes),
		.message_count = htole32(setup->shape.message_count),
	};
	memcpy(connection->request.greeting, greeting, LINK_GREETING_BYTES);

	int err = hub_create_id(home, &connection->cm_handler, &connection->id, error);

	if (err == 0)
		err = resolve_address(connection, error);
	if (err < 0) {
		connection_destroy(&connection->link);
		return err;
	}
	*link = &connection->link;
	return 0;
}

static void connection_reject(struct link *link, const char *reason)
{
	struct connection *connection = connection_of(link);
	struct rdma_rejection rejection = {.preamble = preamble_of(sizeof(rejection))};

	memcpy(rejection.reason, reason, strnlen(reason, sizeof(rejection.reason)));
	/* If this fails, destroying the id rejects without a reason. */
	rdma_reject(connection->id, &rejection, sizeof(rejection));
	connection->state = CONNECTION_ENDED;
}

static int open_to_peer(struct connection *connection, struct error *error)
{
	struct rdma_preamble acceptance = preamble_of(sizeof(acceptance));

	if (le32toh(connection->request.message_bytes) != connection->shape.message_bytes ||
	    le32toh(connection->request.message_count) != connection->shape.message_count)
		return error_set(
			error, -EPROTO,
			"the two ends disagree about message buffers; run the same version "
			"on both");

	int err = equip(connection, error);

	if (err < 0)
		return err;

	struct rdma_conn_param answer = terms(connection, &acceptance, sizeof(acceptance));

	connection->sender.must_listen_first = true;
	set_ack_timeout(connection);
	if (rdma_accept(connection->id, &answer) != 0)
		return explain_call(verbs_errno(), "accept an RDMA connection", error);
	return 0;
}

static int connection_accept(struct link *link, const struct link_setup *setup, struct error *error)
{
	struct connection *connection = connection_of(link);
	struct error reason;

	assert(connection->state == CONNECTION_REQUESTED);
	take_setup(connection, setup);

	int err = open_to_peer(connection, error);

	if (err < 0) {
		error_set(&reason, err, "on the server, %s", error->text);
		connection_reject(link, reason.text);
		return err;
	}
	connection->state = CONNECTION_OPEN;
	return 0;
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

void connection_offer(struct loop *home, const struct cm_event *event, link_request_fn *requested,
		      void *context)
{
	struct connection *connection = connection_create(home, CONNECTION_REQUESTED);
	struct rdma_request request;

	memcpy(&request, event->data, sizeof(request));
	connection->id = event->id;
	hub_adopt_id(event->id, &connection->cm_handler);

	const char *fault = fault_in_request(&request, event->data_size);

	if (fault != NULL) {
		connection_reject(&connection->link, fault);
		connection_destroy(&connection->link);
		return;
	}
	connection->request = request;
	connection->initiator_depth = event->initiator_depth;
	connection->responder_resources = event->responder_resources;
	connection->link.facts.peer = socket_copy(rdma_get_peer_addr(event->id));
	note_device(connection);
	requested(context, &connection->link, request.greeting);
}

static const struct link_ops connection_ops = {
	.accept = connection_accept,
	.reject = connection_reject,
	.destroy = connection_destroy,
	.start = traffic_start,
	.stop = traffic_stop,
	.room = sender_room,
	.open_message = sender_open_message,
	.send_message = sender_send_message,
	.write = sender_write,
	.read = sender_read,
	.flush = sender_flush,
};
