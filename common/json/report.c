#include "common/json/report.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/base/log.h"

static void put_null(json_object *report, const char *name)
{
	json_object_object_add(report, name, NULL);
}

void report_put_text(json_object *report, const char *name, const char *text)
{
	char escaped[PATH_MAX];

	if (text == NULL || text[0] == '\0') {
		put_null(report, name);
		return;
	}
	text_escape(escaped, sizeof(escaped), text);
	state_json_put_text(report, name, escaped);
}

void report_put_flag(json_object *report, const char *name, bool flag)
{
	json_object_object_add(report, name, json_object_new_boolean(flag));
}

void report_put_duration(json_object *report, const char *name, uint64_t duration)
{
	char text[32];

	if (duration == FOREVER) {
		put_null(report, name);
		return;
	}
	text_format(text, sizeof(text), "%" PRIu64 ".%09" PRIu64, duration / SECOND,
		    duration % SECOND);
	for (char *end = text + strlen(text) - 1; end[0] == '0' && end[-1] != '.'; end--)
		*end = '\0';
	json_object_object_add(report, name, json_object_new_double_s(strtod(text, NULL), text));
}

static uint64_t age_of(uint64_t time)
{
	uint64_t now = clock_now();

	return now - min_u64(time, now);
}

void report_put_age(json_object *report, const char *name, uint64_t time)
{
	report_put_duration(report, name, time == FOREVER ? FOREVER : age_of(time));
}

static void put_unix_time(json_object *report, const char *name, uint64_t time)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);

	uint64_t wall = (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;

	report_put_duration(report, name,
			    round_down(wall - min_u64(age_of(time), wall), MILLISECOND));
}

json_object *report_create(const char *role)
{
	json_object *report = json_object_new_object();

	report_put_text(report, "role", role);
	report_put_text(report, "version", VERSION);
	state_json_put_number(report, "pid", (uint64_t)getpid());
	put_unix_time(report, "time", clock_now());
	state_json_put_number(report, "pinned_bytes", host_pinned_bytes());
	return report;
}

void report_put_state(json_object *report, const char *state, uint64_t since, const char *reason)
{
	report_put_text(report, "state", state);
	put_unix_time(report, "since", since);
	report_put_text(report, "reason", reason);
}

void report_put_link(json_object *report, const struct link_info *info)
{
	report_put_text(report, "rdma_device", info != NULL ? info->device : NULL);
	if (info != NULL && info->mtu != 0)
		state_json_put_number(report, "mtu", info->mtu);
	else
		put_null(report, "mtu");
}

static json_object *find_or_add_object(json_object *report, const char *name)
{
	if (!report_has(report, name))
		json_object_object_add(report, name, json_object_new_object());
	return report_part(report, name);
}

json_object *report_put_counters(json_object *report, const struct io_stats *stats)
{
	static const char *const names[DISK_COMMAND_COUNT] = {
		[DISK_READ] = "reads",
		[DISK_WRITE] = "writes",
		[DISK_FLUSH] = "flushes",
		[DISK_TRIM] = "trims",
		[DISK_ZERO] = "zeroes",
		[DISK_CACHE] = "prefetches",
		[DISK_EXTENTS] = "extent_queries",
	};
	json_object *counters = find_or_add_object(report, "counters");

	for (int command = 0; command < DISK_COMMAND_COUNT; command++)
		state_json_put_number(counters, names[command],
				      counter_get(&stats->op_counts[command]));
	state_json_put_number(counters, "read_bytes", counter_get(&stats->byte_counts[DISK_READ]));
	state_json_put_number(counters, "written_bytes",
			      counter_get(&stats->byte_counts[DISK_WRITE]));
	state_json_put_number(counters, "errors", counter_get(&stats->error_count));
	return counters;
}

/* Cumulative counts, as Prometheus has them. The bounds double from 16 us to 17 s. */
static void put_histogram(json_object *part, const struct histogram *histogram)
{
	json_object *buckets = find_or_add_object(part, "buckets");
	char bound[32];

	for (unsigned exponent = 14; exponent <= 34; exponent++) {
		uint64_t duration = (uint64_t)1 << exponent;

		text_format(bound, sizeof(bound), "%" PRIu64 ".%09" PRIu64, duration / SECOND,
			    duration % SECOND);
		state_json_put_number(buckets, bound, histogram_count_below(histogram, exponent));
	}
	state_json_put_number(part, "count", histogram_count_below(histogram, 63));
	report_put_duration(part, "sum_seconds", counter_get(&histogram->sum));

	json_object *raw = find_or_add_object(part, "raw");

	for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++) {
		if (counter_get(&histogram->buckets[i]) == 0)
			continue;
		text_format(bound, sizeof(bound), "%u", i);
		state_json_put_number(raw, bound, counter_get(&histogram->buckets[i]));
	}
}

static void put_percentiles(json_object *report, const char *name,
			    const struct histogram *histogram)
{
	static const struct {
		const char *name;
		double fraction;
	} marks[] = {{"p50", 0.5}, {"p99", 0.99}, {"p999", 0.999}};
	json_object *part = find_or_add_object(find_or_add_object(report, "latency_seconds"), name);

	for (size_t i = 0; i < ARRAY_LENGTH(marks); i++)
		report_put_duration(part, marks[i].name,
				    histogram_percentile(histogram, marks[i].fraction));
}

void report_put_latency(json_object *report, const char *name, const struct histogram *histogram)
{
	put_percentiles(report, name, histogram);
	put_histogram(find_or_add_object(find_or_add_object(report, "latency_histograms"), name),
		      histogram);
}

void report_narrow_latencies(json_object *part, json_object *earlier)
{
	json_object *histograms = report_part(part, "latency_histograms");
	json_object *earlier_histograms = report_part(earlier, "latency_histograms");
	json_object_iter each;

	if (earlier_histograms == NULL || !json_object_is_type(histograms, json_type_object))
		return;
	json_object_object_foreachC(histograms, each) {
		json_object *now = report_part(each.val, "raw");
		json_object *before = report_part(report_part(earlier_histograms, each.key), "raw");
		struct histogram interval = {0};
		char index[16];

		for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++) {
			text_format(index, sizeof(index), "%u", i);

			uint64_t count = report_number(now, index);

			counter_set(&interval.buckets[i],
				    count - min_u64(count, report_number(before, index)));
		}
		if (now != NULL)
			put_percentiles(part, each.key, &interval);
	}
}

json_object *report_add_list(json_object *report, const char *name)
{
	json_object *list = json_object_new_array();

	json_object_object_add(report, name, list);
	return list;
}

json_object *report_add_item(json_object *list)
{
	json_object *item = json_object_new_object();

	json_object_array_add(list, item);
	return item;
}

json_object *report_part(json_object *report, const char *name)
{
	json_object *part = NULL;

	json_object_object_get_ex(report, name, &part);
	return part;
}

bool report_has(json_object *report, const char *name)
{
	return report_part(report, name) != NULL;
}

struct report_text report_text(json_object *report, const char *name)
{
	const char *raw = json_object_get_string(report_part(report, name));
	struct report_text result;

	text_escape(result.text, sizeof(result.text), raw != NULL ? raw : "");
	return result;
}

bool report_flag(json_object *report, const char *name)
{
	return json_object_get_boolean(report_part(report, name));
}

uint64_t report_number(json_object *report, const char *name)
{
	return json_object_get_uint64(report_part(report, name));
}

double report_real(json_object *report, const char *name)
{
	return json_object_get_double(report_part(report, name));
}

uint64_t report_duration(json_object *report, const char *name)
{
	double nanoseconds = report_real(report, name) * (double)SECOND + 0.5;
	bool fits = nanoseconds >= 0 && nanoseconds < (double)FOREVER;

	return report_has(report, name) && fits ? (uint64_t)nanoseconds : FOREVER;
}

json_object *report_item(json_object *report, const char *name, size_t index)
{
	json_object *list = report_part(report, name);

	return json_object_is_type(list, json_type_array) ? json_object_array_get_idx(list, index)
							  : NULL;
}
