#include "client/nbd/request.h"

static const unsigned may_follow[NBD_REQUEST_STATE_COUNT] = {
	[NBD_REQUEST_FREE] = BIT(NBD_REQUEST_RECEIVING),
	[NBD_REQUEST_RECEIVING] =
		BIT(NBD_REQUEST_EXECUTING) | BIT(NBD_REQUEST_AWAITS_BUF) | BIT(NBD_REQUEST_SENDING),
	[NBD_REQUEST_EXECUTING] = BIT(NBD_REQUEST_SENDING),
	[NBD_REQUEST_AWAITS_BUF] = BIT(NBD_REQUEST_READING),
	/* FREE: the connection has closed meanwhile. */
	[NBD_REQUEST_READING] = BIT(NBD_REQUEST_SENDING) | BIT(NBD_REQUEST_FREE),
	/* A large read goes round once for each buffer, and so does one whose buffer is reclaimed.
	 */
	[NBD_REQUEST_SENDING] =
		BIT(NBD_REQUEST_FREE) | BIT(NBD_REQUEST_AWAITS_BUF) | BIT(NBD_REQUEST_READING),
};

void nbd_request_enter(struct nbd_request *request, enum nbd_request_state next)
{
	assert(may_follow[request->state] & BIT(next));
	assert(request->op_count == 0 || next == NBD_REQUEST_EXECUTING);
	assert(next == NBD_REQUEST_SENDING ||
	       (request->buf != NULL) == (next == NBD_REQUEST_READING));
	list_remove(&request->node);
	request->state = next;
}

void nbd_requests_init(struct nbd_requests *requests, struct nbd_pool *pool, struct task *conn_task)
{
	requests->pool = pool;
	requests->conn_task = conn_task;
	list_init(&requests->free);
}

void nbd_requests_wake_conn(struct nbd_requests *requests)
{
	loop_defer(requests->pool->queue->loop, requests->conn_task);
}

struct nbd_request *nbd_request_take(struct nbd_requests *requests)
{
	struct nbd_request *request = list_pop(&requests->free, struct nbd_request, node);

	if (request != NULL)
		*request = (struct nbd_request){.state = request->state};
	else if (requests->used_count < NBD_REQUESTS_MAX)
		request = &requests->all[requests->used_count++];
	else
		return NULL;
	nbd_request_enter(request, NBD_REQUEST_RECEIVING);
	requests->unanswered_count++;
	return request;
}

void nbd_request_free(struct nbd_requests *requests, struct nbd_request *request)
{
	nbd_request_enter(request, NBD_REQUEST_FREE);
	requests->unanswered_count--;
	list_insert_after(&requests->free, &request->node);
}

void nbd_request_submit(struct nbd_requests *requests, struct nbd_request *request,
			struct nbd_buf *buf, uint32_t length)
{
	assert(request->state == NBD_REQUEST_RECEIVING || request->state == NBD_REQUEST_READING);
	nbd_command_to_op(&request->command, request->position, length, &buf->op);
	buf->request = request;
	request->op_count++;
	requests->op_count++;
	requests->modification_count += nbd_command_modifies(&request->command);
	disk_submit(requests->pool->queue->disk, &buf->op);
}

void nbd_request_op_done(struct nbd_requests *requests, struct nbd_request *request, int result)
{
	request->op_count--;
	requests->op_count--;
	requests->modification_count -= nbd_command_modifies(&request->command);
	if (request->error == NBD_SUCCESS)
		request->error = nbd_error_of_result(&request->command, result);
	nbd_requests_wake_conn(requests);
}
