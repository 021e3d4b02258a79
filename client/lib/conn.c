#include "client/lib/conn.h"

#include <stdlib.h>

#include "client/lib/session.h"

/* With another path to go to, a silent one is given up sooner. */
#define MULTIPATH_HEARTBEAT ((struct heartbeat){400 * MILLISECOND, 1200 * MILLISECOND, 0})

enum {
	/* Within the server's limit, and more than a stalled disk can hold up: one for each path.
	 */
	FENCES_AT_ONCE = 2 * WIRE_PATHS_MAX
};

bool client_conn_is_encrypted(const struct client_conn *conn)
{
	return wire_has_flag(&conn->opened.header, WIRE_OPENED_ENCRYPTED);
}

const char *client_conn_data_path(const struct client_conn *conn)
{
	const struct wire_header *header = &conn->opened.header;

	return wire_data_path_name(wire_has_flag(header, WIRE_OPENED_WINDOW_READS),
				   wire_has_flag(header, WIRE_OPENED_WINDOW_WRITES) ||
					   conn->session->volume.is_read_only);
}

/* Closing. */

void client_conn_release(struct client_conn *conn)
{
	assert(conn->state == CLIENT_CONN_CLOSED);
	for (unsigned i = 0; i < conn->slot_count; i++)
		if (conn->slots[i].io_queue != NULL)
			client_io_queue_release(conn->slots[i].io_queue);
	list_remove(&conn->unfenced_node);
	free(conn);
}

void client_conn_run_job(struct client_conn *conn, void (*work)(struct job *job),
			 void (*done)(struct job *job))
{
	conn->is_job_running = true;
	conn->job.work = work;
	conn->job.done = done;
	loop_offload(conn->session->world.main_loop, &conn->job);
}

bool client_conn_end_job(struct client_conn *conn)
{
	conn->is_job_running = false;
	if (conn->state < CLIENT_CONN_DETACHING)
		return true;
	loop_defer(conn->session->world.main_loop, &conn->teardown);
	return false;
}

static void deregister_work(struct job *job)
{
	struct client_conn *conn = container_of(job, struct client_conn, job);
	struct link_pd *pd = conn->ctrl.msgs.link->pd;

	for (unsigned i = 0; i < conn->slot_count; i++)
		if (conn->slots[i].pool_mr != NULL)
			pd->dereg_mr(pd, conn->slots[i].pool_mr);
}

static void deregister_done(struct job *job)
{
	client_conn_end_job(container_of(job, struct client_conn, job));
}

static void finish_closing(struct client_conn *conn)
{
	struct path *path = conn->path;

	conn->state = CLIENT_CONN_CLOSED;
	if (conn->slots[0].io_queue != NULL)
		list_append(&conn->session->unfenced, &conn->unfenced_node);
	else
		client_conn_release(conn);
	path_closed(path);
}

static bool is_waiting(const struct client_conn *conn)
{
	return conn->is_job_running || conn->attached_count > 0 || conn->destroying.count > 0;
}

static void tear_down(struct task *task)
{
	struct client_conn *conn = container_of(task, struct client_conn, teardown);

	if (conn->state == CLIENT_CONN_DETACHING && !is_waiting(conn)) {
		conn->state = CLIENT_CONN_DESTROYING;
		for (unsigned i = 0; i < conn->slot_count; i++)
			link_destroy(conn->slots[i].link, &conn->destroying);
	}
	if (conn->state == CLIENT_CONN_DESTROYING && !is_waiting(conn)) {
		conn->state = CLIENT_CONN_RELEASING;
		if (conn->slot_count > 0)
			client_conn_run_job(conn, deregister_work, deregister_done);
	}
	if (conn->state == CLIENT_CONN_RELEASING && !is_waiting(conn)) {
		conn->state = CLIENT_CONN_HANGING_UP;
		ctrl_conn_end(&conn->ctrl, &conn->destroying);
	}
	if (conn->state == CLIENT_CONN_HANGING_UP && !is_waiting(conn))
		finish_closing(conn);
}

void client_conn_close(struct client_conn *conn)
{
	if (conn->state >= CLIENT_CONN_DETACHING)
		return;
	conn->state = CLIENT_CONN_DETACHING;
	timer_stop(&conn->join_deadline);
	for (unsigned i = 0; i < conn->attached_count; i++)
		client_io_queue_detach(conn->slots[i].io_queue);
	loop_defer(conn->session->world.main_loop, &conn->teardown);
	client_session_review(conn->session);
}

static void close_for(struct client_conn *conn, int code, const struct error *error)
{
	bool was_up = conn->state == CLIENT_CONN_UP;

	if (conn->state >= CLIENT_CONN_DETACHING)
		return;
	if (conn->ctrl.connect_time > 0)
		path_note_connect_time(conn->path, conn->ctrl.connect_time);
	client_conn_close(conn);
	path_failed(conn->path, was_up, code, error);
}

void client_conn_fail(void *context, int code, const struct error *error)
{
	struct client_conn *conn = context;

	ctrl_conn_fail(&conn->ctrl, code, error);
}

static void on_ctrl_conn_failed(void *context, int code, const struct error *error)
{
	struct client_conn *conn = context;

	/* It has had an OPENED that we adopted, and no other instance is adopted while it is open.
	 */
	if (code == -ESHUTDOWN && conn->state == CLIENT_CONN_UP)
		conn->session->resume_check.is_synced_by_stop = true;
	close_for(conn, code, error);
}

/* I/O queues. */

static void on_io_queue_broken(void *context, int code, const struct error *error)
{
	struct client_conn *conn = context;

	/* A reply told of lost writes, which holds whatever has become of the connection. */
	if (code == -ESTALE)
		client_session_fail(conn->session, code, error);
	else
		client_conn_fail(conn, code, error);
}

static void on_io_queue_detached(void *context)
{
	struct client_conn *conn = context;

	conn->attached_count--;
	loop_defer(conn->session->world.main_loop, &conn->teardown);
}

void client_conn_attach_io_queues(struct client_conn *conn)
{
	static const struct client_io_queue_events events = {on_io_queue_broken,
							     on_io_queue_detached};
	const struct wire_opened *opened = &conn->opened;
	bool has_window = wire_has_flag(&opened->header, WIRE_OPENED_WINDOW_READS);
	struct client_io_queue_setup setup = {
		.path = conn->path->index,
		.staging_bytes = from_le32(opened->staging_bytes),
		.window.bytes = has_window ? from_le64(opened->window_bytes) : 0,
		.window.key = from_le32(opened->window_key),
		.window.address = from_le64(conn->addresses.window),
		.window.is_writable = wire_has_flag(&opened->header, WIRE_OPENED_WINDOW_WRITES),
		.events = &events,
		.context = conn,
	};

	for (unsigned i = 0; i < conn->slot_count; i++) {
		setup.queue = &conn->session->queues[i];
		setup.link = conn->slots[i].link;
		setup.pool_mr = conn->slots[i].pool_mr;
		setup.staging_key = from_le32(opened->io_queues[i].staging_key);
		setup.staging_address = from_le64(conn->addresses.staging[i]);
		conn->slots[i].io_queue = client_io_queue_attach(&setup);
	}
	conn->attached_count = conn->slot_count;
	conn->state = CLIENT_CONN_UP;
	timer_stop(&conn->join_deadline);
	path_came_up(conn->path);
}

/* Fences. Every path that is up asks, once, and the first answer counts. */

static void ask_for_fences(struct client_conn *conn)
{
	unsigned count = 0;

	list_for_each(closed, &conn->session->unfenced, struct client_conn, unfenced_node) {
		uint64_t *asker = &closed->fence_askers[conn->path->index];

		if (++count > FENCES_AT_ONCE)
			break;
		if (*asker != conn->generation)
			ctrl_msg_send_number(&conn->ctrl.msgs, WIRE_FENCE, closed->generation);
		*asker = conn->generation;
	}
}

static void on_fenced(struct client_conn *conn, uint64_t generation)
{
	list_for_each(closed, &conn->session->unfenced, struct client_conn, unfenced_node)
		if (closed->generation == generation)
			client_conn_release(closed);
	client_session_review(conn->session);
}

void client_conn_review(struct client_conn *conn)
{
	const struct client_session *session = conn->session;
	bool has_standby = conn->state == CLIENT_CONN_UP && client_session_paths_up(session) > 1;

	conn->ctrl.heartbeat = has_standby ? MULTIPATH_HEARTBEAT : HEARTBEAT_DEFAULT;
	conn->ctrl.heartbeat.lease = session->settings.reconnect_timeout;
	if (conn->state == CLIENT_CONN_FOUND && client_session_may_open(session))
		opening_send(conn);
	if (conn->state == CLIENT_CONN_UP)
		ask_for_fences(conn);
}

/* Messages. */

static uint64_t number_in(const void *message)
{
	const struct wire_number *number = message;

	return from_le64(number->value);
}

static const struct wire_checkpoint *checkpoint_in(const void *message)
{
	const struct wire_checkpoint_message *whole = message;

	return &whole->checkpoint;
}

static int on_received(void *context, enum wire_type type, const void *message, size_t size,
		       struct error *error)
{
	struct client_conn *conn = context;
	struct client_session *session = conn->session;
	enum client_conn_state state = conn->state;

	if (state >= CLIENT_CONN_DETACHING || (type == WIRE_PONG && state != CLIENT_CONN_UP))
		return 0;
	if (type == WIRE_EXPORT && state == CLIENT_CONN_LOOKING_UP)
		return opening_found(conn, message, size, error);
	if (type == WIRE_OPENED && state == CLIENT_CONN_OPENING)
		return opening_opened(conn, message, size, error);
	if (type == WIRE_PONG)
		client_session_note_size(session, number_in(message));
	else if (type == WIRE_CHECKPOINT && state > CLIENT_CONN_OPENING)
		resume_check_note_checkpoint(&session->resume_check, checkpoint_in(message));
	else if (type == WIRE_FENCED && state == CLIENT_CONN_UP)
		on_fenced(conn, number_in(message));
	else if (type == WIRE_CLOSED && session->stop_step == STOP_LEAVING)
		client_session_note_lease_free(session);
	else
		return wire_violation(error, "a message out of turn");
	return 0;
}

static void on_ready(void *context)
{
	struct client_conn *conn = context;

	if (conn->state != CLIENT_CONN_DIALLING)
		return;
	conn->state = CLIENT_CONN_LOOKING_UP;
	ctrl_conn_send_name(&conn->ctrl, WIRE_LOOKUP,
			    conn->session->settings.export_names[conn->path->index]);
}

struct client_conn *client_conn_start(struct path *path, uint64_t connect_timeout)
{
	static const struct ctrl_conn_events events = {on_ready, on_received, on_ctrl_conn_failed};
	struct client_conn *conn = allocate(sizeof(*conn));
	struct client_session *session = path->session;

	conn->session = session;
	conn->path = path;
	conn->teardown.run = tear_down;
	conn->destroying.task = &conn->teardown;
	ctrl_conn_start(&conn->ctrl, session->world.main_loop,
			&session->settings.destinations[path->index], connect_timeout, &events,
			conn);
	client_conn_review(conn);
	return conn;
}
