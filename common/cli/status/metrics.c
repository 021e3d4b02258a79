#include "common/cli/status/metrics.h"

#include <stdio.h>
#include <string.h>

void metrics_init(struct metrics *metrics, const char *role)
{
	*metrics = (struct metrics){role, json_object_new_object()};
}

void metrics_finish(struct metrics *metrics)
{
	json_object_iter family;

	json_object_object_foreachC(metrics->families, family) {
		for (size_t i = 0; i < json_object_array_length(family.val); i++)
			puts(json_object_get_string(json_object_array_get_idx(family.val, i)));
	}
	json_object_put(metrics->families);
}

struct labels labels_with(const struct labels *labels, const char *name, const char *value)
{
	struct labels result = {""};
	char quoted[640] = "";

	for (; *value != '\0' && strlen(quoted) + 2 < sizeof(quoted); value++)
		text_append(quoted, sizeof(quoted), "%s%c", strchr("\\\"", *value) ? "\\" : "",
			    *value);
	text_format(result.text, sizeof(result.text), "%s%s%s=\"%s\"",
		    labels != NULL ? labels->text : "", labels != NULL ? "," : "", name, quoted);
	return result;
}

static json_object *find_family(struct metrics *metrics, const char *name, const char *help,
				const char *type)
{
	json_object *lines = report_part(metrics->families, name);
	char head[512];

	if (lines != NULL)
		return lines;
	lines = report_add_list(metrics->families, name);
	text_format(head, sizeof(head), "# HELP rdma_nbd_%s_%s %s\n# TYPE rdma_nbd_%s_%s %s",
		    metrics->role, name, help, metrics->role, name, type);
	json_object_array_add(lines, json_object_new_string(head));
	return lines;
}

static void add_sample(struct metrics *metrics, json_object *family, const char *name,
		       const struct labels *labels, double value)
{
	char line[sizeof(*labels) + 256];

	text_format(line, sizeof(line), "rdma_nbd_%s_%s{%s} %.15g", metrics->role, name,
		    labels->text, value);
	json_object_array_add(family, json_object_new_string(line));
}

void metrics_add(struct metrics *metrics, const char *name, const char *help,
		 const struct labels *labels, double value)
{
	const char *last_word = strrchr(name, '_');
	bool is_counter = last_word != NULL && strcmp(last_word, "_total") == 0;

	add_sample(metrics, find_family(metrics, name, help, is_counter ? "counter" : "gauge"),
		   name, labels, value);
}

void metrics_add_counters(struct metrics *metrics, const char *prefix, const struct labels *labels,
			  json_object *part)
{
	json_object *counters = report_part(part, "counters");
	char name[64], help[96];
	json_object_iter field;

	if (!json_object_is_type(counters, json_type_object))
		return;
	json_object_object_foreachC(counters, field) {
		text_format(name, sizeof(name), "%s%s_total", prefix, field.key);
		text_format(help, sizeof(help), "Count of %s.", field.key);
		metrics_add(metrics, name, help, labels, json_object_get_double(field.val));
	}
}

static void add_histogram(struct metrics *metrics, const struct labels *labels,
			  json_object *histogram)
{
	json_object *buckets = report_part(histogram, "buckets");
	struct labels all = labels_with(labels, "le", "+Inf");
	double count = report_real(histogram, "count");
	json_object_iter bucket;

	if (!json_object_is_type(buckets, json_type_object))
		return;

	json_object *family = find_family(metrics, "request_duration_seconds",
					  "Latency of requests.", "histogram");

	json_object_object_foreachC(buckets, bucket) {
		struct labels bounded = labels_with(labels, "le", bucket.key);

		add_sample(metrics, family, "request_duration_seconds_bucket", &bounded,
			   json_object_get_double(bucket.val));
	}
	add_sample(metrics, family, "request_duration_seconds_bucket", &all, count);
	add_sample(metrics, family, "request_duration_seconds_sum", labels,
		   report_real(histogram, "sum_seconds"));
	add_sample(metrics, family, "request_duration_seconds_count", labels, count);
}

static void add_latency(struct metrics *metrics, const struct labels *labels, json_object *part,
			const char *name)
{
	static const char *const marks[][2] = {{"p50", "50"}, {"p99", "99"}, {"p999", "99.9"}};
	json_object *values = report_part(report_part(part, "latency_seconds"), name);
	struct labels of_part = labels_with(labels, "part", name);

	for (size_t i = 0; i < ARRAY_LENGTH(marks) && values != NULL; i++) {
		struct labels of_mark = labels_with(&of_part, "percentile", marks[i][1]);

		metrics_add(metrics, "latency_seconds", "Percentiles of latency since the start.",
			    &of_mark, report_real(values, marks[i][0]));
	}
	add_histogram(metrics, &of_part,
		      report_part(report_part(part, "latency_histograms"), name));
}

void metrics_add_io(struct metrics *metrics, const struct labels *labels, json_object *part)
{
	metrics_add_counters(metrics, "", labels, part);
	add_latency(metrics, labels, part, "total");
	add_latency(metrics, labels, part, "disk");
	add_latency(metrics, labels, part, "network");
	add_latency(metrics, labels, part, "limit");
	metrics_add(metrics, "oldest_request_seconds", "Age of the oldest request in flight.",
		    labels, report_real(part, "oldest_request_seconds"));
}
