/* Frames wait in one queue, as headers and pointers: only the kernel copies a payload. */
#include <stdlib.h>

#include "common/link/tcp/tcp.h"

enum {
	BATCH_PARTS_MAX = 1024 /* the kernel's limit */
};

struct batch {
	struct iovec parts[BATCH_PARTS_MAX];
	size_t part_count;
	size_t size;
	size_t skip_bytes; /* sent already */
	bool may_fault;
};

void tcp_sender_init(struct tcp_link *tcp, const struct queue_params *queue_params)
{
	struct tcp_sender *sender = &tcp->sender;

	tcp->transfers.limit =
		min_u64(max_u64(queue_params->transfer_count, LINK_ROOM_MIN), TCP_READS_MAX);
	sender->capacity = tcp->transfers.limit + queue_params->message_count + TCP_READS_MAX;
	sender->ring = allocate(sender->capacity * sizeof(*sender->ring));
	sender->message_limit = queue_params->message_count;
	sender->message_stride = round_up(queue_params->message_bytes, 8);
	sender->messages = allocate(sender->message_limit * sender->message_stride);
}

void tcp_sender_destroy(struct tcp_sender *sender)
{
	free(sender->ring);
	free(sender->messages);
}

static struct tcp_outgoing *outgoing_at(struct tcp_sender *sender, unsigned position)
{
	return &sender->ring[(sender->first + position) % sender->capacity];
}

static struct tcp_outgoing *queue_frame(struct tcp_sender *sender, struct tcp_frame frame,
					void *payload)
{
	assert(sender->count < sender->capacity && frame.length > 0);
	struct tcp_outgoing *outgoing = outgoing_at(sender, sender->count++);

	*outgoing = (struct tcp_outgoing){
		.header = tcp_frame_encode(&frame),
		.type = frame.type,
		.payload = payload,
		.payload_bytes = frame.type == TCP_FRAME_READ ? 0 : frame.length,
	};
	return outgoing;
}

void *tcp_next_message(struct tcp_sender *sender)
{
	size_t index = (sender->sent_message_count + sender->message_count) % sender->message_limit;

	if (sender->message_count == sender->message_limit)
		return NULL;
	return sender->messages + index * sender->message_stride;
}

void tcp_queue_message(struct tcp_sender *sender, size_t size)
{
	assert(sender->message_count < sender->message_limit);
	queue_frame(sender, (struct tcp_frame){.type = TCP_FRAME_MESSAGE, .length = (uint32_t)size},
		    tcp_next_message(sender));
	sender->message_count++;
}

void tcp_queue_transfer(struct tcp_link *tcp, enum tcp_frame_type type,
			const struct link_transfer *transfer)
{
	const struct tcp_mr *ours = container_of(transfer->mr, struct tcp_mr, mr);
	struct tcp_transfers *transfers = &tcp->transfers;
	struct tcp_frame frame = {type, transfer->length, transfer->peer_key,
				  transfer->peer_address};

	assert(ours->uses & (type == TCP_FRAME_READ ? LINK_USE_DESTINATION : LINK_USE_SOURCE));
	assert(range_fits((uintptr_t)transfer->data - (uintptr_t)ours->mr.base, transfer->length,
			  ours->mr.size));
	assert(transfers->queued - transfers->retired < transfers->limit);

	struct tcp_outgoing *outgoing = queue_frame(&tcp->sender, frame, transfer->data);

	outgoing->mr_key = ours->mr.key;
	outgoing->may_fault = ours->may_fault;
	outgoing->transfer = &transfers->ring[transfers->queued++ % TCP_READS_MAX];
	*outgoing->transfer = (struct tcp_transfer){
		.data = transfer->data,
		.length = transfer->length,
		.is_read = type == TCP_FRAME_READ,
		.may_fault = ours->may_fault,
		.notify = transfer->notify,
	};
}

void tcp_queue_response(struct tcp_sender *sender, const struct tcp_frame *read, void *data)
{
	struct tcp_frame frame = {.type = TCP_FRAME_READ_RESPONSE, .length = read->length};
	struct tcp_outgoing *outgoing = queue_frame(sender, frame, data);

	outgoing->mr_key = read->key;
	outgoing->may_fault = true;
	sender->response_count++;
}

/* The oldest incomplete transfer, if the socket has taken it. */
static const struct tcp_transfer *oldest_sent(const struct tcp_transfers *transfers)
{
	const struct tcp_transfer *oldest = &transfers->ring[transfers->completed % TCP_READS_MAX];

	return transfers->completed < transfers->queued && oldest->is_sent ? oldest : NULL;
}

/* Transfers complete in order, so a write that was sent still waits for the reads before it. */
static void complete_sent_writes(struct tcp_transfers *transfers)
{
	for (const struct tcp_transfer *oldest;
	     (oldest = oldest_sent(transfers)) != NULL && !oldest->is_read;)
		transfers->completed++;
}

const struct tcp_transfer *tcp_awaited_read(const struct tcp_transfers *transfers)
{
	return oldest_sent(transfers);
}

void tcp_complete_read(struct tcp_transfers *transfers)
{
	transfers->completed++;
	complete_sent_writes(transfers);
}

static void batch_add(struct batch *batch, void *bytes, size_t size)
{
	size_t skipped = min_u64(batch->skip_bytes, size);

	batch->skip_bytes -= skipped;
	if (skipped == size)
		return;
	batch->parts[batch->part_count++] = (struct iovec){(char *)bytes + skipped, size - skipped};
	batch->size += size - skipped;
}

static int batch_gather(struct batch *batch, struct tcp_link *tcp)
{
	struct tcp_sender *sender = &tcp->sender;

	batch->part_count = batch->size = 0;
	batch->skip_bytes = sender->first_sent_bytes;
	batch->may_fault = false;
	for (unsigned i = 0; i < sender->count && batch->part_count + 2 <= BATCH_PARTS_MAX; i++) {
		struct tcp_outgoing *outgoing = outgoing_at(sender, i);
		bool is_from_mr = outgoing->type == TCP_FRAME_READ_RESPONSE ||
				  outgoing->type == TCP_FRAME_WRITE;

		if (is_from_mr && tcp_pd_find(tcp->link.pd, outgoing->mr_key) == NULL)
			return tcp_link_fail(tcp, -EACCES,
					     "the peer was reading memory that has been withdrawn; "
					     "it must connect again");
		batch_add(batch, &outgoing->header, sizeof(outgoing->header));
		batch_add(batch, outgoing->payload, outgoing->payload_bytes);
		batch->may_fault |= outgoing->may_fault;
	}
	return 0;
}

static void drop_first_frame(struct tcp_sender *sender)
{
	const struct tcp_outgoing *outgoing = outgoing_at(sender, 0);

	if (outgoing->type == TCP_FRAME_MESSAGE) {
		sender->sent_message_count++;
		sender->message_count--;
	} else if (outgoing->type == TCP_FRAME_READ_RESPONSE) {
		sender->response_count--;
	} else {
		outgoing->transfer->is_sent = true;
	}
	/* Starting over keeps a lightly used ring in the cache. */
	sender->first = --sender->count == 0 ? 0 : (sender->first + 1) % sender->capacity;
}

static void drop_sent_bytes(struct tcp_sender *sender, size_t size)
{
	sender->first_sent_bytes += size;
	while (sender->count > 0) {
		size_t whole = sizeof(struct tcp_header) + outgoing_at(sender, 0)->payload_bytes;

		if (sender->first_sent_bytes < whole)
			return;
		sender->first_sent_bytes -= whole;
		drop_first_frame(sender);
	}
}

static void send_batch(struct tcp_link *tcp)
{
	struct batch batch;

	if (batch_gather(&batch, tcp) < 0)
		return;

	struct msghdr message = {.msg_iov = batch.parts, .msg_iovlen = batch.part_count};
	ssize_t count = sendmsg(tcp->fd, &message, MSG_NOSIGNAL);

	if (count >= 0) {
		drop_sent_bytes(&tcp->sender, (size_t)count);
		/* A fault also cuts a call short, and only the next call tells which it was. */
		tcp->sender.is_blocked = (size_t)count < batch.size && !batch.may_fault;
	} else if (errno == EAGAIN) {
		tcp->sender.is_blocked = true;
	} else {
		tcp_link_fail_with_errno(tcp, -errno);
	}
}

void tcp_send(struct tcp_link *tcp)
{
	while (tcp->sender.count > 0 && !tcp->sender.is_blocked && tcp->failure == 0) {
		tcp_pd_hold(tcp->link.pd);
		send_batch(tcp);
		tcp_pd_release(tcp->link.pd);
	}
	complete_sent_writes(&tcp->transfers);
}
