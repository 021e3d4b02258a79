/*
 * Reads and block status: the requests whose replies hold pool space until the peer takes them.
 * Each has one piece at a time, and goes round: waiting, on the disk, among the replies.
 */
#include <string.h>

#include "client/nbd/conn.h"
#include "common/base/log.h"

static void release_buf(struct nbd_conn *conn, struct nbd_request *request)
{
	if (request->buf == NULL)
		return;
	conn->reads.held_bytes -= request->buf->size;
	nbd_pool_give_back(&conn->worker->pool, request->buf);
	request->buf = NULL;
}

static bool may_fragment(const struct nbd_negotiated *negotiated, const struct nbd_command *command)
{
	return negotiated->has_structured_replies && !(command->flags & NBD_CMD_FLAG_DF);
}

/* A reply that cannot be split is gathered whole if it can be, so that it can still fail. */
static uint32_t next_buf_bytes(const struct nbd_conn *conn, const struct nbd_request *request)
{
	const struct nbd_pool *pool = &conn->worker->pool;
	bool is_interrupted = request == conn->output.interrupted;
	uint32_t left =
		(is_interrupted ? request->frame_end : request->command.length) - request->position;

	if (request->command.type == NBD_CMD_BLOCK_STATUS)
		return sizeof(conn->reads.spare);
	if (left > nbd_pool_gather_bytes(pool) ||
	    (left > nbd_pool_read_share(pool) &&
	     may_fragment(&conn->negotiated, &request->command)))
		return (uint32_t)min_u64(left, nbd_pool_buf_bytes(pool));
	return left;
}

static bool may_start(const struct nbd_conn *conn, const struct nbd_request *request, uint32_t size)
{
	size_t held = conn->reads.held_bytes;

	if (conn->output.state == NBD_OUTPUT_STALLED)
		return false;
	return held == 0 || request == conn->output.interrupted ||
	       held + size <= nbd_pool_read_share(&conn->worker->pool);
}

void nbd_reads_advance(struct nbd_conn *conn)
{
	struct nbd_reads *reads = &conn->reads;
	struct nbd_pool *pool = &conn->worker->pool;

	list_for_each(request, &reads->waiting, struct nbd_request, node) {
		uint32_t size = next_buf_bytes(conn, request);

		if (!may_start(conn, request, size))
			break;
		request->buf = nbd_pool_take(pool, &reads->waiter, size);
		if (request->buf == NULL)
			return;
		reads->held_bytes += request->buf->size;
		list_remove(&request->node);
		nbd_request_submit(conn, request, request->buf,
				   request->command.type == NBD_CMD_READ ? size
									 : request->command.length);
	}
	nbd_pool_cancel_wait(pool, &reads->waiter);
}

static void frame_data(const struct nbd_negotiated *negotiated, struct nbd_request *request)
{
	const struct nbd_command *command = &request->command;
	uint32_t length = may_fragment(negotiated, command) ? request->data_bytes : command->length;

	request->header = nbd_reply_data(command, negotiated, request->position, length);
	request->frame_end = request->position + length;
}

static void frame_extents(struct nbd_request *request, const struct disk_op *op)
{
	request->header = nbd_reply_extents(&request->command, op->data, op->extent_count);
	request->frame_end = request->data_bytes = op->extent_count * sizeof(struct disk_extent);
}

static void fail(struct nbd_conn *conn, struct nbd_request *request)
{
	release_buf(conn, request);
	if (request != conn->output.interrupted) {
		nbd_output_status(conn, request);
		return;
	}
	log_limited(LOG_LEVEL_ERROR,
		    "a read of %u bytes failed after its reply had begun, so the NBD connection "
		    "ends; use structured replies or smaller reads to get an error instead",
		    request->command.length);
	nbd_conn_close(conn);
}

void nbd_reads_op_done(struct nbd_conn *conn, struct nbd_buf *buf)
{
	struct nbd_output *output = &conn->output;
	struct nbd_request *request = buf->request;

	if (request->error != NBD_SUCCESS) {
		fail(conn, request);
		return;
	}
	request->data = buf->op.data;
	request->data_bytes = buf->op.length;
	if (request == output->interrupted) {
		output->interrupted = NULL;
		list_insert_after(&output->replies, &request->node);
		return;
	}
	if (request->command.type == NBD_CMD_READ)
		frame_data(&conn->negotiated, request);
	else
		frame_extents(request, &buf->op);
	list_append(&output->replies, &request->node);
}

void nbd_reads_data_sent(struct nbd_conn *conn, struct nbd_request *request)
{
	uint32_t frame_left = request->frame_end - request->position;

	if (frame_left > 0) {
		/* It keeps its piece, since the replies behind it may hold all other space. */
		conn->output.interrupted = request;
		nbd_request_submit(conn, request, request->buf,
				   (uint32_t)min_u64(frame_left, request->buf->size));
		return;
	}
	release_buf(conn, request);
	request->header_sent = 0;
	if (request->command.type == NBD_CMD_READ && request->position < request->command.length)
		list_append(&conn->reads.waiting, &request->node);
	else
		nbd_request_free(conn, request);
}

void nbd_reads_reclaim(struct nbd_conn *conn)
{
	struct nbd_reads *reads = &conn->reads;

	list_for_each(request, &conn->output.replies, struct nbd_request, node) {
		if (request->buf == NULL)
			continue;
		if (request->header_sent == 0) {
			list_remove(&request->node);
			list_append(&reads->waiting, &request->node);
		} else if (request->command.type == NBD_CMD_READ) {
			conn->output.interrupted = request;
			list_remove(&request->node);
			list_insert_after(&reads->waiting, &request->node);
		} else {
			request->data = memcpy(reads->spare, request->data, request->data_bytes);
		}
		release_buf(conn, request);
	}
}
