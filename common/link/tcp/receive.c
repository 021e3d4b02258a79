/*
 * Each read takes the rest of the current payload straight to its place, and what follows into the
 * inbox. For small frames it reads far ahead, since a copy costs less than a system call. For
 * large ones it reads little ahead, so that they are not copied.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/link/tcp/tcp.h"

#define BAD_PEER_ADVICE "; check that both sides run the same release, and report this if so"

enum {
	INBOX_BYTES = 128 * 1024,
	BULK_FRAME_BYTES = 32 * 1024,
	BULK_READ_AHEAD_BYTES = 2048,
	TURN_READS_MAX = 16,
	TURN_BYTES_MAX = 1024 * 1024,
};

int tcp_receiver_init(struct tcp_receiver *receiver, size_t message_capacity, struct error *error)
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

void tcp_receiver_destroy(struct tcp_receiver *receiver)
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

void tcp_receive(struct tcp_link *tcp)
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
