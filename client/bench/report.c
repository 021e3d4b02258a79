#include "client/bench/report.h"

#include <inttypes.h>
#include <json.h>
#include <stdio.h>

#include "common/base/log.h"
#include "common/base/quantity.h"

static const struct {
	const char *name;
	double fraction;
} percentiles[] = {{"p50", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {"p99.9", 0.999}};

static double seconds(uint64_t duration)
{
	return (double)duration / (double)SECOND;
}

static double mebibytes_per_second(double iops, uint64_t block_bytes)
{
	return iops * (double)block_bytes / (double)MIB;
}

static double iops_of(const struct bench_result *result)
{
	return (double)result->request_count / seconds(result->duration);
}

void bench_log_progress(uint64_t elapsed, uint64_t interval, uint64_t request_count,
			uint64_t block_bytes)
{
	double iops = (double)request_count / seconds(interval);

	log_info("%.0f s: %.0f IOPS, %.1f MiB/s", seconds(elapsed), iops,
		 mebibytes_per_second(iops, block_bytes));
}

void bench_print_text(const struct bench_result *result)
{
	printf("%s, %s at depth %u on %u queue%s: %" PRIu64 " requests in %.2f s\n",
	       result->pattern, size_text(result->block_bytes).text, result->depth,
	       result->queue_count, result->queue_count == 1 ? "" : "s", result->request_count,
	       seconds(result->duration));
	printf("IOPS       %.0f\n", iops_of(result));
	printf("bandwidth  %.1f MiB/s\n",
	       mebibytes_per_second(iops_of(result), result->block_bytes));
	printf("latency  ");
	for (size_t i = 0; i < ARRAY_LENGTH(percentiles); i++)
		printf("  %s %.1f us", percentiles[i].name,
		       (double)histogram_percentile(&result->latency, percentiles[i].fraction) /
			       (double)MICROSECOND);
	printf("\n");
}

static void add_number(struct json_object *object, const char *name, uint64_t value)
{
	json_object_object_add(object, name, json_object_new_uint64(value));
}

void bench_print_json(const struct bench_result *result)
{
	struct json_object *root = json_object_new_object();
	struct json_object *latency = json_object_new_object();

	json_object_object_add(root, "pattern", json_object_new_string(result->pattern));
	add_number(root, "block_bytes", result->block_bytes);
	add_number(root, "depth", result->depth);
	add_number(root, "queues", result->queue_count);
	add_number(root, "duration_ns", result->duration);
	add_number(root, "requests", result->request_count);
	json_object_object_add(root, "iops", json_object_new_double(iops_of(result)));
	add_number(root, "bytes_per_second",
		   (uint64_t)(iops_of(result) * (double)result->block_bytes));
	for (size_t i = 0; i < ARRAY_LENGTH(percentiles); i++)
		add_number(latency, percentiles[i].name,
			   histogram_percentile(&result->latency, percentiles[i].fraction));
	json_object_object_add(root, "latency_ns", latency);
	puts(json_object_to_json_string_ext(root,
					    JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED));
	json_object_put(root);
}
