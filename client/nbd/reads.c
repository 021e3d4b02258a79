/*
 * Reads and block status: the requests whose replies hold pool space until the peer takes them.
 * Each has one piece at a time, and goes round: waiting, on the disk, among the replies.
 */
#include <string.h>

#include "client/nbd/connection.h"
#include "common/base/log.h"

static void release_piece(struct nbd_connection *connection, struct nbd_request *request)
{
	if (request->piece == NULL)
		return;
	connection->reads.held_bytes -= request->piece->size;
	nbd_pool_give_back(&connection->worker->pool, request->piece);
	request->piece = NULL;
}

static bool may_fragment(const struct nbd_terms *terms, const struct nbd_command *command)
{
	return terms->has_structured_replies && !(command->flags & NBD_DF);
}

/* A reply that cannot be split is gathered whole if it can be, so that it can still fail. */
static uint32_t next_piece_bytes(const struct nbd_connection *connection,
				 const struct nbd_request *request)
{
	const struct nbd_pool *pool = &connection->worker->pool;
	bool is_interrupted = request == connection->output.interrupted;
	uint32_t left =
		(is_interrupted ? request->frame_end : request->command.length) - request->position;

	if (request->command.type == NBD_BLOCK_STATUS)
		return sizeof(connection->reads.spare);
	if (left > nbd_pool_gather_bytes(pool) ||
	    (left > nbd_pool_read_share(pool) &&
	     may_fragment(&connection->terms, &request->command)))
		return (uint32_t)min_u64(left, nbd_pool_piece_bytes(pool));
	return left;
}

static bool may_start(const struct nbd_connection *connection, const struct nbd_request *request,
		      uint32_t size)
{
	size_t held = connection->reads.held_bytes;

	if (connection->output.state == NBD_OUTPUT_STALLED)
		return false;
	return held == 0 || request == connection->output.interrupted ||
	       held + size <= nbd_pool_read_share(&connection->worker->pool);
}

void nbd_reads_advance(struct nbd_connection *connection)
{
	struct nbd_reads *reads = &connection->reads;
	struct nbd_pool *pool = &connection->worker->pool;

	list_for_each(request, &reads->waiting, struct nbd_request, node) {
		uint32_t size = next_piece_bytes(connection, request);

		if (!may_start(connection, request, size))
			break;
		request->piece = nbd_pool_take(pool, &reads->claim, size);
		if (request->piece == NULL)
			return;
		reads->held_bytes += request->piece->size;
		list_remove(&request->node);
		nbd_request_submit(connection, request, request->piece,
				   request->command.type == NBD_READ ? size
								     : request->command.length);
	}
	nbd_pool_withdraw(pool, &reads->claim);
}

static void frame_data(const struct nbd_terms *terms, struct nbd_request *request)
{
	const struct nbd_command *command = &request->command;
	uint32_t length = may_fragment(terms, command) ? request->data_bytes : command->length;

	request->header = nbd_reply_data(command, terms, request->position, length);
	request->frame_end = request->position + length;
}

static void frame_extents(struct nbd_request *request, const struct disk_op *op)
{
	request->header = nbd_reply_extents(&request->command, op->data, op->extent_count);
	request->frame_end = request->data_bytes = op->extent_count * sizeof(struct disk_extent);
}

static void fail(struct nbd_connection *connection, struct nbd_request *request)
{
	release_piece(connection, request);
	if (request != connection->output.interrupted) {
		nbd_output_status(connection, request);
		return;
	}
	log_limited(LOG_LEVEL_ERROR,
		    "a read of %u bytes failed after its reply had begun, so the NBD connection "
		    "ends; use structured replies or smaller reads to get an error instead",
		    request->command.length);
	nbd_connection_close(connection);
}

void nbd_reads_op_done(struct nbd_connection *connection, struct nbd_piece *piece)
{
	struct nbd_output *output = &connection->output;
	struct nbd_request *request = piece->request;

	if (request->error != NBD_OK) {
		fail(connection, request);
		return;
	}
	request->data = piece->op.data;
	request->data_bytes = piece->op.length;
	if (request == output->interrupted) {
		output->interrupted = NULL;
		list_insert_after(&output->replies, &request->node);
		return;
	}
	if (request->command.type == NBD_READ)
		frame_data(&connection->terms, request);
	else
		frame_extents(request, &piece->op);
	list_append(&output->replies, &request->node);
}

void nbd_reads_data_sent(struct nbd_connection *connection, struct nbd_request *request)
{
	uint32_t frame_left = request->frame_end - request->position;

	if (frame_left > 0) {
		/* It keeps its piece, since the replies behind it may hold all other space. */
		connection->output.interrupted = request;
		nbd_request_submit(connection, request, request->piece,
				   (uint32_t)min_u64(frame_left, request->piece->size));
		return;
	}
	release_piece(connection, request);
	request->header_sent = 0;
	if (request->command.type == NBD_READ && request->position < request->command.length)
		list_append(&connection->reads.waiting, &request->node);
	else
		nbd_request_free(connection, request);
}

void nbd_reads_reclaim(struct nbd_connection *connection)
{
	struct nbd_reads *reads = &connection->reads;

	list_for_each(request, &connection->output.replies, struct nbd_request, node) {
		if (request->piece == NULL)
			continue;
		if (request->header_sent == 0) {
			list_remove(&request->node);
			list_append(&reads->waiting, &request->node);
		} else if (request->command.type == NBD_READ) {
			connection->output.interrupted = request;
			list_remove(&request->node);
			list_insert_after(&reads->waiting, &request->node);
		} else {
			request->data = memcpy(reads->spare, request->data, request->data_bytes);
		}
		release_piece(connection, request);
	}
}
