/* The front end of `bench`: a synthetic load on each queue, and its report. */
#pragma once

#include "client/daemon/client.h"
#include "common/disk/stats.h"

/* What `bench` prints. */

struct bench_result {
	const char *pattern;
	uint64_t block_bytes;
	unsigned depth;
	unsigned queue_count;
	uint64_t duration;
	uint64_t request_count;
	struct histogram latency;
};

void bench_print_text(const struct bench_result *result);
void bench_print_json(const struct bench_result *result);

/* The front end of `bench`: a synthetic load on each queue, whose requests are renewed as they end.
 */

#define BENCH_QUEUE_BYTES_MAX ((uint64_t)CLIENT_POOL_BYTES_DEFAULT)

struct bench_plan {
	enum disk_command command; /* read or write */
	bool is_random;
	uint32_t block_bytes;
	unsigned depth; /* over all queues */
	uint64_t duration;
};

/* One queue's share. It belongs to that queue's worker, from `start` until `drained`. */
struct load {
	struct bench *bench;
	const struct volume_queue *queue;
	struct load_request *requests;
	unsigned depth, in_flight_count;
	uint64_t cursor; /* the next block, or the state of the random numbers */
	struct task start, drained;
	counter request_count;
	struct histogram latency;
	int result; /* the first failure */
	uint64_t failed_offset;
};

struct bench {
	/* Set by the command. */
	struct client client;
	struct bench_plan plan;
	struct bench_result result; /* has no queues if the load never began */

	/* The rest is private to bench.c. */
	uint64_t block_count; /* in the export */
	struct load loads[VOLUME_QUEUES_MAX];
	unsigned load_count, running_count;
	atomic_bool is_stopping;
	struct task *stopped;
	uint64_t started_at;
	uint64_t progress_at, progress_count; /* as of the last line of progress */
	struct timer progress, end;
};

extern const struct front_end bench_front_end;
