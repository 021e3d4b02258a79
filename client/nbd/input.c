/* Takes requests off the socket. Writes, and commands that move no data, start from here. */
#include <string.h>

#include "client/nbd/conn.h"
#include "common/base/log.h"

enum {
	HEADER_BYTES = sizeof(struct nbd_wire_request),
	/* From here on, a read of its own costs less than copying the payload. */
	LARGE_WRITE_BYTES = 32 * 1024,
	BUFFERED_BUF_BYTES = 64 * 1024,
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
static uint32_t next_buf_bytes(const struct nbd_request *request, uint32_t limit)
{
	uint64_t offset = request->command.offset + request->position;

	if (payload_left(request) <= limit)
		return payload_left(request);
	return limit - (uint32_t)(offset % ARENA_PAGE_BYTES);
}

static enum step finish_request(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;

	if (--input->request->pending_count == 0)
		nbd_output_status(conn, input->request);
	input->request = NULL;
	input->state = NBD_INPUT_AWAITS_HEADER;
	return STEP_TAKEN;
}

void nbd_input_op_done(struct nbd_conn *conn, struct nbd_buf *buf)
{
	if (buf->request->pending_count == 0)
		nbd_output_status(conn, buf->request);
	nbd_pool_give_back(&conn->worker->pool, buf);
}

static enum step submit_buf(struct nbd_conn *conn, struct nbd_buf *buf, uint32_t length)
{
	struct nbd_request *request = conn->input.request;

	nbd_request_submit(conn, request, buf, length);
	request->position += length;
	return payload_left(request) == 0 ? finish_request(conn) : STEP_TAKEN;
}

static void route_request(struct nbd_conn *conn, struct nbd_request *request)
{
	struct nbd_input *input = &conn->input;
	uint16_t type = request->command.type;

	if (request->error == NBD_SUCCESS &&
	    (type == NBD_CMD_READ || type == NBD_CMD_BLOCK_STATUS)) {
		list_append(&conn->reads.waiting, &request->node);
		return;
	}
	input->request = request;
	request->pending_count = 1;
	if (request->error != NBD_SUCCESS && type == NBD_CMD_WRITE)
		input->state = NBD_INPUT_SKIPS_PAYLOAD;
	else if (request->error != NBD_SUCCESS)
		finish_request(conn);
	else if (nbd_command_modifies(&request->command))
		input->state = NBD_INPUT_AWAITS_HANG_UPS;
	else
		input->state = NBD_INPUT_AWAITS_PAGE;
}

static enum step take_header(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;
	struct nbd_command command;

	if (buffered_bytes(input) == 0 && conn->is_handed_over) {
		nbd_input_end(conn);
		return STEP_WAITS;
	}
	if (buffered_bytes(input) < HEADER_BYTES)
		return STEP_NEEDS_BYTES;

	bool is_framed = nbd_command_decode(input->buffer + input->start, &command);

	if (!is_framed)
		log_limited(LOG_LEVEL_WARNING, "an NBD client sent something that is no request, "
					       "so its connection ends; report this to its makers");
	if (!is_framed || command.type == NBD_CMD_DISC) {
		nbd_input_end(conn);
		return STEP_WAITS;
	}

	struct nbd_request *request = nbd_request_take(conn);

	if (request == NULL)
		return STEP_WAITS;
	input->start += HEADER_BYTES;
	request->command = command;
	request->error = nbd_command_check(&command, conn->worker->volume, &conn->negotiated);
	input->expects_large = command.type == NBD_CMD_WRITE && request->error == NBD_SUCCESS &&
			       command.length >= LARGE_WRITE_BYTES;
	route_request(conn, request);
	return STEP_TAKEN;
}

static enum step pass_hang_ups(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;

	if (!input->is_cleared && nbd_hangup_fence_is_up(conn->worker->fence))
		return STEP_WAITS;
	input->is_cleared = true;
	if (input->request->command.type != NBD_CMD_WRITE)
		input->state = NBD_INPUT_AWAITS_PAGE;
	else if (input->expects_large)
		input->state = NBD_INPUT_STREAMS_PAYLOAD;
	else
		input->state = NBD_INPUT_BUFFERS_PAYLOAD;
	return STEP_TAKEN;
}

static enum step start_without_payload(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;
	struct nbd_buf *buf = nbd_pool_take(&conn->worker->pool, &input->waiter, ARENA_PAGE_BYTES);

	if (buf == NULL)
		return STEP_WAITS;
	return submit_buf(conn, buf, input->request->command.length);
}

static enum step buffer_payload(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;
	uint32_t length = next_buf_bytes(input->request, BUFFERED_BUF_BYTES);

	if (buffered_bytes(input) < length)
		return STEP_NEEDS_BYTES;

	struct nbd_buf *buf = nbd_pool_take(&conn->worker->pool, &input->waiter, length);

	if (buf == NULL)
		return STEP_WAITS;
	memcpy(buf->op.data, input->buffer + input->start, length);
	input->start += length;
	return submit_buf(conn, buf, length);
}

static bool begin_streamed_buf(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;
	struct nbd_pool *pool = &conn->worker->pool;

	input->buf_bytes = next_buf_bytes(input->request, nbd_pool_buf_bytes(pool));
	input->buf = nbd_pool_take(pool, &input->waiter, input->buf_bytes);
	if (input->buf == NULL)
		return false;
	input->is_buf_overdue = false;
	input->filled_bytes = (uint32_t)min_u64(buffered_bytes(input), input->buf_bytes);
	memcpy(input->buf->op.data, input->buffer + input->start, input->filled_bytes);
	input->start += input->filled_bytes;
	return true;
}

static enum step stream_payload(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;

	if (input->buf == NULL && !begin_streamed_buf(conn))
		return STEP_WAITS;
	if (input->filled_bytes < input->buf_bytes)
		return STEP_NEEDS_BYTES;

	struct nbd_buf *buf = input->buf;

	input->buf = NULL;
	return submit_buf(conn, buf, input->buf_bytes);
}

static enum step skip_payload(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;
	uint32_t count = (uint32_t)min_u64(buffered_bytes(input), payload_left(input->request));

	input->start += count;
	input->request->position += count;
	return payload_left(input->request) > 0 ? STEP_NEEDS_BYTES : finish_request(conn);
}

static enum step take_step(struct nbd_conn *conn)
{
	switch (conn->input.state) {
	case NBD_INPUT_AWAITS_HEADER:
		return take_header(conn);
	case NBD_INPUT_AWAITS_HANG_UPS:
		return pass_hang_ups(conn);
	case NBD_INPUT_AWAITS_PAGE:
		return start_without_payload(conn);
	case NBD_INPUT_BUFFERS_PAYLOAD:
		return buffer_payload(conn);
	case NBD_INPUT_STREAMS_PAYLOAD:
		return stream_payload(conn);
	case NBD_INPUT_SKIPS_PAYLOAD:
		return skip_payload(conn);
	case NBD_INPUT_ENDED:
		break;
	}
	return STEP_WAITS;
}

static enum step take_steps(struct nbd_conn *conn)
{
	enum step step;

	do
		step = take_step(conn);
	while (step == STEP_TAKEN);
	return step;
}

/* How many unparsed bytes the buffer may hold after the next read. */
static size_t buffer_limit(const struct nbd_conn *conn)
{
	const struct nbd_input *input = &conn->input;

	if (input->state == NBD_INPUT_STREAMS_PAYLOAD)
		return conn->is_handed_over ? 0 : HEADER_BYTES;
	if (input->state == NBD_INPUT_AWAITS_HEADER)
		return conn->is_handed_over || input->expects_large ? HEADER_BYTES
								    : NBD_INPUT_BYTES;
	return conn->is_handed_over ? min_u64(payload_left(input->request), NBD_INPUT_BYTES)
				    : NBD_INPUT_BYTES;
}

/* Moves what is unparsed to the front of the buffer, and gives the room behind it. */
static struct iovec buffer_room(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;

	memmove(input->buffer, input->buffer + input->start, buffered_bytes(input));
	input->end -= input->start;
	input->start = 0;
	return (struct iovec){input->buffer + input->end, buffer_limit(conn) - input->end};
}

static void receive(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;
	struct iovec parts[2] = {{NULL, 0}, buffer_room(conn)};
	struct msghdr message = {.msg_iov = parts, .msg_iovlen = ARRAY_LENGTH(parts)};

	if (input->buf != NULL)
		parts[0] = (struct iovec){(uint8_t *)input->buf->op.data + input->filled_bytes,
					  input->buf_bytes - input->filled_bytes};

	ssize_t count = recvmsg(conn->fd, &message, MSG_DONTWAIT);

	if (count > 0) {
		size_t streamed = min_u64((size_t)count, parts[0].iov_len);

		input->filled_bytes += (uint32_t)streamed;
		input->end += (size_t)count - streamed;
		input->is_cleared = false;
		/* A short read emptied the socket, and more bytes will bring another event. */
		input->is_readable =
			input->is_shut || (size_t)count == parts[0].iov_len + parts[1].iov_len;
	} else if (count == 0) {
		nbd_input_end(conn);
	} else if (errno == EAGAIN) {
		input->is_readable = false;
	} else {
		nbd_conn_close(conn);
	}
}

bool nbd_input_advance(struct nbd_conn *conn)
{
	/* Two, because a large write's header and payload are read separately. */
	for (int reads_left = 2;; reads_left--) {
		if (take_steps(conn) != STEP_NEEDS_BYTES || !conn->input.is_readable)
			return false;
		if (reads_left == 0)
			return true;
		receive(conn);
	}
}

/*
 * A piece that was unfinished at the last call too is written as far as it goes in whole pages.
 * The rest of its payload then passes through the buffer, where a slow peer keeps nobody waiting.
 */
void nbd_input_reclaim(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;
	struct nbd_buf *buf = input->buf;
	bool was_overdue = input->is_buf_overdue;

	input->is_buf_overdue = true;
	if (buf == NULL || !was_overdue)
		return;

	uint64_t end =
		input->request->command.offset + input->request->position + input->filled_bytes;
	uint32_t rest = (uint32_t)min_u64(end % ARENA_PAGE_BYTES, input->filled_bytes);
	uint32_t length = input->filled_bytes - rest;

	assert(buffered_bytes(input) == 0);
	memcpy(input->buffer, (uint8_t *)buf->op.data + length, rest);
	input->start = 0;
	input->end = rest;
	input->buf = NULL;
	input->state = NBD_INPUT_BUFFERS_PAYLOAD;
	if (length > 0)
		submit_buf(conn, buf, length);
	else
		nbd_pool_give_back(&conn->worker->pool, buf);
}

/* A request that was cut short stays pending, and so is never answered. */
void nbd_input_end(struct nbd_conn *conn)
{
	struct nbd_input *input = &conn->input;

	input->state = NBD_INPUT_ENDED;
	nbd_pool_cancel_wait(&conn->worker->pool, &input->waiter);
	if (input->buf != NULL)
		nbd_pool_give_back(&conn->worker->pool, input->buf);
	input->buf = NULL;
}
