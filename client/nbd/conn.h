/*
 * One NBD connection in its transmission phase, on the loop of one queue.
 *
 *   input.c       takes requests off the socket, and starts all that return no data
 *   reads.c       starts reads and block status as the pool allows, and frames their data
 *   output.c      sends replies
 *   connection.c  runs those three, and ends the connection
 *
 * Events only note what happened and schedule the connection, so that a loop turn makes one read
 * for many requests and one write for many replies.
 */
#pragma once

#include "client/nbd/command.h"
#include "client/nbd/hangup_fence.h"
#include "client/nbd/pool.h"

enum {
	NBD_REQUESTS_MAX = 2048,      /* unanswered, on one connection; more wait in the socket */
	NBD_INPUT_BYTES = 136 * 1024, /* 32 writes of 4K with their headers, and some more */
};

struct nbd_request {
	struct list node; /* in the connection's free requests, waiting reads or replies */
	struct nbd_command command;
	enum nbd_error error;
	uint32_t position;      /* payload bytes given to the disk, or sent to the peer */
	uint32_t pending_count; /* operations in flight, and one more while input has it */

	/* The frame being sent: a header, then the payload from `position` to `frame_end`. */
	struct nbd_reply_header header;
	uint8_t header_sent;
	uint32_t frame_end;
	uint32_t data_bytes; /* how much of that payload is at hand, at `data` */
	uint8_t *data;
	struct nbd_buf *buf; /* where `data` lies, if in the pool */
};

enum nbd_input_state {
	NBD_INPUT_AWAITS_HEADER,
	NBD_INPUT_AWAITS_HANG_UPS, /* a modification is held back: see roster.h */
	NBD_INPUT_AWAITS_PAGE,     /* for an operation with no payload */
	NBD_INPUT_BUFFERS_PAYLOAD, /* takes pool space only for bytes that have arrived */
	NBD_INPUT_STREAMS_PAYLOAD, /* receives straight into the pool */
	NBD_INPUT_SKIPS_PAYLOAD,
	NBD_INPUT_ENDED,
};

struct nbd_input {
	enum nbd_input_state state;
	struct nbd_request *request; /* the one being taken in */
	struct nbd_waiter waiter;
	bool is_readable;
	bool is_shut;        /* the end of the stream is in the socket */
	bool is_cleared;     /* the roster had no hang-up, since the last read */
	bool expects_large;  /* the last request was a large write, so do not read ahead */
	struct nbd_buf *buf; /* being streamed into */
	uint32_t buf_bytes, filled_bytes;
	bool is_buf_overdue;
	size_t start, end; /* of what is unparsed */
	uint8_t buffer[NBD_INPUT_BYTES];
};

struct nbd_reads {
	struct list waiting;
	struct nbd_waiter waiter;
	size_t held_bytes;
	/* Takes the rest of a half-sent block status, which could not be asked for again. */
	uint8_t spare[DISK_EXTENTS_MAX * sizeof(struct disk_extent)];
};

enum nbd_output_state {
	NBD_OUTPUT_FLOWING,
	NBD_OUTPUT_BLOCKED, /* the socket is full */
	NBD_OUTPUT_STALLED, /* and has been for so long that no read may start */
};

struct nbd_output {
	enum nbd_output_state state;
	struct list replies;
	/* A read whose frame is half sent and waits for data. Nothing else can be sent. */
	struct nbd_request *interrupted;
	uint64_t sent_bytes;
};

enum nbd_conn_state {
	NBD_CONN_OPEN,
	NBD_CONN_CLOSING, /* shut down; waits for its modifications, on the roster */
	NBD_CONN_CLOSED,  /* waits for its other operations */
};

/* The connections of one queue. */
struct nbd_worker {
	const struct volume *volume;
	struct nbd_hangup_fence *fence;
	struct nbd_pool pool;
	struct list conns;
	/* Called when a connection has left the roster, and when one has been freed. */
	void (*conn_left_fence)(struct nbd_worker *worker);
	void (*conn_ended)(struct nbd_worker *worker);
};

struct nbd_conn {
	enum nbd_conn_state state;
	struct nbd_worker *worker;
	struct list node;
	int fd;
	struct nbd_negotiated negotiated;
	bool is_handed_over;
	struct task arrival, task;
	struct watch watch;
	struct timer poll_timer;   /* runs while the watch leaves out POLLIN */
	unsigned empty_poll_count; /* since an operation last began or ended */
	struct timer stop_timer;
	uint64_t sent_at_stop_check, sent_at_reclaim;
	unsigned op_count, modification_count; /* in flight */

	struct nbd_output output;
	struct nbd_reads reads;
	struct nbd_input input;
	struct list free_requests;
	unsigned used_request_count; /* the rest have never been touched, and take no memory */
	struct nbd_request requests[NBD_REQUESTS_MAX];
};

void nbd_worker_init(struct nbd_worker *worker, const struct volume *volume,
		     const struct volume_queue *queue, struct nbd_hangup_fence *fence);

/* From any thread. Takes over the descriptor, and puts it on the roster. */
void nbd_conn_start(struct nbd_worker *worker, int fd, const struct nbd_negotiated *negotiated);
/* Answers what the peer has sent so far, unless it stops reading, and then closes. */
void nbd_conn_stop(struct nbd_conn *conn);
/* Answers what it has begun to read, and then lets go of the socket without shutting it down. */
void nbd_conn_hand_over(struct nbd_conn *conn);
/* Starts and sends nothing more. Operations in flight are waited for. */
void nbd_conn_close(struct nbd_conn *conn);
void nbd_conn_schedule(struct nbd_conn *conn);

/* NULL while too many are unanswered. */
struct nbd_request *nbd_request_take(struct nbd_conn *conn);
void nbd_request_free(struct nbd_conn *conn, struct nbd_request *request);
/* Gives the disk `length` bytes of the request, from its position on. */
void nbd_request_submit(struct nbd_conn *conn, struct nbd_request *request, struct nbd_buf *buf,
			uint32_t length);

/* True if it stopped only to give others their turn. */
bool nbd_input_advance(struct nbd_conn *conn);
void nbd_input_op_done(struct nbd_conn *conn, struct nbd_buf *buf);
void nbd_input_reclaim(struct nbd_conn *conn);
void nbd_input_end(struct nbd_conn *conn);

void nbd_reads_advance(struct nbd_conn *conn);
void nbd_reads_op_done(struct nbd_conn *conn, struct nbd_buf *buf);
/* All the data that the request had at hand is sent, and it has left the replies. */
void nbd_reads_data_sent(struct nbd_conn *conn, struct nbd_request *request);
/* Gives back the space of all unsent data, which will be read again. */
void nbd_reads_reclaim(struct nbd_conn *conn);

void nbd_output_advance(struct nbd_conn *conn);
/* Queues the request's last reply, which carries its `error` and no data. */
void nbd_output_status(struct nbd_conn *conn, struct nbd_request *request);
