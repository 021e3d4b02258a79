#include "client/nbd/connection.h"

#include <stdlib.h>

#include "client/nbd/socket.h"
#include "common/base/log.h"

/* How long a stop waits for a peer that takes none of its replies. */
#define VAIN_LOOKS_MAX 4
#define STOP_TIMEOUT SECOND

static struct loop *loop_of(const struct nbd_connection *connection)
{
	return connection->worker->pool.queue->loop;
}

void nbd_connection_schedule(struct nbd_connection *connection)
{
	loop_defer(loop_of(connection), &connection->task);
}

struct nbd_request *nbd_request_take(struct nbd_connection *connection)
{
	struct nbd_request *request =
		list_pop(&connection->free_requests, struct nbd_request, node);

	if (request != NULL)
		*request = (struct nbd_request){0};
	else if (connection->used_request_count < NBD_REQUESTS_MAX)
		request = &connection->requests[connection->used_request_count++];
	return request;
}

void nbd_request_free(struct nbd_connection *connection, struct nbd_request *request)
{
	assert(request->piece == NULL && request->pending_count == 0);
	list_insert_after(&connection->free_requests, &request->node);
}

static void on_op_done(struct disk_op *op, int result)
{
	struct nbd_piece *piece = container_of(op, struct nbd_piece, op);
	struct nbd_connection *connection = piece->connection;
	struct nbd_request *request = piece->request;

	connection->op_count--;
	connection->vain_look_count = 0;
	connection->modification_count -= nbd_command_modifies(&request->command);
	request->pending_count--;
	if (request->error == NBD_OK)
		request->error = nbd_error_of_result(&request->command, result);

	if (connection->state != NBD_CONNECTION_OPEN)
		nbd_pool_give_back(&connection->worker->pool, piece);
	else if (piece == request->piece)
		nbd_reads_op_done(connection, piece);
	else
		nbd_input_op_done(connection, piece);
	nbd_connection_schedule(connection);
}

void nbd_request_submit(struct nbd_connection *connection, struct nbd_request *request,
			struct nbd_piece *piece, uint32_t length)
{
	assert(connection->state == NBD_CONNECTION_OPEN);
	nbd_command_to_op(&request->command, request->position, length, &piece->op);
	piece->op.done = on_op_done;
	piece->connection = connection;
	piece->request = request;
	request->pending_count++;
	connection->op_count++;
	connection->vain_look_count = 0;
	connection->modification_count += nbd_command_modifies(&request->command);
	disk_submit(connection->worker->pool.queue->disk, &piece->op);
}

static bool is_finished(const struct nbd_connection *connection)
{
	return connection->input.state == NBD_INPUT_ENDED && connection->op_count == 0 &&
	       list_is_empty(&connection->reads.waiting) &&
	       list_is_empty(&connection->output.replies);
}

void nbd_connection_close(struct nbd_connection *connection)
{
	if (connection->state != NBD_CONNECTION_OPEN)
		return;
	connection->state = NBD_CONNECTION_CLOSING;
	watch_stop(&connection->watch);
	timer_stop(&connection->look_timer);
	timer_stop(&connection->stop_timer);
	if (!connection->is_handed_over || !is_finished(connection))
		shutdown(connection->fd, SHUT_RDWR);
	nbd_input_end(connection);
	nbd_reads_reclaim(connection);
	nbd_pool_withdraw(&connection->worker->pool, &connection->reads.claim);
	nbd_connection_schedule(connection);
}

static void wind_down(struct nbd_connection *connection)
{
	struct nbd_worker *worker = connection->worker;

	if (connection->state == NBD_CONNECTION_CLOSING && connection->modification_count == 0) {
		connection->state = NBD_CONNECTION_CLOSED;
		nbd_roster_remove(worker->roster, connection->fd);
		fd_close(&connection->fd);
		worker->roster_shrank(worker);
	}
	if (connection->op_count > 0)
		return;
	task_cancel(&connection->task);
	list_remove(&connection->node);
	worker->pool.user_count--;
	free(connection);
	worker->connection_ended(worker);
}

/*
 * While its queue is long, a connection is not woken for each request. It looks for them whenever
 * an operation ends, and at the latest when they have waited as long as they would have further on.
 * A queue that has stalled goes back to sleep.
 */
static uint64_t look_interval(const struct nbd_connection *connection)
{
	if (connection->op_count < VOLUME_LONG_QUEUE_OPS || connection->input.expects_large ||
	    connection->vain_look_count >= VAIN_LOOKS_MAX)
		return 0;
	return *connection->worker->pool.queue->backlog;
}

static void on_look_timer(struct timer *timer)
{
	struct nbd_connection *connection = container_of(timer, struct nbd_connection, look_timer);

	connection->vain_look_count++;
	nbd_connection_schedule(connection);
}

/* Room is watched for only while it lacks: every read by the peer would wake us. */
static void update_watch(struct nbd_connection *connection)
{
	uint64_t interval = look_interval(connection);
	unsigned events = interval > 0 ? POLLRDHUP : POLLIN | POLLRDHUP;

	if (interval > 0)
		timer_start(&connection->look_timer, loop_of(connection), interval);
	else
		timer_stop(&connection->look_timer);
	if (connection->output.state != NBD_OUTPUT_FLOWING)
		events |= POLLOUT;
	if (events != connection->watch.events)
		watch_start(&connection->watch, loop_of(connection), connection->fd, events);
}

static void serve(struct nbd_connection *connection)
{
	nbd_output_advance(connection);
	if (!(connection->watch.events & POLLIN))
		connection->input.is_readable = true;

	bool has_more_input = nbd_input_advance(connection);

	if (is_finished(connection))
		nbd_connection_close(connection);
	if (connection->state != NBD_CONNECTION_OPEN)
		return;
	nbd_reads_advance(connection);
	update_watch(connection);
	if (has_more_input) {
		task_cancel(&connection->task);
		loop_yield(loop_of(connection), &connection->task);
	}
}

static void advance(struct task *task)
{
	struct nbd_connection *connection = container_of(task, struct nbd_connection, task);

	if (connection->state == NBD_CONNECTION_OPEN)
		serve(connection);
	else
		wind_down(connection);
}

static void on_socket_ready(struct watch *watch, unsigned events)
{
	struct nbd_connection *connection = container_of(watch, struct nbd_connection, watch);

	/* Nobody can learn the outcome of what is unread, and it may have been sent again. */
	if (events & (POLLHUP | POLLERR)) {
		nbd_connection_close(connection);
		return;
	}
	if (events & (POLLIN | POLLRDHUP))
		connection->input.is_readable = true;
	if (events & POLLRDHUP)
		connection->input.is_shut = true;
	if (events & POLLOUT)
		connection->output.state = NBD_OUTPUT_FLOWING;
	nbd_connection_schedule(connection);
}

static void on_stop_timer(struct timer *timer)
{
	struct nbd_connection *connection = container_of(timer, struct nbd_connection, stop_timer);

	if (connection->output.state != NBD_OUTPUT_FLOWING &&
	    connection->output.sent_bytes == connection->sent_at_stop_check) {
		log_warning("an NBD client does not read its replies, so it is dropped; check "
			    "whether it hangs");
		nbd_connection_close(connection);
		return;
	}
	connection->sent_at_stop_check = connection->output.sent_bytes;
	timer_start(timer, loop_of(connection), STOP_TIMEOUT);
}

void nbd_connection_stop(struct nbd_connection *connection)
{
	if (connection->state != NBD_CONNECTION_OPEN)
		return;
	/* What was sent can still be read, and then the stream ends. */
	shutdown(connection->fd, SHUT_RD);
	connection->sent_at_stop_check = connection->output.sent_bytes;
	timer_start(&connection->stop_timer, loop_of(connection), STOP_TIMEOUT);
}

void nbd_connection_hand_over(struct nbd_connection *connection)
{
	connection->is_handed_over = true;
	nbd_connection_schedule(connection);
}

static void on_arrival(struct task *task)
{
	struct nbd_connection *connection = container_of(task, struct nbd_connection, arrival);

	list_append(&connection->worker->connections, &connection->node);
	connection->worker->pool.user_count++;
	update_watch(connection);
}

void nbd_connection_start(struct nbd_worker *worker, int fd, const struct nbd_terms *terms)
{
	struct nbd_connection *connection = allocate(sizeof(*connection));

	connection->worker = worker;
	connection->fd = fd;
	connection->terms = *terms;
	connection->arrival.run = on_arrival;
	connection->task.run = advance;
	connection->watch.ready = on_socket_ready;
	connection->look_timer.expired = on_look_timer;
	connection->stop_timer.expired = on_stop_timer;
	connection->input.claim.retry = &connection->task;
	connection->reads.claim.retry = &connection->task;
	list_init(&connection->reads.waiting);
	list_init(&connection->output.replies);
	list_init(&connection->free_requests);
	nbd_socket_enlarge(fd);
	nbd_roster_add(worker->roster, fd);
	loop_post(loop_of(connection), &connection->arrival);
}

/* A peer that has taken nothing since the last call loses the space of its unsent replies. */
static void reclaim_from_reader(struct nbd_connection *connection)
{
	struct nbd_output *output = &connection->output;
	bool is_held_up = output->state != NBD_OUTPUT_FLOWING || output->interrupted != NULL;

	if (is_held_up && output->sent_bytes == connection->sent_at_reclaim) {
		if (output->state == NBD_OUTPUT_BLOCKED)
			output->state = NBD_OUTPUT_STALLED;
		nbd_reads_reclaim(connection);
		nbd_connection_schedule(connection);
	}
	connection->sent_at_reclaim = output->sent_bytes;
}

static void reclaim(struct nbd_pool *pool)
{
	struct nbd_worker *worker = container_of(pool, struct nbd_worker, pool);

	list_for_each(connection, &worker->connections, struct nbd_connection, node) {
		if (connection->state != NBD_CONNECTION_OPEN)
			continue;
		nbd_input_reclaim(connection);
		reclaim_from_reader(connection);
	}
}

void nbd_worker_init(struct nbd_worker *worker, const struct volume *volume,
		     const struct volume_queue *queue, struct nbd_roster *roster)
{
	worker->volume = volume;
	worker->roster = roster;
	list_init(&worker->connections);
	nbd_pool_init(&worker->pool, queue, reclaim);
}
