#include "common/disk/stats.h"

enum {
	STEPS = 1 << HISTOGRAM_STEP_BITS
};

void histogram_add(struct histogram *histogram, uint64_t duration)
{
	unsigned shift = 63 - (unsigned)__builtin_clzll(duration | STEPS) - HISTOGRAM_STEP_BITS;

	counter_add(&histogram->buckets[(uint64_t)shift * STEPS + (duration >> shift)], 1);
	counter_add(&histogram->sum, duration);
}

uint64_t histogram_count_below(const struct histogram *histogram, unsigned exponent)
{
	uint64_t count = 0;

	for (unsigned i = 0; i < (exponent - HISTOGRAM_STEP_BITS + 1) * STEPS; i++)
		count += counter_get(&histogram->buckets[i]);
	return count;
}

static uint64_t bucket_middle(unsigned bucket)
{
	unsigned shift = bucket < 2 * STEPS ? 0 : bucket / STEPS - 1;

	return ((uint64_t)(bucket - shift * STEPS) << shift) + ((uint64_t)1 << shift) / 2;
}

uint64_t histogram_percentile(const struct histogram *histogram, double fraction)
{
	uint64_t total = 0, seen = 0;

	for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++)
		total += counter_get(&histogram->buckets[i]);
	for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++) {
		seen += counter_get(&histogram->buckets[i]);
		if (seen > 0 && (double)seen >= fraction * (double)total)
			return bucket_middle(i);
	}
	return 0;
}

void io_stats_count(struct io_stats *stats, const struct disk_op *op, int result)
{
	if (result < 0) {
		counter_add(&stats->error_count, 1);
		return;
	}
	counter_add(&stats->op_counts[op->command], 1);
	counter_add(&stats->byte_counts[op->command], op->length);
}

static void merge(counter *sum, const counter *part, size_t count)
{
	for (size_t i = 0; i < count; i++)
		counter_add(&sum[i], counter_get(&part[i]));
}

void histogram_merge(struct histogram *sum, const struct histogram *part)
{
	merge(sum->buckets, part->buckets, HISTOGRAM_BUCKETS);
	merge(&sum->sum, &part->sum, 1);
}

void io_stats_merge(struct io_stats *sum, const struct io_stats *part)
{
	merge(sum->op_counts, part->op_counts, DISK_COMMAND_COUNT);
	merge(sum->byte_counts, part->byte_counts, DISK_COMMAND_COUNT);
	merge(&sum->error_count, &part->error_count, 1);
	merge(&sum->one_sided_count, &part->one_sided_count, 1);
	merge(&sum->replay_count, &part->replay_count, 1);
	histogram_merge(&sum->total_time, &part->total_time);
	histogram_merge(&sum->disk_time, &part->disk_time);
	histogram_merge(&sum->network_time, &part->network_time);
	histogram_merge(&sum->limit_time, &part->limit_time);
}
