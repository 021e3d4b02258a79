/*
 * The owner's side of a link, on the main loop. Whatever calls librdmacm or a provider is a step,
 * which a thread of the blocking pool takes. A link takes one step at a time, and review() picks
 * the next.
 */
#include "common/link/rdma/connection.h"

#include <stdlib.h>
#include <string.h>

#include "common/link/rdma/port_mapper.h"
#include "common/link/rdma/strerror.h"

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
	/* The step is still ours, so an owner that destroys the link only leaves word of that. */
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

	/* Data has overtaken the end of the handshake. */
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

struct connection *connection_create(struct loop *main_loop, enum connection_state state)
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
