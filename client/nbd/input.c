/* Takes requests off the socket. Writes, and commands that move no data, start from here. */
#include <string.h>

#include "client/nbd/connection.h"
#include "common/base/log.h"

enum {
	HEADER_BYTES = sizeof(struct nbd_wire_request),
	/* From here on, a read of its own costs less than copying the payload. */
	LARGE_WRITE_BYTES = 32 * 1024,
	BUFFERED_PIECE_BYTES = 64 * 1024,
};

enum step {
	STEP_TAKEN,
	STEP_NEEDS_BYTES,
	STEP_WAITS, /* for something that will schedule the connection */
};

static size_t buffered_bytes(const struct nbd_input *input)
{
	return input->end - input->start;
}

static uint32_t payload_left(const struct nbd_request *request)
{
	return request->command.length - request->position;
}

/* Pieces meet at page boundaries of the export, so that no block is written in halves. */
static uint32_t next_piece_bytes(const struct nbd_request *request, uint32_t limit)
{
	uint64_t offset = request->command.offset + request->position;

	if (payload_left(request) <= limit)
		return payload_left(request);
	return limit - (uint32_t)(offset % ARENA_PAGE_BYTES);
}

static enum step finish_request(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;

	if (--input->request->pending_count == 0)
		nbd_output_status(connection, input->request);
	input->request = NULL;
	input->state = NBD_INPUT_AWAITS_HEADER;
	return STEP_TAKEN;
}

void nbd_input_op_done(struct nbd_connection *connection, struct nbd_piece *piece)
{
	if (piece->request->pending_count == 0)
		nbd_output_status(connection, piece->request);
	nbd_pool_give_back(&connection->worker->pool, piece);
}

static enum step submit_piece(struct nbd_connection *connection, struct nbd_piece *piece,
			      uint32_t length)
{
	struct nbd_request *request = connection->input.request;

	nbd_request_submit(connection, request, piece, length);
	request->position += length;
	return payload_left(request) == 0 ? finish_request(connection) : STEP_TAKEN;
}

static void route_request(struct nbd_connection *connection, struct nbd_request *request)
{
	struct nbd_input *input = &connection->input;
	uint16_t type = request->command.type;

	if (request->error == NBD_OK && (type == NBD_READ || type == NBD_BLOCK_STATUS)) {
		list_append(&connection->reads.waiting, &request->node);
		return;
	}
	input->request = request;
	request->pending_count = 1;
	if (request->error != NBD_OK && type == NBD_WRITE)
		input->state = NBD_INPUT_SKIPS_PAYLOAD;
	else if (request->error != NBD_OK)
		finish_request(connection);
	else if (nbd_command_modifies(&request->command))
		input->state = NBD_INPUT_AWAITS_HANG_UPS;
	else
		input->state = NBD_INPUT_AWAITS_PAGE;
}

static enum step take_header(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;
	struct nbd_command command;

	if (buffered_bytes(input) == 0 && connection->is_handed_over) {
		nbd_input_end(connection);
		return STEP_WAITS;
	}
	if (buffered_bytes(input) < HEADER_BYTES)
		return STEP_NEEDS_BYTES;

	bool is_framed = nbd_command_decode(input->buffer + input->start, &command);

	if (!is_framed)
		log_limited(LOG_LEVEL_WARNING, "an NBD client sent something that is no request, "
					       "so its connection ends; report this to its makers");
	if (!is_framed || command.type == NBD_DISC) {
		nbd_input_end(connection);
		return STEP_WAITS;
	}

	struct nbd_request *request = nbd_request_take(connection);

	if (request == NULL)
		return STEP_WAITS;
	input->start += HEADER_BYTES;
	request->command = command;
	request->error =
		nbd_command_check(&command, connection->worker->volume, &connection->terms);
	input->expects_large = command.type == NBD_WRITE && request->error == NBD_OK &&
			       command.length >= LARGE_WRITE_BYTES;
	route_request(connection, request);
	return STEP_TAKEN;
}

static enum step pass_hang_ups(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;

	if (!input->is_cleared && nbd_roster_has_hang_up(connection->worker->roster))
		return STEP_WAITS;
	input->is_cleared = true;
	if (input->request->command.type != NBD_WRITE)
		input->state = NBD_INPUT_AWAITS_PAGE;
	else if (input->expects_large)
		input->state = NBD_INPUT_STREAMS_PAYLOAD;
	else
		input->state = NBD_INPUT_BUFFERS_PAYLOAD;
	return STEP_TAKEN;
}

static enum step start_without_payload(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;
	struct nbd_piece *piece =
		nbd_pool_take(&connection->worker->pool, &input->claim, ARENA_PAGE_BYTES);

	if (piece == NULL)
		return STEP_WAITS;
	return submit_piece(connection, piece, input->request->command.length);
}

static enum step buffer_payload(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;
	uint32_t length = next_piece_bytes(input->request, BUFFERED_PIECE_BYTES);

	if (buffered_bytes(input) < length)
		return STEP_NEEDS_BYTES;

	struct nbd_piece *piece = nbd_pool_take(&connection->worker->pool, &input->claim, length);

	if (piece == NULL)
		return STEP_WAITS;
	memcpy(piece->op.data, input->buffer + input->start, length);
	input->start += length;
	return submit_piece(connection, piece, length);
}

static bool begin_streamed_piece(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;
	struct nbd_pool *pool = &connection->worker->pool;

	input->piece_bytes = next_piece_bytes(input->request, nbd_pool_piece_bytes(pool));
	input->piece = nbd_pool_take(pool, &input->claim, input->piece_bytes);
	if (input->piece == NULL)
		return false;
	input->is_piece_overdue = false;
	input->filled_bytes = (uint32_t)min_u64(buffered_bytes(input), input->piece_bytes);
	memcpy(input->piece->op.data, input->buffer + input->start, input->filled_bytes);
	input->start += input->filled_bytes;
	return true;
}

static enum step stream_payload(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;

	if (input->piece == NULL && !begin_streamed_piece(connection))
		return STEP_WAITS;
	if (input->filled_bytes < input->piece_bytes)
		return STEP_NEEDS_BYTES;

	struct nbd_piece *piece = input->piece;

	input->piece = NULL;
	return submit_piece(connection, piece, input->piece_bytes);
}

static enum step skip_payload(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;
	uint32_t count = (uint32_t)min_u64(buffered_bytes(input), payload_left(input->request));

	input->start += count;
	input->request->position += count;
	return payload_left(input->request) > 0 ? STEP_NEEDS_BYTES : finish_request(connection);
}

static enum step take_step(struct nbd_connection *connection)
{
	switch (connection->input.state) {
	case NBD_INPUT_AWAITS_HEADER:
		return take_header(connection);
	case NBD_INPUT_AWAITS_HANG_UPS:
		return pass_hang_ups(connection);
	case NBD_INPUT_AWAITS_PAGE:
		return start_without_payload(connection);
	case NBD_INPUT_BUFFERS_PAYLOAD:
		return buffer_payload(connection);
	case NBD_INPUT_STREAMS_PAYLOAD:
		return stream_payload(connection);
	case NBD_INPUT_SKIPS_PAYLOAD:
		return skip_payload(connection);
	case NBD_INPUT_ENDED:
		break;
	}
	return STEP_WAITS;
}

static enum step take_steps(struct nbd_connection *connection)
{
	enum step step;

	do
		step = take_step(connection);
	while (step == STEP_TAKEN);
	return step;
}

/* How many unparsed bytes the buffer may hold after the next read. */
static size_t buffer_limit(const struct nbd_connection *connection)
{
	const struct nbd_input *input = &connection->input;

	if (input->state == NBD_INPUT_STREAMS_PAYLOAD)
		return connection->is_handed_over ? 0 : HEADER_BYTES;
	if (input->state == NBD_INPUT_AWAITS_HEADER)
		return connection->is_handed_over || input->expects_large ? HEADER_BYTES
									  : NBD_INPUT_BYTES;
	return connection->is_handed_over ? min_u64(payload_left(input->request), NBD_INPUT_BYTES)
					  : NBD_INPUT_BYTES;
}

/* Moves what is unparsed to the front of the buffer, and gives the room behind it. */
static struct iovec buffer_room(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;

	memmove(input->buffer, input->buffer + input->start, buffered_bytes(input));
	input->end -= input->start;
	input->start = 0;
	return (struct iovec){input->buffer + input->end, buffer_limit(connection) - input->end};
}

static void receive(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;
	struct iovec parts[2] = {{NULL, 0}, buffer_room(connection)};
	struct msghdr message = {.msg_iov = parts, .msg_iovlen = ARRAY_LENGTH(parts)};

	if (input->piece != NULL)
		parts[0] = (struct iovec){(uint8_t *)input->piece->op.data + input->filled_bytes,
					  input->piece_bytes - input->filled_bytes};

	ssize_t count = recvmsg(connection->fd, &message, MSG_DONTWAIT);

	if (count > 0) {
		size_t streamed = min_u64((size_t)count, parts[0].iov_len);

		input->filled_bytes += (uint32_t)streamed;
		input->end += (size_t)count - streamed;
		input->is_cleared = false;
		/* A short read emptied the socket, and more bytes will bring another event. */
		input->is_readable =
			input->is_shut || (size_t)count == parts[0].iov_len + parts[1].iov_len;
	} else if (count == 0) {
		nbd_input_end(connection);
	} else if (errno == EAGAIN) {
		input->is_readable = false;
	} else {
		nbd_connection_close(connection);
	}
}

bool nbd_input_advance(struct nbd_connection *connection)
{
	/* Two, because a large write's header and payload are read separately. */
	for (int reads_left = 2;; reads_left--) {
		if (take_steps(connection) != STEP_NEEDS_BYTES || !connection->input.is_readable)
			return false;
		if (reads_left == 0)
			return true;
		receive(connection);
	}
}

/*
 * A piece that was unfinished at the last call too is written as far as it goes in whole pages.
 * The rest of its payload then passes through the buffer, where a slow peer keeps nobody waiting.
 */
void nbd_input_reclaim(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;
	struct nbd_piece *piece = input->piece;
	bool was_overdue = input->is_piece_overdue;

	input->is_piece_overdue = true;
	if (piece == NULL || !was_overdue)
		return;

	uint64_t end =
		input->request->command.offset + input->request->position + input->filled_bytes;
	uint32_t rest = (uint32_t)min_u64(end % ARENA_PAGE_BYTES, input->filled_bytes);
	uint32_t length = input->filled_bytes - rest;

	assert(buffered_bytes(input) == 0);
	memcpy(input->buffer, (uint8_t *)piece->op.data + length, rest);
	input->start = 0;
	input->end = rest;
	input->piece = NULL;
	input->state = NBD_INPUT_BUFFERS_PAYLOAD;
	if (length > 0)
		submit_piece(connection, piece, length);
	else
		nbd_pool_give_back(&connection->worker->pool, piece);
}

/* A request that was cut short stays pending, and so is never answered. */
void nbd_input_end(struct nbd_connection *connection)
{
	struct nbd_input *input = &connection->input;

	input->state = NBD_INPUT_ENDED;
	nbd_pool_withdraw(&connection->worker->pool, &input->claim);
	if (input->piece != NULL)
		nbd_pool_give_back(&connection->worker->pool, input->piece);
	input->piece = NULL;
}
