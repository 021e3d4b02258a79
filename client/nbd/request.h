/*
 * The requests of one NBD connection, and their operations on the disk.
 *
 *   read, block status:  RECEIVING -> AWAITS_BUF -> READING -> SENDING
 *   any other command:   RECEIVING -> EXECUTING -> SENDING
 *   a refused request:   RECEIVING -> SENDING
 *
 * input.c drives RECEIVING and EXECUTING, and output.c drives the rest.
 */
#pragma once

#include "client/nbd/command.h"
#include "client/nbd/pool.h"

enum {
	NBD_REQUESTS_MAX = 2048 /* unanswered, on one connection; more wait in the socket */
};

enum nbd_request_state { /* who holds the request's buffers */
	NBD_REQUEST_FREE,
	NBD_REQUEST_RECEIVING,  /* the input holds the one being filled, and the disk the rest */
	NBD_REQUEST_EXECUTING,  /* the disk; each returns to the pool when its operation ends */
	NBD_REQUEST_AWAITS_BUF, /* it has none, and waits for space in the pool */
	NBD_REQUEST_READING,    /* the disk holds `buf` */
	NBD_REQUEST_SENDING,    /* the output holds `buf`, if there is one, until it is sent */
	NBD_REQUEST_STATE_COUNT
};

struct nbd_request {
	enum nbd_request_state state;
	enum nbd_error error;
	struct list node; /* linked while FREE, AWAITS_BUF or SENDING */
	struct nbd_command command;
	uint32_t position; /* payload bytes given to the disk, or sent to the peer */
	uint32_t op_count; /* in flight */

	/* The frame being sent: a header, then the payload from `position` to `frame_end`. */
	struct nbd_reply_header header;
	uint8_t header_sent;
	uint32_t frame_end;
	uint32_t data_bytes; /* how much of that payload is ready at `data` */
	uint8_t *data;
	struct nbd_buf *buf;
};

struct nbd_requests {
	struct nbd_pool *pool;
	struct task *conn_task;
	/* Operations in flight, and how many of them change the disk. Others may read these. */
	unsigned op_count, modification_count;
	unsigned unanswered_count;
	struct list free;
	unsigned used_count; /* the rest have never been touched, and take no memory */
	struct nbd_request all[NBD_REQUESTS_MAX];
};

/* `requests` starts zeroed. `conn_task` is deferred whenever an operation ends. */
void nbd_requests_init(struct nbd_requests *requests, struct nbd_pool *pool,
		       struct task *conn_task);
void nbd_requests_wake_conn(struct nbd_requests *requests);

/* Returns a request in state RECEIVING, or NULL while too many are unanswered. */
struct nbd_request *nbd_request_take(struct nbd_requests *requests);
void nbd_request_free(struct nbd_requests *requests, struct nbd_request *request);
/* The only writer of `state`. Also takes the request off the list of its previous state. */
void nbd_request_enter(struct nbd_request *request, enum nbd_request_state next);

/*
 * Gives the disk `length` bytes of the request, from its position on. The caller has set
 * buf->op.done, which must call nbd_request_op_done() first.
 */
void nbd_request_submit(struct nbd_requests *requests, struct nbd_request *request,
			struct nbd_buf *buf, uint32_t length);
/* Keeps the first error of the request's operations in request->error. */
void nbd_request_op_done(struct nbd_requests *requests, struct nbd_request *request, int result);
