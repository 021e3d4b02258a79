/* I/O counters. One thread writes a set, with no locked instruction; any thread may add it up. */
#pragma once

#include <stdatomic.h>

#include "common/disk/disk.h"

typedef _Atomic uint64_t counter;

enum {
	HISTOGRAM_STEP_BITS = 3, /* eight buckets to a doubling: within 13% */
	HISTOGRAM_BUCKETS = 64 << HISTOGRAM_STEP_BITS,
};

struct histogram {
	counter buckets[HISTOGRAM_BUCKETS];
	counter sum;
};

struct io_stats {
	counter op_counts[DISK_COMMAND_COUNT];
	counter byte_counts[DISK_COMMAND_COUNT];
	counter error_count;
	counter one_sided_count; /* requests that the server's CPU never saw */
	counter replay_count;    /* requests sent again */
	struct histogram total_time, disk_time, network_time;
	struct histogram limit_time; /* of the requests that a rate limit or a move held back */
};

static inline uint64_t counter_get(const counter *value)
{
	return atomic_load_explicit(value, memory_order_relaxed);
}

static inline void counter_set(counter *value, uint64_t to)
{
	atomic_store_explicit(value, to, memory_order_relaxed);
}

static inline void counter_add(counter *value, uint64_t amount)
{
	counter_set(value, counter_get(value) + amount);
}

void histogram_add(struct histogram *histogram, uint64_t duration);
void histogram_merge(struct histogram *sum, const struct histogram *part);
/* The duration that `fraction` of the samples do not exceed; 0 if there are none. */
uint64_t histogram_percentile(const struct histogram *histogram, double fraction);
/* How many samples are shorter than 2^`exponent` ns, for an exponent from 4 to 63. */
uint64_t histogram_count_below(const struct histogram *histogram, unsigned exponent);

void io_stats_count(struct io_stats *stats, const struct disk_op *op, int result);
void io_stats_merge(struct io_stats *sum, const struct io_stats *part);
