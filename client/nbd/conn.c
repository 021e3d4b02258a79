#include "client/nbd/conn.h"

#include <stdlib.h>

#include "client/nbd/socket.h"
#include "common/base/log.h"

/* How long a stop waits for a peer that takes none of its replies. */
#define EMPTY_POLLS_MAX 4
#define STOP_TIMEOUT SECOND

static struct loop *loop_of(const struct nbd_conn *conn)
{
	return conn->worker->pool.queue->loop;
}

void nbd_conn_schedule(struct nbd_conn *conn)
{
	loop_defer(loop_of(conn), &conn->task);
}

struct nbd_request *nbd_request_take(struct nbd_conn *conn)
{
	struct nbd_request *request = list_pop(&conn->free_requests, struct nbd_request, node);

	if (request != NULL)
		*request = (struct nbd_request){0};
	else if (conn->used_request_count < NBD_REQUESTS_MAX)
		request = &conn->requests[conn->used_request_count++];
	return request;
}

void nbd_request_free(struct nbd_conn *conn, struct nbd_request *request)
{
	assert(request->buf == NULL && request->pending_count == 0);
	list_insert_after(&conn->free_requests, &request->node);
}

static void on_op_done(struct disk_op *op, int result)
{
	struct nbd_buf *buf = container_of(op, struct nbd_buf, op);
	struct nbd_conn *conn = buf->conn;
	struct nbd_request *request = buf->request;

	conn->op_count--;
	conn->empty_poll_count = 0;
	conn->modification_count -= nbd_command_modifies(&request->command);
	request->pending_count--;
	if (request->error == NBD_SUCCESS)
		request->error = nbd_error_of_result(&request->command, result);

	if (conn->state != NBD_CONN_OPEN)
		nbd_pool_give_back(&conn->worker->pool, buf);
	else if (buf == request->buf)
		nbd_reads_op_done(conn, buf);
	else
		nbd_input_op_done(conn, buf);
	nbd_conn_schedule(conn);
}

void nbd_request_submit(struct nbd_conn *conn, struct nbd_request *request, struct nbd_buf *buf,
			uint32_t length)
{
	assert(conn->state == NBD_CONN_OPEN);
	nbd_command_to_op(&request->command, request->position, length, &buf->op);
	buf->op.done = on_op_done;
	buf->conn = conn;
	buf->request = request;
	request->pending_count++;
	conn->op_count++;
	conn->empty_poll_count = 0;
	conn->modification_count += nbd_command_modifies(&request->command);
	disk_submit(conn->worker->pool.queue->disk, &buf->op);
}

static bool is_finished(const struct nbd_conn *conn)
{
	return conn->input.state == NBD_INPUT_ENDED && conn->op_count == 0 &&
	       list_is_empty(&conn->reads.waiting) && list_is_empty(&conn->output.replies);
}

void nbd_conn_close(struct nbd_conn *conn)
{
	if (conn->state != NBD_CONN_OPEN)
		return;
	conn->state = NBD_CONN_CLOSING;
	watch_stop(&conn->watch);
	timer_stop(&conn->poll_timer);
	timer_stop(&conn->stop_timer);
	if (!conn->is_handed_over || !is_finished(conn))
		shutdown(conn->fd, SHUT_RDWR);
	nbd_input_end(conn);
	nbd_reads_reclaim(conn);
	nbd_pool_cancel_wait(&conn->worker->pool, &conn->reads.waiter);
	nbd_conn_schedule(conn);
}

static void wind_down(struct nbd_conn *conn)
{
	struct nbd_worker *worker = conn->worker;

	if (conn->state == NBD_CONN_CLOSING && conn->modification_count == 0) {
		conn->state = NBD_CONN_CLOSED;
		nbd_hangup_fence_remove(worker->fence, conn->fd);
		fd_close(&conn->fd);
		worker->conn_left_fence(worker);
	}
	if (conn->op_count > 0)
		return;
	task_cancel(&conn->task);
	list_remove(&conn->node);
	worker->pool.user_count--;
	free(conn);
	worker->conn_ended(worker);
}

/*
 * While its queue is long, a connection is not woken for each request. It looks for them whenever
 * an operation ends, and at the latest when they have waited as long as they would have further on.
 * A queue that has stalled goes back to sleep.
 */
static uint64_t poll_interval(const struct nbd_conn *conn)
{
	if (conn->op_count < VOLUME_LONG_QUEUE_OPS || conn->input.expects_large ||
	    conn->empty_poll_count >= EMPTY_POLLS_MAX)
		return 0;
	return *conn->worker->pool.queue->backlog;
}

static void on_poll_timer(struct timer *timer)
{
	struct nbd_conn *conn = container_of(timer, struct nbd_conn, poll_timer);

	conn->empty_poll_count++;
	nbd_conn_schedule(conn);
}

/* Room is watched for only while it lacks: every read by the peer would wake us. */
static void update_watch(struct nbd_conn *conn)
{
	uint64_t interval = poll_interval(conn);
	unsigned events = interval > 0 ? POLLRDHUP : POLLIN | POLLRDHUP;

	if (interval > 0)
		timer_start(&conn->poll_timer, loop_of(conn), interval);
	else
		timer_stop(&conn->poll_timer);
	if (conn->output.state != NBD_OUTPUT_FLOWING)
		events |= POLLOUT;
	if (events != conn->watch.events)
		watch_start(&conn->watch, loop_of(conn), conn->fd, events);
}

static void serve(struct nbd_conn *conn)
{
	nbd_output_advance(conn);
	if (!(conn->watch.events & POLLIN))
		conn->input.is_readable = true;

	bool has_more_input = nbd_input_advance(conn);

	if (is_finished(conn))
		nbd_conn_close(conn);
	if (conn->state != NBD_CONN_OPEN)
		return;
	nbd_reads_advance(conn);
	update_watch(conn);
	if (has_more_input) {
		task_cancel(&conn->task);
		loop_yield(loop_of(conn), &conn->task);
	}
}

static void advance(struct task *task)
{
	struct nbd_conn *conn = container_of(task, struct nbd_conn, task);

	if (conn->state == NBD_CONN_OPEN)
		serve(conn);
	else
		wind_down(conn);
}

static void on_socket_ready(struct watch *watch, unsigned events)
{
	struct nbd_conn *conn = container_of(watch, struct nbd_conn, watch);

	/* Nobody can learn the outcome of what is unread, and it may have been sent again. */
	if (events & (POLLHUP | POLLERR)) {
		nbd_conn_close(conn);
		return;
	}
	if (events & (POLLIN | POLLRDHUP))
		conn->input.is_readable = true;
	if (events & POLLRDHUP)
		conn->input.is_shut = true;
	if (events & POLLOUT)
		conn->output.state = NBD_OUTPUT_FLOWING;
	nbd_conn_schedule(conn);
}

static void on_stop_timer(struct timer *timer)
{
	struct nbd_conn *conn = container_of(timer, struct nbd_conn, stop_timer);

	if (conn->output.state != NBD_OUTPUT_FLOWING &&
	    conn->output.sent_bytes == conn->sent_at_stop_check) {
		log_warning("an NBD client does not read its replies, so it is dropped; check "
			    "whether it hangs");
		nbd_conn_close(conn);
		return;
	}
	conn->sent_at_stop_check = conn->output.sent_bytes;
	timer_start(timer, loop_of(conn), STOP_TIMEOUT);
}

void nbd_conn_stop(struct nbd_conn *conn)
{
	if (conn->state != NBD_CONN_OPEN)
		return;
	/* What was sent can still be read, and then the stream ends. */
	shutdown(conn->fd, SHUT_RD);
	conn->sent_at_stop_check = conn->output.sent_bytes;
	timer_start(&conn->stop_timer, loop_of(conn), STOP_TIMEOUT);
}

void nbd_conn_hand_over(struct nbd_conn *conn)
{
	conn->is_handed_over = true;
	nbd_conn_schedule(conn);
}

static void on_arrival(struct task *task)
{
	struct nbd_conn *conn = container_of(task, struct nbd_conn, arrival);

	list_append(&conn->worker->conns, &conn->node);
	conn->worker->pool.user_count++;
	update_watch(conn);
}

void nbd_conn_start(struct nbd_worker *worker, int fd, const struct nbd_negotiated *negotiated)
{
	struct nbd_conn *conn = allocate(sizeof(*conn));

	conn->worker = worker;
	conn->fd = fd;
	conn->negotiated = *negotiated;
	conn->arrival.run = on_arrival;
	conn->task.run = advance;
	conn->watch.ready = on_socket_ready;
	conn->poll_timer.expired = on_poll_timer;
	conn->stop_timer.expired = on_stop_timer;
	conn->input.waiter.retry = &conn->task;
	conn->reads.waiter.retry = &conn->task;
	list_init(&conn->reads.waiting);
	list_init(&conn->output.replies);
	list_init(&conn->free_requests);
	nbd_socket_enlarge(fd);
	nbd_hangup_fence_add(worker->fence, fd);
	loop_post(loop_of(conn), &conn->arrival);
}

/* A peer that has taken nothing since the last call loses the space of its unsent replies. */
static void reclaim_from_reader(struct nbd_conn *conn)
{
	struct nbd_output *output = &conn->output;
	bool is_held_up = output->state != NBD_OUTPUT_FLOWING || output->interrupted != NULL;

	if (is_held_up && output->sent_bytes == conn->sent_at_reclaim) {
		if (output->state == NBD_OUTPUT_BLOCKED)
			output->state = NBD_OUTPUT_STALLED;
		nbd_reads_reclaim(conn);
		nbd_conn_schedule(conn);
	}
	conn->sent_at_reclaim = output->sent_bytes;
}

static void reclaim(struct nbd_pool *pool)
{
	struct nbd_worker *worker = container_of(pool, struct nbd_worker, pool);

	list_for_each(conn, &worker->conns, struct nbd_conn, node) {
		if (conn->state != NBD_CONN_OPEN)
			continue;
		nbd_input_reclaim(conn);
		reclaim_from_reader(conn);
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
