#include "client/nbd/conn.h"

#include <stdlib.h>

#include "client/nbd/input.h"
#include "common/base/log.h"

/* How long a stop waits for a peer that takes none of its replies. */
#define STOP_TIMEOUT SECOND

enum conn_state {
	CONN_STARTING, /* on its way to the worker's loop */
	CONN_OPEN,
	CONN_STOPPING,     /* answers what is in the socket, which takes no more requests */
	CONN_HANDING_OVER, /* answers what it has begun to read, and leaves the rest */
	CONN_CLOSING,      /* holds the fence up until its modifications have ended */
	CONN_CLOSED,       /* waits for its other operations, and is then freed */
	CONN_STATE_COUNT
};

struct nbd_conn {
	enum conn_state state;
	struct nbd_worker *worker;
	struct list node;
	int fd;
	struct task adopt, task;
	struct watch watch;
	struct timer stop_timer;
	uint64_t stop_timeout, moved_at_stop_check;
	bool is_kernel, has_spoken, is_handed_over;

	struct nbd_output output;
	struct nbd_input input;
	struct nbd_requests requests;
};

static void enter(struct nbd_conn *conn, enum conn_state next)
{
	static const unsigned may_follow[CONN_STATE_COUNT] = {
		[CONN_STARTING] = BIT(CONN_OPEN),
		[CONN_OPEN] = BIT(CONN_STOPPING) | BIT(CONN_HANDING_OVER) | BIT(CONN_CLOSING),
		[CONN_STOPPING] = BIT(CONN_CLOSING),
		[CONN_HANDING_OVER] = BIT(CONN_CLOSING),
		[CONN_CLOSING] = BIT(CONN_CLOSED),
	};

	assert(may_follow[conn->state] & BIT(next));
	conn->state = next;
}

static bool is_serving(const struct nbd_conn *conn)
{
	return conn->state != CONN_CLOSING && conn->state != CONN_CLOSED;
}

static struct loop *loop_of(const struct nbd_conn *conn)
{
	return conn->worker->pool.queue->loop;
}

static void schedule(struct nbd_conn *conn)
{
	loop_defer(loop_of(conn), &conn->task);
}

static bool has_answered_all(const struct nbd_conn *conn)
{
	return nbd_input_has_ended(&conn->input) && conn->requests.op_count == 0 &&
	       nbd_output_is_idle(&conn->output);
}

/* Starts and sends nothing more. */
static void begin_closing(struct nbd_conn *conn)
{
	conn->is_handed_over = nbd_input_is_paused(&conn->input) && has_answered_all(conn);
	if (!conn->is_handed_over)
		shutdown(conn->fd, SHUT_RDWR);
	enter(conn, CONN_CLOSING);
	watch_stop(&conn->watch);
	timer_stop(&conn->stop_timer);
	nbd_input_end(&conn->input);
	nbd_output_close(&conn->output);
	schedule(conn);
}

static void continue_closing(struct nbd_conn *conn)
{
	struct nbd_worker *worker = conn->worker;

	if (conn->state == CONN_CLOSING && conn->requests.modification_count == 0) {
		enter(conn, CONN_CLOSED);
		nbd_hangup_fence_remove(worker->fence, conn->fd);
		worker->conn_closed(worker, conn->fd, conn->is_handed_over);
	}
	if (conn->requests.op_count > 0)
		return;
	task_cancel(&conn->task);
	list_remove(&conn->node);
	worker->pool.conn_count--;
	free(conn);
	worker->conn_ended(worker);
}

static void update_watch(struct nbd_conn *conn)
{
	unsigned events = POLLIN | POLLRDHUP;

	/* Only while the socket is full, since otherwise every read by the peer would wake us. */
	if (nbd_output_is_blocked(&conn->output))
		events |= POLLOUT;
	if (events != conn->watch.events)
		watch_start(&conn->watch, loop_of(conn), conn->fd, events);
}

static void serve(struct nbd_conn *conn)
{
	bool has_more_input = false;
	int err = nbd_output_send(&conn->output);

	if (err == 0)
		err = nbd_input_receive(&conn->input, &has_more_input);
	if (err < 0 || has_answered_all(conn)) {
		begin_closing(conn);
		return;
	}
	if (!conn->has_spoken && nbd_input_received_bytes(&conn->input) > 0) {
		conn->has_spoken = true;
		if (conn->worker->conn_spoke != NULL)
			conn->worker->conn_spoke(conn->worker, conn->fd);
	}
	nbd_output_start_reads(&conn->output);
	update_watch(conn);
	if (has_more_input) {
		task_cancel(&conn->task);
		loop_yield(loop_of(conn), &conn->task);
	}
}

static void advance(struct task *task)
{
	struct nbd_conn *conn = container_of(task, struct nbd_conn, task);

	if (is_serving(conn))
		serve(conn);
	else
		continue_closing(conn);
}

static void on_socket_ready(struct watch *watch, unsigned events)
{
	struct nbd_conn *conn = container_of(watch, struct nbd_conn, watch);

	/* Drop unread requests: the peer cannot get their replies, and may have sent them again. */
	if (events & (POLLHUP | POLLERR)) {
		begin_closing(conn);
		return;
	}
	nbd_input_note_events(&conn->input, events);
	if (events & POLLOUT)
		nbd_output_note_writable(&conn->output);
	schedule(conn);
}

static uint64_t moved_bytes(const struct nbd_conn *conn)
{
	return nbd_output_sent_bytes(&conn->output) + nbd_input_received_bytes(&conn->input);
}

static void start_stop_timer(struct nbd_conn *conn, uint64_t timeout)
{
	conn->stop_timeout = timeout;
	conn->moved_at_stop_check = moved_bytes(conn);
	timer_start(&conn->stop_timer, loop_of(conn), timeout);
}

static void on_stop_timer(struct timer *timer)
{
	struct nbd_conn *conn = container_of(timer, struct nbd_conn, stop_timer);
	bool is_blocked = nbd_output_is_blocked(&conn->output);

	if ((!is_blocked && !nbd_input_is_starved(&conn->input)) ||
	    moved_bytes(conn) != conn->moved_at_stop_check) {
		start_stop_timer(conn, conn->stop_timeout);
		return;
	}
	log_warning("an NBD client does not %s, so it is dropped; check whether it hangs",
		    is_blocked ? "read its replies" : "finish its request");
	begin_closing(conn);
}

static void note_kernel(struct nbd_conn *conn)
{
	nbd_input_note_kernel(&conn->input);
	nbd_output_note_kernel(&conn->output);
}

static void on_adopted(struct task *task)
{
	struct nbd_conn *conn = container_of(task, struct nbd_conn, adopt);

	enter(conn, CONN_OPEN);
	list_append(&conn->worker->conns, &conn->node);
	conn->worker->pool.conn_count++;
	if (conn->is_kernel)
		note_kernel(conn);
	update_watch(conn);
}

void nbd_conn_start(struct nbd_worker *worker, int fd, const struct nbd_negotiated *negotiated)
{
	struct nbd_conn *conn = allocate(sizeof(*conn));
	const struct nbd_input_setup input_setup = {
		.fd = fd,
		.negotiated = *negotiated,
		.volume = worker->volume,
		.fence = worker->fence,
		.requests = &conn->requests,
		.output = &conn->output,
	};

	conn->worker = worker;
	conn->fd = fd;
	conn->is_kernel = negotiated->is_kernel;
	conn->adopt.run = on_adopted;
	conn->task.run = advance;
	conn->watch.ready = on_socket_ready;
	conn->stop_timer.expired = on_stop_timer;
	nbd_requests_init(&conn->requests, &worker->pool, &conn->task);
	nbd_output_init(&conn->output, fd, negotiated, &conn->requests);
	nbd_input_init(&conn->input, &input_setup);
	nbd_socket_enlarge(fd);
	nbd_hangup_fence_add(worker->fence, fd);
	loop_post(loop_of(conn), &conn->adopt);
}

void nbd_worker_note_kernel(struct nbd_worker *worker, int fd)
{
	list_for_each(conn, &worker->conns, struct nbd_conn, node)
		if (conn->fd == fd && is_serving(conn))
			note_kernel(conn);
}

void nbd_worker_recheck_fence(struct nbd_worker *worker)
{
	list_for_each(conn, &worker->conns, struct nbd_conn, node)
		if (nbd_input_awaits_fence(&conn->input))
			schedule(conn);
}

void nbd_worker_stop(struct nbd_worker *worker)
{
	list_for_each(conn, &worker->conns, struct nbd_conn, node) {
		if (!is_serving(conn))
			continue;
		enter(conn, CONN_STOPPING);
		/* What the peer has sent can still be read, and then the stream ends. */
		shutdown(conn->fd, SHUT_RD);
		start_stop_timer(conn, STOP_TIMEOUT);
	}
}

void nbd_worker_hand_over(struct nbd_worker *worker, uint64_t timeout)
{
	list_for_each(conn, &worker->conns, struct nbd_conn, node) {
		if (!is_serving(conn))
			continue;
		enter(conn, CONN_HANDING_OVER);
		nbd_input_end_between_requests(&conn->input);
		if (timeout != FOREVER)
			start_stop_timer(conn, timeout);
		schedule(conn);
	}
}

static void reclaim(struct nbd_pool *pool)
{
	struct nbd_worker *worker = container_of(pool, struct nbd_worker, pool);

	list_for_each(conn, &worker->conns, struct nbd_conn, node) {
		if (!is_serving(conn))
			continue;
		nbd_input_reclaim(&conn->input);
		nbd_output_reclaim(&conn->output);
	}
}

void nbd_worker_init(struct nbd_worker *worker, const struct volume *volume,
		     const struct volume_queue *queue, struct nbd_hangup_fence *fence)
{
	worker->volume = volume;
	worker->fence = fence;
	list_init(&worker->conns);
	nbd_pool_init(&worker->pool, queue, reclaim);
}

bool nbd_worker_has_conns(const struct nbd_worker *worker)
{
	return !list_is_empty(&worker->conns);
}

void nbd_worker_destroy(struct nbd_worker *worker)
{
	assert(!nbd_worker_has_conns(worker));
	nbd_lenders_abandon(&worker->pool);
	nbd_pool_destroy(&worker->pool);
}

void nbd_socket_enlarge(int fd)
{
	int size = 2 * MIB;

	/* Without privilege, net.core.wmem_max caps it. */
	if (setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &size, sizeof(size)) < 0)
		setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof(size));
}
