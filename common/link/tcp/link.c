/* An established TCP link: its socket, its regions, and the frames that it sends and receives. */
#include <inttypes.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/link/tcp/tcp.h"

/* Heartbeats find a dead peer sooner. These find one dead connection among live ones. */
enum {
	PROBE_AFTER_SECONDS = 5,
	PROBE_EVERY_SECONDS = 1,
};

int tcp_socket_open(sa_family_t family, struct error *error)
{
	int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return error_set(error, -errno, "cannot open a TCP socket: %s; %s", strerror(errno),
				 errno == EAFNOSUPPORT ? "enable IPv6, or use an IPv4 address"
						       : "check 'ulimit -n' and free memory");
	return fd;
}

void tcp_socket_set(int fd, int level, int option, int value)
{
	setsockopt(fd, level, option, &value, sizeof(value));
}

static void tcp_socket_tune(int fd)
{
	tcp_socket_set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	tcp_socket_set(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, TCP_SILENCE_LIMIT_MS);
	tcp_socket_set(fd, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_AFTER_SECONDS);
	tcp_socket_set(fd, IPPROTO_TCP, TCP_KEEPINTVL, PROBE_EVERY_SECONDS);
	tcp_socket_set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

int tcp_socket_explain(int code, struct error *error)
{
	switch (-code) {
	case ECONNREFUSED:
		return error_set(error, code,
				 "nothing listens on that TCP port; check the address, and that "
				 "the server runs with --listen tcp://");
	case EPIPE:
	case ECONNRESET:
		return error_set(error, -ECONNRESET,
				 "the peer closed the connection; its log may say why");
	case ETIMEDOUT:
		return error_set(error, code,
				 "the peer does not answer; check its host, the network and any "
				 "firewall");
	case EFAULT:
		return error_set(error, code,
				 "part of a mapped file is gone; check whether the export has "
				 "shrunk or its file system is full");
	default:
		return error_set(error, code,
				 "the connection failed: %s; check the address and the network",
				 strerror(-code));
	}
}

int tcp_socket_fill(int fd, void *bytes, size_t size, size_t *filled)
{
	while (*filled < size) {
		ssize_t count = recv(fd, (char *)bytes + *filled, size - *filled, 0);

		if (count <= 0)
			return count == 0 ? -ECONNRESET : -errno;
		*filled += (size_t)count;
	}
	return 0;
}

bool tcp_magic_matches(const char *bytes, size_t size)
{
	return memcmp(bytes, TCP_MAGIC, min_u64(size, TCP_MAGIC_BYTES)) == 0;
}

int tcp_socket_answer(int fd, const char *reason)
{
	struct tcp_answer answer = {
		.version = htobe32(TCP_FRAMING_VERSION),
		.class = htobe32(reason == NULL ? TCP_ACCEPTED : TCP_REJECTED),
	};

	memcpy(answer.magic, TCP_MAGIC, sizeof(answer.magic));
	if (reason != NULL)
		memcpy(answer.reason, reason, strnlen(reason, sizeof(answer.reason)));

	/* A new socket has room for it. */
	ssize_t count = send(fd, &answer, sizeof(answer), MSG_NOSIGNAL);

	if (count < 0)
		return -errno;
	return count == sizeof(answer) ? 0 : -ENOBUFS;
}

/* The regions that the peers of some TCP links may reach. */

/* No buffer pool is as large as this. */
#define MAPPED_FILE_BYTES_MIN GIB

static struct tcp_pd *pd_of(struct link_pd *pd)
{
	return container_of(pd, struct tcp_pd, pd);
}

static struct tcp_mr *find_free_slot(struct tcp_pd *tcp)
{
	for (size_t i = 0; i < TCP_MRS_MAX; i++)
		if (tcp->mrs[i].uses == 0)
			return &tcp->mrs[i];
	return NULL;
}

static int reg_mr(struct link_pd *pd, void *base, uint64_t size, unsigned uses, struct link_mr **mr,
		  struct error *error)
{
	struct tcp_pd *tcp = pd_of(pd);

	assert(uses != 0);
	pthread_rwlock_wrlock(&tcp->lock);
	struct tcp_mr *slot = find_free_slot(tcp);

	if (slot != NULL) {
		slot->mr.base = base;
		slot->mr.size = size;
		slot->mr.address = (uintptr_t)base;
		/* A key holds its slot's number, and above that how often the slot has been used.
		 */
		slot->mr.key = (slot->mr.key | (uint32_t)(slot - tcp->mrs)) + TCP_MRS_MAX;
		slot->uses = uses;
		slot->may_fault = (uses & LINK_USE_PEER_READS) || size >= MAPPED_FILE_BYTES_MIN;
		*mr = &slot->mr;
	}
	pthread_rwlock_unlock(&tcp->lock);
	if (slot == NULL)
		return error_set(error, -ENOSPC,
				 "a connection has all its %d memory regions; use fewer queues",
				 TCP_MRS_MAX);
	return 0;
}

static void dereg_mr(struct link_pd *pd, struct link_mr *mr)
{
	pthread_rwlock_wrlock(&pd_of(pd)->lock);
	container_of(mr, struct tcp_mr, mr)->uses = 0;
	pthread_rwlock_unlock(&pd_of(pd)->lock);
}

static struct link_pd *tcp_pd_create(void)
{
	struct tcp_pd *tcp = allocate(sizeof(*tcp));
	pthread_rwlockattr_t attributes;

	/* Prefer writers, or busy links would keep a region from ever being added. */
	pthread_rwlockattr_init(&attributes);
	pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
	pthread_rwlock_init(&tcp->lock, &attributes);
	pthread_rwlockattr_destroy(&attributes);
	tcp->pd = (struct link_pd){reg_mr, dereg_mr};
	return &tcp->pd;
}

static void tcp_pd_destroy(struct link_pd *pd)
{
	pthread_rwlock_destroy(&pd_of(pd)->lock);
	free(pd_of(pd));
}

void tcp_pd_hold(struct link_pd *pd)
{
	pthread_rwlock_rdlock(&pd_of(pd)->lock);
}

void tcp_pd_release(struct link_pd *pd)
{
	pthread_rwlock_unlock(&pd_of(pd)->lock);
}

/* While held. NULL if no region has that key, or has it no longer. */
static const struct tcp_mr *tcp_pd_find(struct link_pd *pd, uint32_t key)
{
	const struct tcp_mr *slot = &pd_of(pd)->mrs[key % TCP_MRS_MAX];

	return slot->uses != 0 && slot->mr.key == key ? slot : NULL;
}

/* A link's first failure, which its user hears of once the input has ended. */

/* Records the first failure, for the user to hear of later. Returns `code`. */
PRINTF_LIKE(3)
static int tcp_link_fail(struct tcp_link *tcp, int code, const char *format, ...)
{
	va_list arguments;

	if (tcp->failure < 0)
		return code;
	tcp->failure = code;
	va_start(arguments, format);
	vsnprintf(tcp->error.text, sizeof(tcp->error.text), format, arguments);
	va_end(arguments);
	/* A peer that hung up may have said why first. */
	if (code == -ECONNRESET)
		tcp->receiver.may_have_input = true;
	else
		tcp->receiver.has_ended = true;
	return code;
}

static int tcp_link_fail_with_errno(struct tcp_link *tcp, int code)
{
	struct error error;

	code = tcp_socket_explain(code, &error);
	return tcp_link_fail(tcp, code, "%s", error.text);
}

/* Frames wait in one queue, as headers and pointers: only the kernel copies a payload. */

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

static void tcp_sender_init(struct tcp_link *tcp, const struct queue_params *queue_params)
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

static void tcp_sender_destroy(struct tcp_sender *sender)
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

static void *tcp_next_message(struct tcp_sender *sender)
{
	size_t index = (sender->sent_message_count + sender->message_count) % sender->message_limit;

	if (sender->message_count == sender->message_limit)
		return NULL;
	return sender->messages + index * sender->message_stride;
}

static void tcp_queue_message(struct tcp_sender *sender, size_t size)
{
	assert(sender->message_count < sender->message_limit);
	queue_frame(sender, (struct tcp_frame){.type = TCP_FRAME_MESSAGE, .length = (uint32_t)size},
		    tcp_next_message(sender));
	sender->message_count++;
}

static void tcp_queue_transfer(struct tcp_link *tcp, enum tcp_frame_type type,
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

static void tcp_queue_response(struct tcp_sender *sender, const struct tcp_frame *read, void *data)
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

/* The read that the next response belongs to, or NULL. */
static const struct tcp_transfer *tcp_awaited_read(const struct tcp_transfers *transfers)
{
	return oldest_sent(transfers);
}

static void tcp_complete_read(struct tcp_transfers *transfers)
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

/* Writes until nothing is queued or the socket is full. */
static void tcp_send(struct tcp_link *tcp)
{
	while (tcp->sender.count > 0 && !tcp->sender.is_blocked && tcp->failure == 0) {
		tcp_pd_hold(tcp->link.pd);
		send_batch(tcp);
		tcp_pd_release(tcp->link.pd);
	}
	complete_sent_writes(&tcp->transfers);
}

/*
 * Each read takes the rest of the current payload straight to its place, and what follows into the
 * inbox. For small frames it reads far ahead, since a copy costs less than a system call. For
 * large ones it reads little ahead, so that they are not copied.
 */

#define BAD_PEER_ADVICE "; check that both sides run the same release, and report this if so"

enum {
	INBOX_BYTES = 128 * 1024,
	BULK_FRAME_BYTES = 32 * 1024,
	BULK_READ_AHEAD_BYTES = 2048,
	TURN_READS_MAX = 16,
	TURN_BYTES_MAX = 1024 * 1024,
};

static int tcp_receiver_init(struct tcp_receiver *receiver, size_t message_capacity,
			     struct error *error)
{
	void *inbox = MAP_FAILED;

	receiver->inbox_fd = memfd_create("tcp-inbox", MFD_CLOEXEC);
	if (receiver->inbox_fd >= 0 && ftruncate(receiver->inbox_fd, INBOX_BYTES) == 0)
		inbox = mmap(NULL, INBOX_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED,
			     receiver->inbox_fd, 0);
	if (inbox == MAP_FAILED)
		return error_set(error, -errno,
				 "cannot make a connection's buffer: %s; check 'ulimit -n', "
				 "'ulimit -f' and free memory",
				 strerror(errno));
	madvise(inbox, INBOX_BYTES, MADV_DONTFORK);
	receiver->inbox = inbox;
	receiver->message = allocate(message_capacity);
	return 0;
}

static void tcp_receiver_destroy(struct tcp_receiver *receiver)
{
	pages_unmap(receiver->inbox, INBOX_BYTES);
	fd_close(&receiver->inbox_fd);
	free(receiver->message);
}

static int refuse_access(struct tcp_link *tcp)
{
	const struct tcp_frame *frame = &tcp->receiver.frame;

	return tcp_link_fail(tcp, -EACCES,
			     "the peer tried to %s memory that is not granted to it (key %#x, "
			     "address %#" PRIx64 ", %u bytes)" BAD_PEER_ADVICE,
			     frame->type == TCP_FRAME_READ ? "read" : "write", frame->key,
			     frame->address, frame->length);
}

/* The region that the frame names, if the peer may use that range of it so. */
static const struct tcp_mr *granted_mr(struct tcp_link *tcp, enum link_use use)
{
	const struct tcp_frame *frame = &tcp->receiver.frame;
	const struct tcp_mr *found = tcp_pd_find(tcp->link.pd, frame->key);

	if (found == NULL || !(found->uses & use) ||
	    !range_fits(frame->address - found->mr.address, frame->length, found->mr.size))
		return NULL;
	return found;
}

static void *memory_at(const struct link_mr *mr, uint64_t address)
{
	return (char *)mr->base + (address - mr->address);
}

static int expect_payload(struct tcp_receiver *receiver, void *destination, bool may_fault)
{
	const struct tcp_frame *frame = &receiver->frame;

	receiver->destination = destination;
	receiver->missing_bytes = frame->length;
	receiver->may_fault = may_fault;
	/* The short message that follows a transfer says nothing about the next transfer. */
	if (frame->type != TCP_FRAME_MESSAGE || frame->length >= BULK_READ_AHEAD_BYTES)
		receiver->expects_bulk = frame->length >= BULK_FRAME_BYTES;
	return 0;
}

static int begin_message(struct tcp_link *tcp)
{
	struct tcp_receiver *receiver = &tcp->receiver;

	if (receiver->frame.length > tcp->link.message_capacity)
		return tcp_link_fail(
			tcp, -EPROTO,
			"the peer sent a message of %u bytes where %zu fit" BAD_PEER_ADVICE,
			receiver->frame.length, tcp->link.message_capacity);
	return expect_payload(receiver, receiver->message, false);
}

static int begin_write(struct tcp_link *tcp)
{
	const struct tcp_mr *found = granted_mr(tcp, LINK_USE_PEER_WRITES);

	if (found == NULL)
		return refuse_access(tcp);
	return expect_payload(&tcp->receiver, memory_at(&found->mr, tcp->receiver.frame.address),
			      found->may_fault);
}

static int answer_read(struct tcp_link *tcp)
{
	const struct tcp_mr *found = granted_mr(tcp, LINK_USE_PEER_READS);
	const struct tcp_frame *frame = &tcp->receiver.frame;

	if (found == NULL)
		return refuse_access(tcp);
	if (tcp->sender.response_count == TCP_READS_MAX)
		return tcp_link_fail(tcp, -EPROTO,
				     "the peer has more than %d reads under way" BAD_PEER_ADVICE,
				     TCP_READS_MAX);
	tcp_queue_response(&tcp->sender, frame, memory_at(&found->mr, frame->address));
	return 0;
}

static int begin_response(struct tcp_link *tcp)
{
	const struct tcp_transfer *read = tcp_awaited_read(&tcp->transfers);

	if (read == NULL || read->length != tcp->receiver.frame.length)
		return tcp_link_fail(tcp, -EPROTO,
				     "the peer answered a read that was not made" BAD_PEER_ADVICE);
	return expect_payload(&tcp->receiver, read->data, read->may_fault);
}

static int take_header(struct tcp_link *tcp)
{
	struct tcp_receiver *receiver = &tcp->receiver;

	receiver->frame =
		tcp_frame_decode((struct tcp_header *)(receiver->inbox + receiver->start));
	receiver->start += sizeof(struct tcp_header);
	if (receiver->frame.length == 0)
		return tcp_link_fail(tcp, -EPROTO, "the peer sent an empty frame" BAD_PEER_ADVICE);
	switch (receiver->frame.type) {
	case TCP_FRAME_MESSAGE:
		return begin_message(tcp);
	case TCP_FRAME_WRITE:
		return begin_write(tcp);
	case TCP_FRAME_READ:
		return answer_read(tcp);
	case TCP_FRAME_READ_RESPONSE:
		return begin_response(tcp);
	default:
		return tcp_link_fail(tcp, -EPROTO,
				     "the peer sent a frame of unknown type %u" BAD_PEER_ADVICE,
				     receiver->frame.type);
	}
}

static void count_payload(struct tcp_link *tcp, size_t size)
{
	struct tcp_receiver *receiver = &tcp->receiver;

	receiver->destination += size;
	receiver->missing_bytes -= (uint32_t)size;
	if (receiver->missing_bytes > 0)
		return;
	if (receiver->frame.type == TCP_FRAME_READ_RESPONSE) {
		tcp_complete_read(&tcp->transfers);
	} else if (receiver->frame.type == TCP_FRAME_MESSAGE) {
		tcp_pd_release(tcp->link.pd);
		tcp->user->received(tcp->user_context, receiver->message, receiver->frame.length);
		tcp_pd_hold(tcp->link.pd);
	}
}

static int take_payload(struct tcp_link *tcp)
{
	struct tcp_receiver *receiver = &tcp->receiver;
	size_t size = min_u64(receiver->missing_bytes, receiver->end - receiver->start);

	if (!receiver->may_fault)
		memcpy(receiver->destination, receiver->inbox + receiver->start, size);
	else if (pread(receiver->inbox_fd, receiver->destination, size, (off_t)receiver->start) !=
		 (ssize_t)size)
		return tcp_link_fail_with_errno(tcp, -EFAULT);
	receiver->start += size;
	count_payload(tcp, size);
	return 0;
}

int tcp_parser_space(struct tcp_link *tcp, struct iovec space[2])
{
	struct tcp_receiver *receiver = &tcp->receiver;
	size_t kept = receiver->end - receiver->start; /* part of a header, at most */
	size_t limit = receiver->expects_bulk ? BULK_READ_AHEAD_BYTES : INBOX_BYTES;

	/* The region may have been removed since the header came. */
	if (receiver->missing_bytes > 0 && receiver->frame.type == TCP_FRAME_WRITE &&
	    granted_mr(tcp, LINK_USE_PEER_WRITES) == NULL)
		return refuse_access(tcp);
	memmove(receiver->inbox, receiver->inbox + receiver->start, kept);
	receiver->start = 0;
	receiver->end = kept;
	space[0] = (struct iovec){receiver->destination, receiver->missing_bytes};
	space[1] = (struct iovec){receiver->inbox + kept, limit - kept};
	return 0;
}

int tcp_parser_advance(struct tcp_link *tcp, size_t size)
{
	struct tcp_receiver *receiver = &tcp->receiver;
	size_t placed = min_u64(size, receiver->missing_bytes);
	int err = 0;

	if (placed > 0)
		count_payload(tcp, placed);
	receiver->end += size - placed;
	while (err == 0 && receiver->start < receiver->end) {
		if (receiver->missing_bytes > 0)
			err = take_payload(tcp);
		else if (receiver->end - receiver->start >= sizeof(struct tcp_header))
			err = take_header(tcp);
		else
			break;
	}
	return err;
}

/* Gives the bytes read. */
static ssize_t read_once(struct tcp_link *tcp)
{
	struct tcp_receiver *receiver = &tcp->receiver;
	struct iovec space[2] = {0};
	int err = tcp_parser_space(tcp, space);

	if (err < 0)
		return err;

	struct msghdr message = {.msg_iov = space, .msg_iovlen = 2};
	ssize_t count = space[0].iov_len > 0
				? recvmsg(tcp->fd, &message, 0)
				: recv(tcp->fd, space[1].iov_base, space[1].iov_len, 0);

	if (count < 0 && errno == EAGAIN) {
		receiver->may_have_input = false;
		return 0;
	}
	if (count <= 0)
		return tcp_link_fail_with_errno(tcp, count == 0 ? -ECONNRESET : -errno);

	/* A short read has emptied the socket, unless the end or a fault lies behind it. */
	bool may_have_faulted = receiver->may_fault && (size_t)count < space[0].iov_len;

	receiver->may_have_input = (size_t)count == space[0].iov_len + space[1].iov_len ||
				   receiver->is_closing || may_have_faulted;
	err = tcp_parser_advance(tcp, (size_t)count);
	return err < 0 ? err : count;
}

/* Reads and delivers one turn's share. */
static void tcp_receive(struct tcp_link *tcp)
{
	struct tcp_receiver *receiver = &tcp->receiver;
	size_t total = 0;

	for (int i = 0; i < TURN_READS_MAX && total < TURN_BYTES_MAX; i++) {
		if (!receiver->may_have_input || receiver->has_ended)
			return;
		tcp_pd_hold(tcp->link.pd);
		ssize_t count = read_once(tcp);

		tcp_pd_release(tcp->link.pd);
		if (count < 0)
			receiver->has_ended = true;
		else
			total += (size_t)count;
	}
}

static unsigned tcp_room(struct link *link)
{
	const struct tcp_transfers *transfers = &tcp_link_of(link)->transfers;

	return transfers->limit - (unsigned)(transfers->queued - transfers->retired);
}

/* Whether the user may be waiting for room or for a message buffer. */
static bool is_short(struct tcp_link *tcp)
{
	return tcp_room(&tcp->link) < LINK_ROOM_MIN || tcp_next_message(&tcp->sender) == NULL;
}

/* Frees the room of completed transfers. True if it stopped at one that the user must hear of. */
static bool retire_until_notice(struct tcp_transfers *transfers)
{
	for (; transfers->retired < transfers->completed; transfers->retired++)
		if (transfers->ring[transfers->retired % TCP_READS_MAX].notify)
			return true;
	return false;
}

static uint64_t freed_count(const struct tcp_link *tcp)
{
	return tcp->transfers.retired + tcp->sender.sent_message_count;
}

static bool has_news_of_room(const struct tcp_link *tcp)
{
	return tcp->may_be_awaited && freed_count(tcp) != tcp->reported_freed_count;
}

static void report_progress(struct tcp_link *tcp)
{
	/* What the callbacks themselves send is reported in a later run. */
	uint64_t completed = tcp->transfers.completed;

	while (retire_until_notice(&tcp->transfers) && tcp->transfers.retired < completed) {
		tcp->transfers.retired++;
		tcp->user->transferred(tcp->user_context);
	}
	if (has_news_of_room(tcp)) {
		tcp->reported_freed_count = freed_count(tcp);
		tcp->may_be_awaited = is_short(tcp);
		tcp->user->writable(tcp->user_context);
	}
}

static void tcp_stop(struct link *link)
{
	struct tcp_link *tcp = tcp_link_of(link);

	watch_stop(&tcp->watch);
	task_cancel(&tcp->run_task);
	tcp->loop = NULL;
}

static void run(struct tcp_link *tcp)
{
	tcp_receive(tcp);
	tcp_send(tcp);
	report_progress(tcp);

	bool has_more_input = tcp->receiver.may_have_input && !tcp->receiver.has_ended;

	if (tcp->failure < 0 && !has_more_input) {
		tcp_stop(&tcp->link);
		shutdown(tcp->fd, SHUT_RDWR);
		tcp->user->broken(tcp->user_context, tcp->failure, &tcp->error);
	} else if (has_more_input) {
		loop_yield(tcp->loop, &tcp->run_task);
	}
}

static void on_run_task(struct task *task)
{
	run(container_of(task, struct tcp_link, run_task));
}

static void on_ready(struct watch *watch, unsigned events)
{
	struct tcp_link *tcp = container_of(watch, struct tcp_link, watch);

	if (events & (POLLRDHUP | POLLHUP | POLLERR))
		tcp->receiver.is_closing = true;
	if ((events & POLLIN) || tcp->receiver.is_closing)
		tcp->receiver.may_have_input = true;
	if (events & POLLOUT)
		tcp->sender.is_blocked = false;
	run(tcp);
}

/* Runs at most once a turn, or a user that always has more to send would starve the loop. */
static void run_soon(struct tcp_link *tcp)
{
	if (tcp->last_deferral_time == loop_now(tcp->loop))
		loop_yield(tcp->loop, &tcp->run_task);
	else
		loop_defer(tcp->loop, &tcp->run_task);
	tcp->last_deferral_time = loop_now(tcp->loop);
}

static void tcp_start(struct link *link, struct loop *loop, const struct link_user *user,
		      void *context)
{
	struct tcp_link *tcp = tcp_link_of(link);

	tcp->loop = loop;
	tcp->user = user;
	tcp->user_context = context;
	tcp->run_task.run = on_run_task;
	tcp->watch.ready = on_ready;
	watch_start(&tcp->watch, loop, tcp->fd, POLLIN | POLLOUT | POLLRDHUP);
}

static void *tcp_open_message(struct link *link)
{
	return tcp_next_message(&tcp_link_of(link)->sender);
}

static void note_shortage(struct tcp_link *tcp)
{
	if (tcp->may_be_awaited || !is_short(tcp))
		return;
	tcp->may_be_awaited = true;
	tcp->reported_freed_count = freed_count(tcp);
}

static void tcp_send_message(struct link *link, size_t size)
{
	struct tcp_link *tcp = tcp_link_of(link);

	assert(size <= link->message_capacity);
	if (tcp->failure < 0)
		return;
	tcp_queue_message(&tcp->sender, size);
	note_shortage(tcp);
}

static void queue_transfer(struct tcp_link *tcp, enum tcp_frame_type type,
			   const struct link_transfer *transfer)
{
	if (tcp->failure < 0)
		return;
	tcp_queue_transfer(tcp, type, transfer);
	note_shortage(tcp);
}

static void tcp_write(struct link *link, const struct link_transfer *transfer)
{
	queue_transfer(tcp_link_of(link), TCP_FRAME_WRITE, transfer);
}

static void tcp_read(struct link *link, const struct link_transfer *transfer)
{
	queue_transfer(tcp_link_of(link), TCP_FRAME_READ, transfer);
}

static void tcp_flush(struct link *link)
{
	struct tcp_link *tcp = tcp_link_of(link);

	if (tcp->loop == NULL)
		return;
	tcp_send(tcp);
	if (retire_until_notice(&tcp->transfers) || has_news_of_room(tcp) || tcp->failure < 0)
		run_soon(tcp);
}

int tcp_link_equip(struct tcp_link *tcp, const struct link_setup *setup, struct error *error)
{
	tcp->link.message_capacity = setup->queue_params.message_bytes - LINK_MESSAGE_OVERHEAD;
	tcp->owns_pd = setup->pd == NULL;
	tcp->link.pd = tcp->owns_pd ? tcp_pd_create() : setup->pd;
	tcp_sender_init(tcp, &setup->queue_params);
	return tcp_receiver_init(&tcp->receiver, tcp->link.message_capacity, error);
}

static void tcp_reject(struct link *link, const char *reason)
{
	tcp_socket_answer(tcp_link_of(link)->fd, reason);
}

static int tcp_accept(struct link *link, const struct link_setup *setup, struct error *error)
{
	struct tcp_link *tcp = tcp_link_of(link);
	int err = tcp_link_equip(tcp, setup, error);

	if (err < 0) {
		tcp_reject(link, "the server is out of descriptors or memory; see its log");
		return err;
	}
	err = tcp_socket_answer(tcp->fd, NULL);
	return err < 0 ? tcp_socket_explain(err, error) : 0;
}

static void tcp_disconnect(struct link *link)
{
	shutdown(tcp_link_of(link)->fd, SHUT_RDWR);
}

static void tcp_destroy(struct link *link, struct wait_group *group)
{
	struct tcp_link *tcp = tcp_link_of(link);

	assert(tcp->loop == NULL);
	watch_stop(&tcp->watch);
	timer_stop(&tcp->patience);
	/* The peer hears of it now, though io_uring or a child may hold the socket for longer. */
	tcp_disconnect(link);
	fd_close(&tcp->fd);
	tcp_receiver_destroy(&tcp->receiver);
	tcp_sender_destroy(&tcp->sender);
	if (tcp->owns_pd)
		tcp_pd_destroy(link->pd);
	free(tcp);
}

static const struct link_request_ops request_ops = {tcp_accept, tcp_reject};
static const struct link_ops tcp_ops = {
	.disconnect = tcp_disconnect,
	.destroy = tcp_destroy,
	.start = tcp_start,
	.stop = tcp_stop,
	.room = tcp_room,
	.open_message = tcp_open_message,
	.send_message = tcp_send_message,
	.write = tcp_write,
	.read = tcp_read,
	.flush = tcp_flush,
};

struct tcp_link *tcp_link_create(int fd, const struct sockaddr_storage *peer)
{
	struct tcp_link *tcp = allocate(sizeof(*tcp));

	tcp->link.ops = &tcp_ops;
	tcp->link.request_ops = &request_ops;
	tcp->link.info = (struct link_info){.kind = LINK_TCP, .peer = *peer};
	tcp->fd = fd;
	tcp->receiver.inbox_fd = -1;
	tcp_socket_tune(fd);
	return tcp;
}
