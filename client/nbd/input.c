#include "client/nbd/input.h"

#include <string.h>
#include <sys/socket.h>

#include "common/base/log.h"

enum {
	HEADER_BYTES = sizeof(struct nbd_wire_request),
	/* From this size on, a separate recvmsg() into the pool costs less than a copy. */
	LARGE_WRITE_BYTES = 32 * 1024,
	BUFFERED_BYTES_MAX = 64 * 1024, /* for each operation of a write that is copied */
	/* What stays in the socket takes under 64 KiB of the peer's buffer, however it was cut. */
	PEEKS_MAX = 12,
	PEEKED_BYTES_MAX = 17 * 1024,
	LONE_WRITE_BYTES_MAX = 4096,
	LONE_COUNT_MIN = 4,
};

enum step {
	STEP_TAKEN,
	STEP_NEEDS_BYTES,
	STEP_WAITS, /* for something that will wake the connection */
};

static void enter(struct nbd_input *input, enum nbd_input_state next)
{
	/* Any state may also be followed by ENDED. */
	static const unsigned may_follow[NBD_INPUT_STATE_COUNT] = {
		[NBD_INPUT_AWAITS_HEADER] = BIT(NBD_INPUT_AWAITS_FENCE) |
					    BIT(NBD_INPUT_AWAITS_BUF) |
					    BIT(NBD_INPUT_SKIPS_PAYLOAD),
		[NBD_INPUT_AWAITS_FENCE] = BIT(NBD_INPUT_AWAITS_BUF) |
					   BIT(NBD_INPUT_BUFFERS_PAYLOAD) |
					   BIT(NBD_INPUT_STREAMS_PAYLOAD),
		[NBD_INPUT_AWAITS_BUF] = BIT(NBD_INPUT_AWAITS_HEADER),
		[NBD_INPUT_BUFFERS_PAYLOAD] = BIT(NBD_INPUT_AWAITS_HEADER),
		[NBD_INPUT_STREAMS_PAYLOAD] =
			BIT(NBD_INPUT_AWAITS_HEADER) | BIT(NBD_INPUT_BUFFERS_PAYLOAD),
		[NBD_INPUT_SKIPS_PAYLOAD] = BIT(NBD_INPUT_AWAITS_HEADER),
	};

	assert(next == NBD_INPUT_ENDED || (may_follow[input->state] & BIT(next)));
	input->state = next;
}

static struct nbd_pool *pool_of(const struct nbd_input *input)
{
	return input->setup.requests->pool;
}

static size_t buffered_bytes(const struct nbd_input *input)
{
	return input->end - input->start;
}

static uint32_t payload_left(const struct nbd_request *request)
{
	return request->command.length - request->position;
}

/* A write is split at page boundaries of the export, so that no block is written in halves. */
static uint32_t next_buf_bytes(const struct nbd_request *request, uint32_t limit)
{
	uint64_t offset = request->command.offset + request->position;

	if (payload_left(request) <= limit)
		return payload_left(request);
	return limit - (uint32_t)(offset % ARENA_PAGE_BYTES);
}

static enum step finish_receiving(struct nbd_input *input)
{
	if (input->request->op_count > 0)
		nbd_request_enter(input->request, NBD_REQUEST_EXECUTING);
	else
		nbd_output_queue_status(input->setup.output, input->request);
	input->request = NULL;
	enter(input, NBD_INPUT_AWAITS_HEADER);
	return STEP_TAKEN;
}

static void on_op_done(struct disk_op *op, int result)
{
	struct nbd_buf *buf = container_of(op, struct nbd_buf, op);
	struct nbd_input *input = buf->owner;
	struct nbd_request *request = buf->request;

	nbd_request_op_done(input->setup.requests, request, result);
	nbd_pool_give_back(pool_of(input), buf);
	if (request->state == NBD_REQUEST_EXECUTING && request->op_count == 0)
		nbd_output_queue_status(input->setup.output, request);
}

static enum step submit_buf(struct nbd_input *input, struct nbd_buf *buf, uint32_t length)
{
	struct nbd_request *request = input->request;

	buf->owner = input;
	buf->op.done = on_op_done;
	nbd_request_submit(input->setup.requests, request, buf, length);
	request->position += length;
	return payload_left(request) == 0 ? finish_receiving(input) : STEP_TAKEN;
}

static void route_request(struct nbd_input *input, struct nbd_request *request)
{
	uint16_t type = request->command.type;
	bool is_refused = request->error != NBD_SUCCESS;

	if (is_refused && type != NBD_CMD_WRITE) {
		nbd_output_queue_status(input->setup.output, request);
		return;
	}
	if (type == NBD_CMD_READ || type == NBD_CMD_BLOCK_STATUS) {
		nbd_output_queue_read(input->setup.output, request);
		return;
	}
	input->request = request;
	if (is_refused)
		enter(input, NBD_INPUT_SKIPS_PAYLOAD);
	else if (nbd_command_modifies(&request->command))
		enter(input, NBD_INPUT_AWAITS_FENCE);
	else
		enter(input, NBD_INPUT_AWAITS_BUF);
}

static enum step take_header(struct nbd_input *input)
{
	struct nbd_command command;

	if (buffered_bytes(input) == 0 && input->ends_after_request) {
		input->is_paused = true;
		nbd_input_end(input);
		return STEP_WAITS;
	}
	if (buffered_bytes(input) < HEADER_BYTES)
		return STEP_NEEDS_BYTES;

	bool has_magic = nbd_command_decode(input->buffer + input->start, &command);

	if (!has_magic)
		log_limited(LOG_LEVEL_WARNING,
			    "an NBD client sent a request without the NBD magic number, so its "
			    "connection ends; report this to that program's authors");
	if (!has_magic || command.type == NBD_CMD_DISC) {
		nbd_input_end(input);
		return STEP_WAITS;
	}

	struct nbd_request *request = nbd_request_take(input->setup.requests);

	if (request == NULL)
		return STEP_WAITS;
	input->start += HEADER_BYTES;
	request->command = command;
	request->error = nbd_command_check(&command, input->setup.volume, &input->setup.negotiated);
	input->is_in_large_write = command.type == NBD_CMD_WRITE && request->error == NBD_SUCCESS &&
				   command.length >= LARGE_WRITE_BYTES;

	bool is_lone = input->setup.requests->unanswered_count == 1 &&
		       (command.type != NBD_CMD_WRITE || command.length <= LONE_WRITE_BYTES_MAX);

	input->lone_count = is_lone ? input->lone_count + 1 : 0;
	route_request(input, request);
	return STEP_TAKEN;
}

static enum step pass_fence(struct nbd_input *input)
{
	if (!input->has_passed_fence && nbd_hangup_fence_is_up(input->setup.fence))
		return STEP_WAITS;
	input->has_passed_fence = true;
	if (input->request->command.type != NBD_CMD_WRITE)
		enter(input, NBD_INPUT_AWAITS_BUF);
	else if (input->is_in_large_write)
		enter(input, NBD_INPUT_STREAMS_PAYLOAD);
	else
		enter(input, NBD_INPUT_BUFFERS_PAYLOAD);
	return STEP_TAKEN;
}

static enum step start_without_payload(struct nbd_input *input)
{
	struct nbd_buf *buf = nbd_pool_take(pool_of(input), &input->waiter, ARENA_PAGE_BYTES);

	return buf == NULL ? STEP_WAITS : submit_buf(input, buf, input->request->command.length);
}

static enum step buffer_payload(struct nbd_input *input)
{
	uint32_t length = next_buf_bytes(input->request, BUFFERED_BYTES_MAX);

	if (buffered_bytes(input) < length)
		return STEP_NEEDS_BYTES;

	struct nbd_buf *buf = nbd_pool_take(pool_of(input), &input->waiter, length);

	if (buf == NULL)
		return STEP_WAITS;
	memcpy(buf->op.data, input->buffer + input->start, length);
	input->start += length;
	return submit_buf(input, buf, length);
}

static bool begin_streamed_buf(struct nbd_input *input)
{
	struct nbd_pool *pool = pool_of(input);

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

static enum step stream_payload(struct nbd_input *input)
{
	if (input->buf == NULL && !begin_streamed_buf(input))
		return STEP_WAITS;
	if (input->filled_bytes < input->buf_bytes)
		return STEP_NEEDS_BYTES;

	struct nbd_buf *buf = input->buf;

	input->buf = NULL;
	return submit_buf(input, buf, input->buf_bytes);
}

static enum step skip_payload(struct nbd_input *input)
{
	uint32_t count = (uint32_t)min_u64(buffered_bytes(input), payload_left(input->request));

	input->start += count;
	input->request->position += count;
	return payload_left(input->request) > 0 ? STEP_NEEDS_BYTES : finish_receiving(input);
}

static enum step take_step(struct nbd_input *input)
{
	switch (input->state) {
	case NBD_INPUT_AWAITS_HEADER:
		return take_header(input);
	case NBD_INPUT_AWAITS_FENCE:
		return pass_fence(input);
	case NBD_INPUT_AWAITS_BUF:
		return start_without_payload(input);
	case NBD_INPUT_BUFFERS_PAYLOAD:
		return buffer_payload(input);
	case NBD_INPUT_STREAMS_PAYLOAD:
		return stream_payload(input);
	case NBD_INPUT_SKIPS_PAYLOAD:
		return skip_payload(input);
	default:
		return STEP_WAITS;
	}
}

static enum step take_steps(struct nbd_input *input)
{
	enum step step;

	do
		step = take_step(input);
	while (step == STEP_TAKEN);
	return step;
}

/* How many unparsed bytes the buffer may hold after the next recvmsg(). */
static size_t buffer_limit(const struct nbd_input *input)
{
	if (input->state == NBD_INPUT_STREAMS_PAYLOAD)
		return input->ends_after_request ? 0 : HEADER_BYTES;
	if (input->state == NBD_INPUT_AWAITS_HEADER)
		return input->ends_after_request || input->is_in_large_write ? HEADER_BYTES
									     : NBD_INPUT_BYTES;
	return input->ends_after_request ? min_u64(payload_left(input->request), NBD_INPUT_BYTES)
					 : NBD_INPUT_BYTES;
}

/* Moves the unparsed bytes to the front of the buffer, and returns the room behind them. */
static struct iovec buffer_room(struct nbd_input *input)
{
	memmove(input->buffer, input->buffer + input->start, buffered_bytes(input));
	input->end -= input->start;
	input->start = 0;
	return (struct iovec){input->buffer + input->end, buffer_limit(input) - input->end};
}

/*
 * Taking bytes out of a Unix socket wakes all that sleep on its other end, and so the kernel's
 * receiver, which finds no reply and sleeps again. A lone request would pay for that by itself. So
 * while requests come one at a time, we only peek at them, and take several out together.
 */
static bool should_peek(const struct nbd_input *input)
{
	return input->may_peek && input->lone_count >= LONE_COUNT_MIN &&
	       !input->ends_after_request && input->peek_count < PEEKS_MAX &&
	       input->peeked_bytes < PEEKED_BYTES_MAX;
}

/* Unless it goes on peeking. Whoever reads the socket next must not get these requests again. */
static int drop_peeked(struct nbd_input *input)
{
	size_t size = input->peeked_bytes;

	if (size == 0 || should_peek(input))
		return 0;

	uint8_t dropped[PEEKED_BYTES_MAX];

	input->peeked_bytes = input->peek_count = 0;
	return recv(input->setup.fd, dropped, size, MSG_DONTWAIT) == (ssize_t)size ? 0 : -EIO;
}

static int receive(struct nbd_input *input)
{
	bool peeks = should_peek(input);
	struct iovec parts[2] = {{NULL, 0}, buffer_room(input)};
	struct msghdr message = {.msg_iov = parts, .msg_iovlen = ARRAY_LENGTH(parts)};

	if (input->buf != NULL)
		parts[0] = (struct iovec){(uint8_t *)input->buf->op.data + input->filled_bytes,
					  input->buf_bytes - input->filled_bytes};

	assert(peeks ? input->buf == NULL : input->peeked_bytes == 0);
	if (peeks)
		parts[1].iov_len =
			min_u64(parts[1].iov_len, PEEKED_BYTES_MAX - input->peeked_bytes);

	ssize_t count = recvmsg(input->setup.fd, &message, MSG_DONTWAIT | (peeks ? MSG_PEEK : 0));

	if (count > 0) {
		size_t streamed = min_u64((size_t)count, parts[0].iov_len);

		input->filled_bytes += (uint32_t)streamed;
		input->end += (size_t)count - streamed;
		input->received_bytes += (size_t)count;
		input->peeked_bytes += peeks ? (size_t)count : 0;
		input->peek_count += peeks;
		input->has_passed_fence = false;
		/* A short read emptied the socket, and more bytes will bring another event. */
		input->is_readable =
			input->has_eof || (size_t)count == parts[0].iov_len + parts[1].iov_len;
	} else if (count == 0) {
		nbd_input_end(input);
	} else if (errno == EAGAIN) {
		input->is_readable = false;
	} else {
		return -errno;
	}
	return 0;
}

int nbd_input_receive(struct nbd_input *input, bool *has_more)
{
	/* Before the steps, which may end the input for a hand-over. */
	int err = input->ends_after_request ? drop_peeked(input) : 0;

	/* Two reads in a turn, because a large write's header and payload are read separately. */
	for (int reads_left = 2; err == 0; reads_left--) {
		bool needs_bytes = take_steps(input) == STEP_NEEDS_BYTES;

		input->is_starved = needs_bytes && !input->is_readable;
		*has_more = needs_bytes && input->is_readable;
		err = drop_peeked(input);
		if (err < 0 || !*has_more || reads_left == 0)
			break;
		err = receive(input);
	}
	return err;
}

void nbd_input_note_events(struct nbd_input *input, unsigned events)
{
	if (events & (POLLIN | POLLRDHUP))
		input->is_readable = true;
	if (events & POLLRDHUP)
		input->has_eof = true;
}

/*
 * Writes the whole pages that have arrived. The rest of the payload then passes through the input's
 * own buffer, so that this slow peer holds no pool space while it sends.
 */
void nbd_input_reclaim(struct nbd_input *input)
{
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
	enter(input, NBD_INPUT_BUFFERS_PAYLOAD);
	if (length > 0)
		submit_buf(input, buf, length);
	else
		nbd_pool_give_back(pool_of(input), buf);
}

void nbd_input_note_kernel(struct nbd_input *input)
{
	/* Each peek then begins where the last one ended. */
	if (!input->may_peek)
		input->may_peek = setsockopt(input->setup.fd, SOL_SOCKET, SO_PEEK_OFF, &(int){0},
					     sizeof(int)) == 0;
}

void nbd_input_end_between_requests(struct nbd_input *input)
{
	input->ends_after_request = true;
}

void nbd_input_end(struct nbd_input *input)
{
	enter(input, NBD_INPUT_ENDED);
	nbd_pool_cancel_wait(pool_of(input), &input->waiter);
	if (input->buf != NULL)
		nbd_pool_give_back(pool_of(input), input->buf);
	input->buf = NULL;
}

void nbd_input_init(struct nbd_input *input, const struct nbd_input_setup *setup)
{
	input->setup = *setup;
	input->waiter.retry = setup->requests->conn_task;
}
