/*
 * The receiving half of an NBD connection. It parses requests, passes reads and block status to the
 * output, and runs every other command on the disk.
 */
#pragma once

#include "client/nbd/hangup_fence.h"
#include "client/nbd/output.h"

enum {
	NBD_INPUT_BYTES = 136 * 1024 /* 32 writes of 4K with their headers, and some more */
};

enum nbd_input_state {
	NBD_INPUT_AWAITS_HEADER,
	NBD_INPUT_AWAITS_FENCE,    /* a modification is held back: see hangup_fence.h */
	NBD_INPUT_AWAITS_BUF,      /* for an operation with no payload */
	NBD_INPUT_BUFFERS_PAYLOAD, /* takes pool space only for bytes that have arrived */
	NBD_INPUT_STREAMS_PAYLOAD, /* receives straight into the pool */
	NBD_INPUT_SKIPS_PAYLOAD,   /* of a refused write */
	NBD_INPUT_ENDED,
	NBD_INPUT_STATE_COUNT
};

/* All borrowed. */
struct nbd_input_setup {
	int fd;
	struct nbd_negotiated negotiated;
	const struct volume *volume;
	struct nbd_hangup_fence *fence;
	struct nbd_requests *requests;
	struct nbd_output *output;
};

/* Only input.c touches the fields. */
struct nbd_input {
	enum nbd_input_state state;
	struct nbd_input_setup setup;
	struct nbd_request *request; /* the one in RECEIVING */
	struct nbd_waiter waiter;
	bool is_readable;
	bool has_eof;            /* the peer has shut down its sending side */
	bool has_passed_fence;   /* the fence was down at some time after the last recvmsg() */
	bool is_in_large_write;  /* or just after one: then it does not read ahead */
	bool ends_after_request; /* see nbd_input_end_between_requests() */
	bool is_paused;          /* it has ended for that reason, so another reader may go on */
	bool is_starved;         /* it waits for the peer to send more */
	uint64_t received_bytes;

	/* See should_peek(). */
	bool may_peek;
	uint64_t lone_count; /* small requests in a row that were the only one unanswered */
	unsigned peek_count;
	size_t peeked_bytes; /* that were received, but are still in the socket */

	struct nbd_buf *buf; /* being streamed into */
	uint32_t buf_bytes, filled_bytes;
	bool is_buf_overdue; /* nbd_input_reclaim() has seen this buffer already */

	size_t start, end; /* of the unparsed bytes in `buffer` */
	uint8_t buffer[NBD_INPUT_BYTES];
};

/* `input` starts zeroed. */
void nbd_input_init(struct nbd_input *input, const struct nbd_input_setup *setup);
/* From now on it avoids waking the kernel's receiver for nothing. */
void nbd_input_note_kernel(struct nbd_input *input);
/* Takes nothing more. A request that is only partly received is never answered. */
void nbd_input_end(struct nbd_input *input);
/* Ends once the requests that it has begun to read are complete, and reads no byte beyond them. */
void nbd_input_end_between_requests(struct nbd_input *input);

/* Takes the socket's POLL* bits. */
void nbd_input_note_events(struct nbd_input *input, unsigned events);
/*
 * Receives and starts requests. Sets `has_more` if it stopped only to give other connections their
 * turn. After a failure the connection must close.
 */
int nbd_input_receive(struct nbd_input *input, bool *has_more);
/* Frees a buffer that the peer has not filled since the previous call. */
void nbd_input_reclaim(struct nbd_input *input);

static inline bool nbd_input_has_ended(const struct nbd_input *input)
{
	return input->state == NBD_INPUT_ENDED;
}

static inline bool nbd_input_is_paused(const struct nbd_input *input)
{
	return input->is_paused;
}

static inline bool nbd_input_is_starved(const struct nbd_input *input)
{
	return input->is_starved;
}

static inline uint64_t nbd_input_received_bytes(const struct nbd_input *input)
{
	return input->received_bytes;
}

static inline bool nbd_input_awaits_fence(const struct nbd_input *input)
{
	return input->state == NBD_INPUT_AWAITS_FENCE;
}
