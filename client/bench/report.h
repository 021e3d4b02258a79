/* What `bench` prints. */
#pragma once

#include "common/stats.h"

struct bench_result {
	const char *pattern;
	uint64_t block_bytes;
	unsigned depth;
	unsigned queue_count;
	uint64_t duration;
	uint64_t request_count;
	struct histogram latency;
};

/* Logs one line on the last `interval`, in which `request_count` requests ended. */
void bench_log_progress(uint64_t elapsed, uint64_t interval, uint64_t request_count,
			uint64_t block_bytes);

void bench_print_text(const struct bench_result *result);
void bench_print_json(const struct bench_result *result);
