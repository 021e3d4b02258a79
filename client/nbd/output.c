#include "client/nbd/output.h"

#include <string.h>
#include <sys/socket.h>

#include "common/base/log.h"

enum {
	PARTS_MAX = 256
};

/* The headers and data of many replies, for one sendmsg(). */
struct batch {
	struct iovec parts[PARTS_MAX];
	size_t part_count;
	size_t size;
	struct nbd_buf *lent; /* if set, the one part lies in this buffer, and is to be lent */
};

static void enter(struct nbd_output *output, enum nbd_output_state next)
{
	static const unsigned may_follow[NBD_OUTPUT_STATE_COUNT] = {
		[NBD_OUTPUT_FLOWING] = BIT(NBD_OUTPUT_BLOCKED) | BIT(NBD_OUTPUT_CLOSED),
		[NBD_OUTPUT_BLOCKED] =
			BIT(NBD_OUTPUT_FLOWING) | BIT(NBD_OUTPUT_STALLED) | BIT(NBD_OUTPUT_CLOSED),
		[NBD_OUTPUT_STALLED] = BIT(NBD_OUTPUT_FLOWING) | BIT(NBD_OUTPUT_CLOSED),
	};

	assert(may_follow[output->state] & BIT(next));
	output->state = next;
}

static void release_buf(struct nbd_output *output, struct nbd_request *request)
{
	if (request->buf == NULL)
		return;
	output->held_bytes -= request->buf->size;
	if (request->buf->is_lent)
		nbd_lender_keep(output->lender, request->buf);
	else
		nbd_pool_give_back(output->requests->pool, request->buf);
	request->buf = NULL;
}

/* The rest of a half-sent frame goes before all other requests, here and among the replies. */
static void enqueue(struct nbd_output *output, struct nbd_request *request,
		    enum nbd_request_state state)
{
	struct list *list = state == NBD_REQUEST_SENDING ? &output->replies : &output->waiting;

	nbd_request_enter(request, state);
	list_insert_after(request == output->interrupted ? list : list->prev, &request->node);
}

void nbd_output_queue_read(struct nbd_output *output, struct nbd_request *request)
{
	enqueue(output, request, NBD_REQUEST_AWAITS_BUF);
}

void nbd_output_queue_status(struct nbd_output *output, struct nbd_request *request)
{
	request->header = nbd_reply_status(&request->command, &output->negotiated, request->error);
	request->position = request->frame_end = request->data_bytes = 0;
	request->data = NULL;
	enqueue(output, request, NBD_REQUEST_SENDING);
	nbd_requests_wake_conn(output->requests);
}

/* Reading. A read has one buffer at a time. */

static bool may_fragment(const struct nbd_output *output, const struct nbd_command *command)
{
	return output->negotiated.has_structured_replies && !(command->flags & NBD_CMD_FLAG_DF);
}

static void frame_data(const struct nbd_output *output, struct nbd_request *request)
{
	const struct nbd_command *command = &request->command;
	uint32_t length = may_fragment(output, command) ? request->data_bytes : command->length;

	request->header = nbd_reply_data(command, &output->negotiated, request->position, length);
	request->frame_end = request->position + length;
}

static void frame_extents(struct nbd_request *request, const struct disk_op *op)
{
	request->header = nbd_reply_extents(&request->command, op->data, op->extent_count);
	request->frame_end = request->data_bytes = op->extent_count * sizeof(struct disk_extent);
}

static void queue_data(struct nbd_output *output, struct nbd_request *request)
{
	const struct disk_op *op = &request->buf->op;

	request->data = op->data;
	request->data_bytes = op->length;
	enqueue(output, request, NBD_REQUEST_SENDING);
	if (request == output->interrupted)
		output->interrupted = NULL;
	else if (request->command.type == NBD_CMD_READ)
		frame_data(output, request);
	else
		frame_extents(request, op);
}

static void on_read_done(struct disk_op *op, int result)
{
	struct nbd_buf *buf = container_of(op, struct nbd_buf, op);
	struct nbd_output *output = buf->owner;
	struct nbd_request *request = buf->request;

	nbd_request_op_done(output->requests, request, result);
	if (request->error != NBD_SUCCESS && request == output->interrupted &&
	    output->state != NBD_OUTPUT_CLOSED) {
		log_limited(LOG_LEVEL_ERROR,
			    "a read of %u bytes failed after its reply had begun, so the NBD "
			    "connection ends; use structured replies or smaller reads to get an "
			    "error instead",
			    request->command.length);
		nbd_output_close(output);
	}
	if (output->state == NBD_OUTPUT_CLOSED) {
		release_buf(output, request);
		nbd_request_free(output->requests, request);
	} else if (request->error != NBD_SUCCESS) {
		release_buf(output, request);
		nbd_output_queue_status(output, request);
	} else {
		queue_data(output, request);
	}
}

static void read_into_buf(struct nbd_output *output, struct nbd_request *request, uint32_t length)
{
	nbd_request_enter(request, NBD_REQUEST_READING);
	request->buf->owner = output;
	request->buf->op.done = on_read_done;
	nbd_request_submit(output->requests, request, request->buf, length);
}

/*
 * A reply that must be a single frame cannot report an error once it has begun. So its data is read
 * in one buffer if the pool allows, even beyond this connection's share.
 */
static uint32_t next_buf_bytes(const struct nbd_output *output, const struct nbd_request *request)
{
	const struct nbd_pool *pool = output->requests->pool;
	uint32_t end =
		request == output->interrupted ? request->frame_end : request->command.length;
	uint32_t left = end - request->position;

	if (request->command.type == NBD_CMD_BLOCK_STATUS)
		return sizeof(output->spare);
	if (left > nbd_pool_whole_read_bytes(pool) ||
	    (left > nbd_pool_read_share(pool) && may_fragment(output, &request->command)))
		return (uint32_t)min_u64(left, nbd_pool_buf_bytes(pool));
	return left;
}

static bool may_start(const struct nbd_output *output, const struct nbd_request *request,
		      uint32_t size)
{
	if (output->state == NBD_OUTPUT_STALLED)
		return false;
	return output->held_bytes == 0 || request == output->interrupted ||
	       output->held_bytes + size <= nbd_pool_read_share(output->requests->pool);
}

void nbd_output_start_reads(struct nbd_output *output)
{
	struct nbd_pool *pool = output->requests->pool;

	assert(output->state != NBD_OUTPUT_CLOSED);
	if (output->lender != NULL && !list_is_empty(&output->waiting))
		nbd_lender_collect(output->lender);
	list_for_each(request, &output->waiting, struct nbd_request, node) {
		uint32_t size = next_buf_bytes(output, request);

		if (!may_start(output, request, size))
			break;
		request->buf = nbd_pool_take(pool, &output->waiter, size);
		if (request->buf == NULL)
			return;
		output->held_bytes += request->buf->size;
		read_into_buf(output, request,
			      request->command.type == NBD_CMD_READ ? size
								    : request->command.length);
	}
	nbd_pool_cancel_wait(pool, &output->waiter);
}

/* Sending. Data goes to the socket straight from the pool. */

/* The socket has taken the request's header and all the data that was ready. */
static void finish_sending(struct nbd_output *output, struct nbd_request *request)
{
	uint32_t frame_left = request->frame_end - request->position;
	bool has_read_data = request->command.type == NBD_CMD_READ && request->data != NULL;

	if (frame_left > 0) {
		/* It keeps its buffer, since the replies behind it may hold all other space. */
		assert(!request->buf->is_lent);
		output->interrupted = request;
		read_into_buf(output, request, (uint32_t)min_u64(frame_left, request->buf->size));
		return;
	}
	release_buf(output, request);
	request->header_sent = 0;
	if (has_read_data && request->position < request->command.length)
		enqueue(output, request, NBD_REQUEST_AWAITS_BUF);
	else
		nbd_request_free(output->requests, request);
}

/* Credits the first reply with its part of `count` sent bytes. Returns the remainder. */
static size_t credit_first_reply(struct nbd_output *output, size_t count)
{
	struct nbd_request *request = list_first(&output->replies, struct nbd_request, node);
	size_t of_header = min_u64(count, request->header.size - request->header_sent);
	uint32_t of_data = (uint32_t)min_u64(count - of_header, request->data_bytes);

	request->header_sent += (uint8_t)of_header;
	if (of_data > 0) {
		request->data += of_data;
		request->data_bytes -= of_data;
		request->position += of_data;
	}
	if (request->header_sent == request->header.size && request->data_bytes == 0)
		finish_sending(output, request);
	return count - of_header - of_data;
}

static void add_part(struct batch *batch, void *bytes, size_t size)
{
	if (size == 0)
		return;
	batch->parts[batch->part_count++] = (struct iovec){bytes, size};
	batch->size += size;
}

static void fill_batch(struct nbd_output *output, struct batch *batch)
{
	batch->part_count = batch->size = 0;
	batch->lent = NULL;
	list_for_each(request, &output->replies, struct nbd_request, node) {
		bool is_frame_incomplete =
			request->position + request->data_bytes < request->frame_end;

		add_part(batch, request->header.bytes + request->header_sent,
			 request->header.size - request->header_sent);

		/* An incomplete frame reads its next part into the same buffer. */
		bool lends = output->lender != NULL && !is_frame_incomplete &&
			     nbd_lender_wants(output->lender, request->buf, request->data_bytes);

		if (lends && batch->size > 0)
			break;
		add_part(batch, request->data, request->data_bytes);
		batch->lent = lends ? request->buf : NULL;
		if (lends || is_frame_incomplete || batch->part_count + 2 > PARTS_MAX)
			break;
	}
}

static int send_batch(struct nbd_output *output)
{
	struct batch batch;

	fill_batch(output, &batch);

	struct msghdr message = {.msg_iov = batch.parts, .msg_iovlen = batch.part_count};
	size_t count;
	bool is_full;

	if (batch.lent != NULL) {
		batch.lent->is_lent = true;
		count = nbd_lender_send(output->lender, batch.parts, &is_full);
	} else {
		ssize_t result = sendmsg(output->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);

		if (result < 0 && errno != EAGAIN)
			return -errno;
		count = result > 0 ? (size_t)result : 0;
		is_full = count < batch.size;
	}
	if (is_full)
		enter(output, NBD_OUTPUT_BLOCKED);
	output->sent_bytes += count;
	if (output->lender != NULL)
		nbd_lender_note_sent(output->lender, count);
	while (count > 0)
		count = credit_first_reply(output, count);
	return 0;
}

int nbd_output_send(struct nbd_output *output)
{
	int err = output->state == NBD_OUTPUT_CLOSED ? -EIO : 0;

	while (err == 0 && output->state == NBD_OUTPUT_FLOWING && output->interrupted == NULL &&
	       !list_is_empty(&output->replies))
		err = send_batch(output);
	return err;
}

bool nbd_output_is_blocked(const struct nbd_output *output)
{
	return output->state == NBD_OUTPUT_BLOCKED || output->state == NBD_OUTPUT_STALLED;
}

void nbd_output_note_writable(struct nbd_output *output)
{
	if (nbd_output_is_blocked(output))
		enter(output, NBD_OUTPUT_FLOWING);
}

bool nbd_output_is_idle(const struct nbd_output *output)
{
	return list_is_empty(&output->waiting) && list_is_empty(&output->replies) &&
	       output->interrupted == NULL;
}

uint64_t nbd_output_sent_bytes(const struct nbd_output *output)
{
	return output->sent_bytes;
}

/* Frees the buffers of all queued replies. Their unsent data will be read again. */
static void release_reply_bufs(struct nbd_output *output)
{
	list_for_each(request, &output->replies, struct nbd_request, node) {
		if (request->buf == NULL)
			continue;
		if (request->header_sent > 0 && request->command.type == NBD_CMD_BLOCK_STATUS) {
			request->data = memcpy(output->spare, request->data, request->data_bytes);
			release_buf(output, request);
			continue;
		}
		if (request->header_sent > 0)
			output->interrupted = request;
		release_buf(output, request);
		enqueue(output, request, NBD_REQUEST_AWAITS_BUF);
	}
}

void nbd_output_reclaim(struct nbd_output *output)
{
	bool is_held_up = nbd_output_is_blocked(output) || output->interrupted != NULL;

	if (is_held_up && output->sent_bytes == output->sent_at_reclaim) {
		if (output->state == NBD_OUTPUT_BLOCKED)
			enter(output, NBD_OUTPUT_STALLED);
		release_reply_bufs(output);
		nbd_requests_wake_conn(output->requests);
	}
	output->sent_at_reclaim = output->sent_bytes;
}

void nbd_output_close(struct nbd_output *output)
{
	if (output->state == NBD_OUTPUT_CLOSED)
		return;
	enter(output, NBD_OUTPUT_CLOSED);
	release_reply_bufs(output);
	nbd_pool_cancel_wait(output->requests->pool, &output->waiter);
	if (output->lender != NULL)
		nbd_lender_release(output->lender);
	output->lender = NULL;
}

void nbd_output_note_kernel(struct nbd_output *output)
{
	if (output->lender == NULL && output->state != NBD_OUTPUT_CLOSED)
		output->lender = nbd_lender_create(output->requests->pool, output->fd);
}

void nbd_output_init(struct nbd_output *output, int fd, const struct nbd_negotiated *negotiated,
		     struct nbd_requests *requests)
{
	output->fd = fd;
	output->negotiated = *negotiated;
	output->requests = requests;
	output->waiter.retry = requests->conn_task;
	list_init(&output->waiting);
	list_init(&output->replies);
}
