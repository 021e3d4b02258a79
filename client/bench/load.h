/* A synthetic load on one queue of a volume: a fixed number of requests, each renewed as it ends.
 */
#pragma once

#include "client/lib/volume.h"
#include "common/stats.h"

struct load_plan {
	enum disk_command command; /* read or write */
	bool is_random;
	uint32_t block_bytes;
	uint64_t block_count; /* in the export */
	uint64_t first_block; /* of a sequential load, which wraps at the end */
	unsigned depth;
};

struct load_request;

struct load {
	struct load_plan plan;
	struct volume_queue *queue;
	struct loop *main_loop;
	struct io_stats stats;

	/* Set by the owner. Posted home once, when a stop or a failure has emptied the queue. */
	struct task drained;
	/* The first failure, valid once drained. */
	int result;
	uint64_t failed_offset;

	struct load_request *requests;
	unsigned busy_count;
	bool is_stopping;
	uint64_t cursor; /* the next block, or the state of the random numbers */
	struct task begin, halt;
};

/* How much of its queue's pool a load takes. */
uint64_t load_pool_bytes(const struct load_plan *plan);

/* These two are called on `home`. Stopping a drained load does nothing. */
void load_start(struct load *load, const struct load_plan *plan, struct volume_queue *queue,
		struct loop *main_loop);
void load_stop(struct load *load);

/* Once the queue's loop has ended. */
void load_destroy(struct load *load);
