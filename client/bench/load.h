/* A synthetic load on one queue, with its own thread: each request is renewed as it ends. */
#pragma once

#include <pthread.h>

#include "client/lib/rdma-nbd.h"
#include "common/loop/loop.h"
#include "common/stats.h"

struct load_plan {
	enum rdma_nbd_command command; /* read or write */
	bool is_random;
	bool always_spins;
	uint32_t block_bytes;
	uint64_t block_count; /* in the export */
	uint64_t first_block; /* of a sequential load, which wraps at the end */
	unsigned depth;
};

struct load {
	/* Set by the owner. */
	struct load_plan plan;
	struct rdma_nbd *handle;
	struct loop *main_loop;
	struct task drained; /* posted once, when a stop or a failure has emptied the queue */

	counter request_count;
	struct histogram latency;
	/* The first failure, valid once drained. */
	int result;
	struct error error;

	struct rdma_nbd_queue *queue;
	uint8_t *buffers;
	struct load_request *requests;
	struct rdma_nbd_request **ready; /* those that the queue does not hold, oldest first */
	unsigned ready_count, held_count;
	uint64_t cursor; /* the next block, or the state of the random numbers */
	atomic_bool is_stopping;
	pthread_t thread;
};

/* The memory that a load takes for its data. */
uint64_t load_buffer_bytes(const struct load_plan *plan);

/* Blocks. Call load_destroy() even if it fails. */
int load_prepare(struct load *load, unsigned queue_index, struct error *error);
int load_start(struct load *load, struct error *error);
/* Stopping a drained load does nothing. */
void load_stop(struct load *load);
/* For one that was started: call it once it has drained. */
void load_join(struct load *load);
/* Once the handle is closed. */
void load_destroy(struct load *load);
