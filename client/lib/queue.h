/*
 * One worker's share of the session. A queue cuts operations into requests and gives each to a
 * I/O queue, of which it has one for every path that is up. With no I/O queue, operations wait.
 */
#pragma once

#include "common/stats.h"
#include "common/wire/wire.h"

enum path_policy {
	PATH_LEAST_BUSY,
	PATH_FAILOVER,
};

/* Tells whether any acknowledged write is not yet known to be durable. Shared by all queues. */
struct flush_tracker {
	_Atomic uint64_t written; /* counts such writes */
	_Atomic uint64_t flushed; /* the count when the latest successful flush was sent */
};

enum io_request_state { /* who may touch its data */
	REQUEST_FREE,
	REQUEST_UNSENT, /* the queue */
	REQUEST_STAGED, /* the server, until it replies or the I/O queue is fenced */
	REQUEST_DIRECT, /* the card, until the transfer completes or the I/O queue is fenced */
};

/* A request's index in its queue is its tag on the wire. */
struct io_request {
	struct list node;
	enum io_request_state state;
	struct disk_op *op;
	uint32_t start; /* within the operation */
	uint32_t length;
	struct client_io_queue *io_queue;
	uint64_t sent;
	size_t staging_offset;
	uint64_t flush_mark; /* ledger->written when a flush was sent */
	bool ends_batch;     /* a direct request whose transfer notifies */
};

struct op_sum {
	unsigned count;
	uint64_t load;
};

struct queue {
	struct disk disk;
	struct loop *loop;
	uint8_t *pool; /* pool_bytes for the front end, then a page for reading writes back */
	size_t pool_bytes;
	enum path_policy policy;
	struct flush_tracker *flush_tracker;
	unsigned depth;
	struct io_request *requests;
	struct list free_requests;
	struct list unsent;
	struct list uncut;  /* operations with a part that is in no request yet */
	struct list active; /* all operations, oldest first */
	struct op_sum uncut_sum, active_sum;
	struct client_io_queue *io_queues[WIRE_PATHS_MAX];
	unsigned next_path;
	bool has_failed;
	struct task pump;
	uint64_t backlog;       /* see struct volume_queue */
	struct timer gathering; /* runs while new operations are held back, to travel together */

	struct task fail, stop; /* posted from home */
	struct loop *main_loop;
	struct task *stopped;

	struct io_stats stats;
	counter oldest_request; /* when it was submitted, or FOREVER */
};

enum {
	QUEUE_SCRATCH_BYTES = 4096
};

/* For the main loop. */

int queue_init(struct queue *queue, struct loop *main_loop, struct loop *worker, size_t pool_bytes,
	       unsigned depth, struct error *error);
/* From now on operations fail, each as soon as no I/O queue holds a request of it. */
void queue_fail(struct queue *queue);
/* For a queue with no operations, whose I/O queues have all been released. Then destroy it. */
void queue_stop(struct queue *queue, struct task *stopped);
void queue_destroy(struct queue *queue);

/* For its I/O queues, on the worker. */

void queue_schedule(struct queue *queue);
void queue_complete(struct queue *queue, struct io_request *req, int result, uint64_t disk_time);
/* Takes requests that the server is known to be done with, to send them again. */
void queue_replay(struct queue *queue, struct list *requests);
