/*
 * Which worker runs an I/O queue. No way of submitting disk I/O is sure never to block: even a read
 * that asks not to may wait for the file's lock. So a worker serves only one export at a time, and
 * may wait for its disk. Exports in memory count as one. All calls are on the main loop.
 */
#pragma once

#include "server/backend/backend.h"

enum {
	/* An export gets a further worker while its own times all the others' are fewer than this.
	 */
	WORKER_PRODUCT_MAX = 1024,
	/* Those, and a first one for each export. */
	WORKER_TABLE_SIZE = WORKER_PRODUCT_MAX + 1024,
};

/* Starts a further worker, which then stays. */
struct worker_starter {
	int (*start)(struct worker_starter *starter, struct loop **loop, struct error *error);
};

struct worker {
	struct loop *loop;
	unsigned queue_count;          /* with none, it is free for any export */
	const struct backend *backend; /* the one that it may wait for, or NULL */
};

struct worker_table {
	struct worker_starter *starter; /* may be NULL if no backend can stall */
	unsigned export_limit;          /* of the workers that serve one export */
	unsigned count, used_count;
	struct worker workers[WORKER_TABLE_SIZE];
};

/* One export may use as many workers as the table begins with. */
void worker_table_init(struct worker_table *table, struct loop *const *loops, unsigned count,
		       struct worker_starter *starter);

/*
 * Finds the worker for a new queue. `siblings` are those of the same client's other queues, which
 * it avoids, since they will be busy at the same time.
 */
int worker_table_take(struct worker_table *table, const struct backend *backend,
		      struct worker *const *siblings, unsigned sibling_count, uint64_t now,
		      struct worker **worker, struct error *error);
/* For a move: the workers that serve `old` serve `backend` from now on. */
void worker_table_follow(struct worker_table *table, const struct backend *old,
			 const struct backend *backend);
/* Once the queue has stopped, so that the worker cannot be waiting for its disk. */
void worker_table_give_back(struct worker_table *table, struct worker *worker);
