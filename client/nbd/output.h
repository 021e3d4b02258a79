/*
 * The sending half of an NBD connection. It sends every reply, and runs reads and block status
 * from start to end, because their replies hold pool space until the peer has taken them.
 */
#pragma once

#include "client/nbd/lender.h"
#include "client/nbd/request.h"

enum nbd_output_state {
	NBD_OUTPUT_FLOWING,
	NBD_OUTPUT_BLOCKED, /* the socket is full */
	NBD_OUTPUT_STALLED, /* it has been full for so long that no read may start */
	NBD_OUTPUT_CLOSED,
	NBD_OUTPUT_STATE_COUNT
};

/* Only output.c touches the fields. */
struct nbd_output {
	enum nbd_output_state state;
	int fd;
	struct nbd_negotiated negotiated;
	struct nbd_requests *requests;
	struct list waiting; /* requests in AWAITS_BUF */
	struct list replies; /* requests in SENDING */
	/* A read whose frame is half sent and waits for more data. Nothing else can be sent. */
	struct nbd_request *interrupted;
	struct nbd_waiter waiter;
	struct nbd_lender *lender; /* NULL unless the peer is the kernel */
	size_t held_bytes;         /* of the pool */
	uint64_t sent_bytes, sent_at_reclaim;
	/* Holds the rest of a half-sent block status, since asking again could change the answer.
	 */
	uint8_t spare[DISK_EXTENTS_MAX * sizeof(struct disk_extent)];
};

/* `output` starts zeroed, and borrows the descriptor. */
void nbd_output_init(struct nbd_output *output, int fd, const struct nbd_negotiated *negotiated,
		     struct nbd_requests *requests);
/* From now on it lends large buffers to the socket. */
void nbd_output_note_kernel(struct nbd_output *output);
/* Drops all replies. Reads that are on the disk return their buffers when they end. */
void nbd_output_close(struct nbd_output *output);

/* Takes a valid read or block status request. */
void nbd_output_queue_read(struct nbd_output *output, struct nbd_request *request);
/* Takes a request that has ended, and queues a reply with its `error` and no data. */
void nbd_output_queue_status(struct nbd_output *output, struct nbd_request *request);

/* Starts as many queued reads as this connection's share of the pool allows. */
void nbd_output_start_reads(struct nbd_output *output);
/* Sends as much as the socket takes. After a failure the connection must close. */
int nbd_output_send(struct nbd_output *output);
void nbd_output_note_writable(struct nbd_output *output);
/* If the peer has taken nothing since the previous call, frees the buffers of unsent replies. */
void nbd_output_reclaim(struct nbd_output *output);

bool nbd_output_is_blocked(const struct nbd_output *output);
/* Whether it has no read to start and nothing to send. */
bool nbd_output_is_idle(const struct nbd_output *output);
uint64_t nbd_output_sent_bytes(const struct nbd_output *output);
