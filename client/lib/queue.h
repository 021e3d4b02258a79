/*
 * One worker's share of the remote disk. A queue cuts operations into pieces and gives each to a
 * lane, of which it has one for every path that is up. With no lane, operations wait.
 */
#pragma once

#include "common/stats.h"
#include "common/wire/wire.h"

enum path_policy {
	PATH_LEAST_BUSY,
	PATH_FAILOVER,
};

/* Tells whether any acknowledged write is not yet known to be durable. Shared by all queues. */
struct ledger {
	_Atomic uint64_t written; /* counts such writes */
	_Atomic uint64_t flushed; /* the count when the latest successful flush was sent */
};

enum piece_state { /* who may touch its data */
	PIECE_FREE,
	PIECE_UNSENT, /* the queue */
	PIECE_STAGED, /* the server, until it replies or the lane is fenced */
	PIECE_DIRECT, /* the card, until the transfer completes or the lane is fenced */
};

/* A piece's index in its queue is its tag on the wire. */
struct piece {
	struct list node;
	enum piece_state state;
	struct disk_op *op;
	uint32_t start; /* within the operation */
	uint32_t length;
	struct lane *lane;
	uint64_t sent;
	size_t staging_offset;
	uint64_t flush_mark; /* ledger->written when a flush was sent */
	bool ends_batch;     /* a direct piece whose transfer notifies */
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
	struct ledger *ledger;
	unsigned depth;
	struct piece *pieces;
	struct list free_pieces;
	struct list unsent;
	struct list uncut;  /* operations with a part that is in no piece yet */
	struct list active; /* all operations, oldest first */
	struct op_sum uncut_sum, active_sum;
	struct lane *lanes[WIRE_PATHS_MAX];
	unsigned next_path;
	bool has_failed;
	struct task pump;
	struct timer gathering; /* runs while new operations are held back, to travel together */

	struct task fail, stop; /* posted from home */
	struct loop *home;
	struct task *stopped;

	struct io_stats stats;
	counter oldest_request; /* when it was submitted, or FOREVER */
};

enum {
	QUEUE_SCRATCH_BYTES = 4096
};

/* For the home loop. */

int queue_init(struct queue *queue, struct loop *home, struct loop *worker, size_t pool_bytes,
	       unsigned depth, struct error *error);
/* From now on operations fail, each as soon as no lane holds a piece of it. */
void queue_fail(struct queue *queue);
/* For a queue with no operations, whose lanes have all been released. Then destroy it. */
void queue_stop(struct queue *queue, struct task *stopped);
void queue_destroy(struct queue *queue);

/* For its lanes, on the worker. */

void queue_schedule(struct queue *queue);
void queue_complete(struct queue *queue, struct piece *piece, int result, uint64_t disk_time);
/* Takes pieces that the server is known to be done with, to send them again. */
void queue_replay(struct queue *queue, struct list *pieces);
