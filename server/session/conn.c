#include "server/session/conn.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/quantity.h"

/* A client pings every second. */
#define SILENCE_LIMIT (4 * SECOND)

static const uint64_t state_deadlines[CONN_HANGING_UP + 1] = {
	[CONN_NEW] = 5 * SECOND,
	[CONN_AUTHENTICATING] = 5 * SECOND,
	[CONN_NEGOTIATING] = 60 * SECOND,
	[CONN_OPEN] = 30 * SECOND, /* for its I/O queues to join */
	[CONN_PARTING] = SECOND,
};

const char *conn_name(const struct conn *conn)
{
	return conn->claim.holder;
}

void conn_enter(struct conn *conn, enum conn_state state)
{
	struct loop *main_loop = conn->server->world.main_loop;

	assert(state > conn->state || state == CONN_NEW);
	conn->state = state;
	conn->is_stranger &= state != CONN_NEGOTIATING;
	conn->since = loop_now(main_loop);
	timer_stop(&conn->deadline);
	if (state_deadlines[state] > 0)
		timer_start(&conn->deadline, main_loop, state_deadlines[state]);
	if (conn->export != NULL)
		export_review(conn->export);
}

/* Closing. */

static void conn_free(struct conn *conn)
{
	if (conn->export != NULL)
		session_leave(conn);
	mem_quota_return_all(&conn->account);
	timer_stop(&conn->silence);
	timer_stop(&conn->deadline);
	list_remove(&conn->server_node);
	server_review(conn->server);
	free(conn);
}

static bool has_io_queues(const struct conn *conn)
{
	for (unsigned i = 0; i < conn->resources.plan.count; i++)
		if (conn->resources.slots[i].io_queue != NULL)
			return true;
	return false;
}

static bool is_waiting(const struct conn *conn)
{
	return conn->resources.is_job_running || has_io_queues(conn) || conn->destroying.count > 0;
}

static void tear_down(struct task *task)
{
	struct conn *conn = container_of(task, struct conn, teardown);

	if (conn->state == CONN_DRAINING && !is_waiting(conn)) {
		conn_enter(conn, CONN_RELEASING);
		self_test_end(conn->self_test, &conn->destroying);
		if (conn->export != NULL)
			conn_resources_release(conn);
	}
	if (conn->state == CONN_RELEASING && !is_waiting(conn)) {
		conn_enter(conn, CONN_HANGING_UP);
		ctrl_msg_close(&conn->msgs, &conn->destroying);
	}
	if (conn->state == CONN_HANGING_UP && !is_waiting(conn))
		conn_free(conn);
}

void conn_advance(struct conn *conn)
{
	if (conn->state >= CONN_DRAINING)
		loop_defer(conn->server->world.main_loop, &conn->teardown);
}

static void finish_io_queues(struct conn *conn)
{
	for (unsigned i = 0; i < conn->resources.plan.count; i++)
		if (conn->resources.slots[i].io_queue != NULL)
			io_queue_finish(conn->resources.slots[i].io_queue);
}

void conn_close(struct conn *conn)
{
	if (conn->state >= CONN_DRAINING)
		return;
	conn_enter(conn, CONN_DRAINING);
	conn_resources_cut_io_queues(conn);
	link_disconnect(conn->msgs.link);
	conn_advance(conn);
}

void conn_lose(void *context, int code, const struct error *error)
{
	struct conn *conn = context;

	if (conn->state < CONN_PARTING && conn->export != NULL)
		log_limited(LOG_LEVEL_WARNING, "%s: lost %s: %s", conn->export->name,
			    conn_name(conn), error->text);
	else if (conn->state < CONN_NEGOTIATING ||
		 (conn->state == CONN_NEGOTIATING && code != -ECONNRESET))
		log_limited(LOG_LEVEL_WARNING, "dropped %s: %s", conn_name(conn), error->text);
	conn_close(conn);
}

void conn_part(struct conn *conn)
{
	if (conn->state >= CONN_PARTING)
		return;
	finish_io_queues(conn);
	conn_enter(conn, CONN_PARTING);
}

void conn_dismiss(struct conn *conn, int code, const struct error *error)
{
	struct wire_refusal refusal = {
		.header = wire_header(WIRE_REFUSAL, 0),
		.reason = to_le32(wire_reason_of(code)),
	};

	if (conn->state >= CONN_PARTING)
		return;
	if (code != -ESHUTDOWN)
		log_limited(LOG_LEVEL_WARNING, "refused %s: %s", conn_name(conn), error->text);
	/* A stranger is not told where our keys are. */
	text_copy(refusal.text, sizeof(refusal.text),
		  conn->state == CONN_AUTHENTICATING && code == -EACCES
			  ? "authentication failed; copy the server's key file to this host"
			  : error->text);
	ctrl_msg_send(&conn->msgs, &refusal, sizeof(refusal));
	conn_part(conn);
	if (code == -ESTALE || code == -EACCES) {
		ctrl_msg_flush(&conn->msgs); /* so that the reason comes first */
		conn_resources_cut_io_queues(conn);
	}
}

void conn_finish(struct conn *conn)
{
	struct error error;

	if (conn->state == CONN_OPEN) {
		finish_io_queues(conn);
		conn_enter(conn, CONN_FINISHING);
	} else if (conn->state < CONN_OPEN) {
		conn_dismiss(conn, export_check_serving(conn->export, &conn->claim.session, &error),
			     &error);
	}
}

bool conn_is_quiet(const struct conn *conn)
{
	for (unsigned i = 0; i < conn->resources.plan.count; i++) {
		const struct io_queue *io_queue = conn->resources.slots[i].io_queue;

		if (io_queue != NULL && !io_queue_is_quiet(io_queue))
			return false;
	}
	return conn->state >= CONN_FINISHING;
}

uint64_t conn_oldest_request(const struct conn *conn)
{
	uint64_t oldest = FOREVER;

	for (unsigned i = 0; i < conn->resources.plan.count; i++)
		if (conn->resources.slots[i].io_queue != NULL)
			oldest = min_u64(
				oldest, io_queue_oldest_request(conn->resources.slots[i].io_queue));
	return oldest;
}

static void on_silence(struct timer *timer)
{
	struct error error;
	int code = error_set_reason(&error, REASON_NO_HEARTBEAT,
				    "no heartbeat for %s; check the client's host and the network",
				    duration_text(SILENCE_LIMIT).text);

	conn_lose(container_of(timer, struct conn, silence), code, &error);
}

static void on_deadline(struct timer *timer)
{
	struct conn *conn = container_of(timer, struct conn, deadline);
	struct error error;
	int code = error_set(&error, -ETIMEDOUT,
			     "it did not finish connecting within %s; check the client's log",
			     duration_text(state_deadlines[conn->state]).text);

	conn_lose(conn, code, &error);
}

/* Messages. */

static int echo(struct conn *conn, const void *message, size_t size, struct error *error)
{
	ctrl_msg_send(&conn->msgs, message, size);
	return 0;
}

static const struct handler {
	int (*handle)(struct conn *conn, const void *message, size_t size, struct error *error);
	enum conn_state first_state, last_state;
} handlers[WIRE_TYPE_COUNT] = {
	[WIRE_HELLO] = {negotiate_hello, CONN_NEW, CONN_NEW},
	[WIRE_TLS] = {negotiate_tls, CONN_AUTHENTICATING, CONN_AUTHENTICATING},
	[WIRE_ECHO] = {echo, CONN_NEGOTIATING, CONN_NEGOTIATING},
	[WIRE_LIST] = {negotiate_list, CONN_NEGOTIATING, CONN_NEGOTIATING},
	[WIRE_LOOKUP] = {negotiate_lookup, CONN_NEGOTIATING, CONN_NEGOTIATING},
	[WIRE_TEST] = {negotiate_test, CONN_NEGOTIATING, CONN_NEGOTIATING},
	[WIRE_TEST_WRITTEN] = {negotiate_test_written, CONN_NEGOTIATING, CONN_NEGOTIATING},
	[WIRE_OPEN] = {session_open, CONN_NEGOTIATING, CONN_NEGOTIATING},
	[WIRE_PING] = {session_ping, CONN_NEGOTIATING, CONN_FINISHING},
	[WIRE_FENCE] = {session_fence, CONN_OPEN, CONN_FINISHING},
	[WIRE_CLOSE] = {session_close, CONN_OPEN, CONN_FINISHING},
};

static int on_received(struct ctrl_msgs *msgs, enum wire_type type, const void *message,
		       size_t size, struct error *error)
{
	struct conn *conn = container_of(msgs, struct conn, msgs);
	const struct handler *handler = &handlers[type];
	int err;

	if (conn->state >= CONN_PARTING)
		return 0;
	timer_start(&conn->silence, msgs->main_loop, SILENCE_LIMIT);
	if (handler->handle == NULL || conn->state < handler->first_state ||
	    conn->state > handler->last_state)
		err = wire_violation(error, "a message out of turn");
	else
		err = handler->handle(conn, message, size, error);
	if (err < 0)
		conn_dismiss(conn, err, error);
	return 0;
}

static void on_control_failed(struct ctrl_msgs *msgs, int code, const struct error *error)
{
	conn_lose(container_of(msgs, struct conn, msgs), code, error);
}

static void on_accepted(void *context)
{
	struct conn *conn = context;

	conn->info = conn->msgs.link->info;
	ctrl_msg_start(&conn->msgs);
	ctrl_msg_flush(&conn->msgs); /* it may have been dismissed meanwhile */
}

static void accept_control_link(struct conn *conn)
{
	static const struct link_owner owner = {on_accepted, conn_lose};
	struct link_setup setup = {
		.queue_params = wire_control_params, .owner = &owner, .context = conn};
	struct error error;
	int err = link_accept(conn->msgs.link, &setup, &error);

	if (err == 0)
		on_accepted(conn);
	else if (err != -EINPROGRESS)
		conn_lose(conn, err, &error);
}

int conn_create(struct server *server, const struct transport *transport, struct link *link,
		struct error *error)
{
	static const struct ctrl_msg_events events = {on_received, on_control_failed};
	struct mem_account account = {&server->mem_quota, transport->pins_memory, {0}};
	int err = mem_quota_take_control_link(&account, error);

	if (err < 0)
		return err;

	struct conn *conn = allocate(sizeof(*conn));
	struct address address = address_of_socket(link->info.kind, &link->info.peer);

	conn->server = server;
	conn->account = account;
	conn->silence.expired = on_silence;
	conn->deadline.expired = on_deadline;
	conn->teardown.run = tear_down;
	conn->destroying.task = &conn->teardown;
	conn->is_stranger = true;
	conn->info = link->info;
	text_copy(conn->claim.holder, sizeof(conn->claim.holder), address.host);
	ctrl_msg_init(&conn->msgs, server->world.main_loop, &events);
	conn->msgs.link = link;
	list_append(&server->conns, &conn->server_node);
	conn_enter(conn, CONN_NEW);
	accept_control_link(conn);
	return 0;
}
