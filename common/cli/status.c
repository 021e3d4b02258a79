#include "common/cli/status.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"

/*
 * A report's fields that text or metrics show as they are. The JSON has these and all others. A
 * field that is null is left out.
 */
static const struct status_field {
	enum status_part part;
	const char *name;
	const char *label;         /* of its line of text; or NULL */
	const char *metric, *help; /* or NULL */
} status_fields[] = {
	{STATUS_PROCESS, "control", .label = "control"},
	{STATUS_PROCESS, "last_error", .label = "last error"},
	{STATUS_PROCESS, "pinned_bytes", .metric = "pinned_bytes", "Memory pinned."},
	{STATUS_PROCESS, "dropped_log_lines", .metric = "dropped_log_lines_total",
	 "Log lines dropped while the log was full."},

	{STATUS_SERVER, "config", .label = "config"},
	{STATUS_SERVER, "buffer_bytes", .metric = "buffer_bytes", "Memory in clients' buffers."},

	{STATUS_EXPORT, "source", .label = "source"},
	{STATUS_EXPORT, "id", .label = "id"},
	{STATUS_EXPORT, "staged_reason", .label = "why staged"},
	{STATUS_EXPORT, "healthy", .metric = "export_healthy", "1 if all is well with the export."},
	{STATUS_EXPORT, "size_bytes", .metric = "size_bytes", "Size of the export."},
	{STATUS_EXPORT, "pinned_bytes", .metric = "export_pinned_bytes",
	 "How much of the export is pinned."},
	{STATUS_EXPORT, "allocated_bytes", .metric = "allocated_bytes",
	 "Space that the export's file takes."},
	{STATUS_EXPORT, "free_bytes", .metric = "free_bytes",
	 "Free space on the export's file system."},

	{STATUS_SESSION, "identity", .label = "  identity"},

	{STATUS_CLIENT, "device", .label = "device"},
	{STATUS_CLIENT, "name", .label = "name"},
	{STATUS_CLIENT, "socket", .label = "socket"},
	{STATUS_CLIENT, "vmm", .label = "VMM"},
	{STATUS_CLIENT, "session", .label = "session"},
	{STATUS_CLIENT, "size_bytes", .metric = "size_bytes", "Size of the export."},
	{STATUS_CLIENT, "device_size_bytes", .metric = "device_size_bytes",
	 "Size of the attached device."},
	{STATUS_CLIENT, "reconnect_left_seconds", .metric = "reconnect_left_seconds",
	 "Time until I/O fails."},
};

static bool has_field(json_object *object, enum status_part part, const struct status_field *field)
{
	return field->part == part && report_has(object, field->name);
}

/* Prints the parts of a status report for people. */

void display_line(const char *label, const char *format, ...)
{
	va_list arguments;

	printf("  %-13s ", label);
	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
	putchar('\n');
}

void display_field(const char *label, json_object *part, const char *name)
{
	if (report_has(part, name))
		display_line(label, "%s", report_text(part, name).text);
}

void display_fields(json_object *object, enum status_part part)
{
	for (size_t i = 0; i < ARRAY_LENGTH(status_fields); i++)
		if (has_field(object, part, &status_fields[i]) && status_fields[i].label != NULL)
			display_field(status_fields[i].label, object, status_fields[i].name);
}

struct report_text display_state(const struct display *display, json_object *part)
{
	uint64_t now = report_duration(display->report, "time");
	uint64_t age = now - min_u64(report_duration(part, "since"), now);
	struct report_text state;

	text_format(state.text, sizeof(state.text), "%s for %s%s%s",
		    report_text(part, "state").text, duration_text(round_down(age, SECOND)).text,
		    report_has(part, "reason") ? ": " : "", report_text(part, "reason").text);
	return state;
}

struct report_text display_link(json_object *path)
{
	struct report_text link = report_text(path, "data_path");
	uint64_t queue_count = report_number(path, "queues");

	if (report_flag(path, "encrypted"))
		text_append(link.text, sizeof(link.text), ", encrypted");
	if (report_has(path, "rdma_device"))
		text_append(link.text, sizeof(link.text), ", %s",
			    report_text(path, "rdma_device").text);
	if (report_has(path, "mtu"))
		text_append(link.text, sizeof(link.text), ", MTU %" PRIu64,
			    report_number(path, "mtu"));
	text_append(link.text, sizeof(link.text), ", %" PRIu64 " queue%s", queue_count,
		    queue_count == 1 ? "" : "s");
	if (report_has(path, "staged_reason"))
		text_append(link.text, sizeof(link.text), "; staged because %s",
			    report_text(path, "staged_reason").text);
	return link;
}

struct traffic {
	json_object *counters, *earlier;
	double seconds;
};

static uint64_t rate(const struct traffic *traffic, const char *name)
{
	uint64_t count = report_number(traffic->counters, name);

	count -= min_u64(report_number(traffic->earlier, name), count);
	return (uint64_t)((double)count / traffic->seconds);
}

static void display_traffic(const struct traffic *traffic, const char *name, const char *bytes_name)
{
	char rates[96] = "";

	if (traffic->earlier != NULL && traffic->seconds > 0)
		text_format(rates, sizeof(rates), "; now %" PRIu64 "/s, %s/s", rate(traffic, name),
			    size_text(rate(traffic, bytes_name)).text);
	display_line(name, "%" PRIu64 ", %s%s", report_number(traffic->counters, name),
		     size_text(report_number(traffic->counters, bytes_name)).text, rates);
}

static void display_other_counters(json_object *counters)
{
	static const char *const names[] = {"flushes", "trims",   "zeroes",
					    "errors",  "replays", "reconnects"};
	char line[256] = "";

	for (size_t i = 0; i < ARRAY_LENGTH(names); i++)
		if (report_has(counters, names[i]))
			text_append(line, sizeof(line), "%s%s %" PRIu64, i > 0 ? ", " : "",
				    names[i], report_number(counters, names[i]));
	display_line("other", "%s", line);
}

static void display_latency(json_object *part, const char *name, const char *label)
{
	json_object *marks = report_part(report_part(part, "latency_seconds"), name);

	if (report_real(marks, "p999") > 0)
		display_line(label, "median %s, 99%% %s, 99.9%% %s",
			     duration_text(report_duration(marks, "p50")).text,
			     duration_text(report_duration(marks, "p99")).text,
			     duration_text(report_duration(marks, "p999")).text);
}

json_object *display_earlier_export(const struct display *display, json_object *export)
{
	report_for_each(earlier, display->earlier, "exports")
		if (json_object_equal(report_part(earlier.part, "name"),
				      report_part(export, "name")))
			return earlier.part;
	return NULL;
}

void display_io(const struct display *display, json_object *part, json_object *earlier_part)
{
	struct traffic traffic = {
		.counters = report_part(part, "counters"),
		.earlier = report_part(earlier_part, "counters"),
		.seconds = report_real(display->report, "time") -
			   report_real(display->earlier, "time"),
	};

	display_traffic(&traffic, "reads", "read_bytes");
	display_traffic(&traffic, "writes", "written_bytes");
	display_other_counters(traffic.counters);
	display_latency(part, "total", "latency");
	display_latency(part, "disk", "disk time");
	display_latency(part, "network", "network time");
	display_latency(part, "limit", "limit delay");
	if (report_has(part, "oldest_request_seconds"))
		display_line("in flight", "the oldest request for %s",
			     duration_text(report_duration(part, "oldest_request_seconds")).text);
}

void display_process(const struct display *display)
{
	json_object *report = display->report;

	display_line("process", "pid %s, version %s, %s pinned", report_text(report, "pid").text,
		     report_text(report, "version").text,
		     size_text(report_number(report, "pinned_bytes")).text);
	display_fields(report, STATUS_PROCESS);
}

/* Prometheus's text format, which wants all samples of one metric together. */

static void metrics_init(struct metrics *metrics, const char *role)
{
	*metrics = (struct metrics){role, json_object_new_object()};
}

/* Prints and frees them. */
static void metrics_finish(struct metrics *metrics)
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

void metrics_add_fields(struct metrics *metrics, const struct labels *labels, json_object *object,
			enum status_part part)
{
	for (size_t i = 0; i < ARRAY_LENGTH(status_fields); i++) {
		const struct status_field *field = &status_fields[i];

		if (has_field(object, part, field) && field->metric != NULL)
			metrics_add(metrics, field->metric, field->help, labels,
				    report_real(object, field->name));
	}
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

/* The `status` command, apart from what only a server or only a client has to show. */

#define FIELD(name) .offset = offsetof(struct status_settings, name)
#define CLEAR_SCREEN "\033[H\033[J"

static int parse_interval(const struct option_spec *spec, const char *text, void *field,
			  struct error *error)
{
	container_of(field, struct status_settings, interval)->is_watching = true;
	return option_duration(spec, text, field, error);
}

const struct option_spec status_options[] = {
	{"json", NULL, "one line of JSON for each program", option_switch, FIELD(is_json)},
	{"prometheus", NULL, "metrics in Prometheus's text format", option_switch,
	 FIELD(is_prometheus)},
	{"watch", NULL, "repeat until interrupted, with live rates", option_switch,
	 FIELD(is_watching)},
	{"interval", "TIME", "watch at this pace (default: 1s)", parse_interval, FIELD(interval),
	 10 * MILLISECOND, 3600 * SECOND},
	{0},
};

/* One pass over all programs. --watch repeats it. */
struct round {
	const struct status_settings *settings;
	const struct status_style *style;
	json_object *reports, *earlier_reports; /* by control socket */
	struct metrics metrics;
	unsigned answer_count;
	bool is_healthy;
};

static void measure_health(struct metrics *metrics, const struct labels *labels, bool is_healthy)
{
	metrics_add(metrics, "healthy", "1 if all is well.", labels, is_healthy);
}

/* `report` is NULL for a program that does not answer. */
static void measure(struct round *round, const char *path, json_object *report)
{
	struct metrics *metrics = &round->metrics;
	struct labels labels = labels_with(NULL, "control", basename(path));

	measure_health(metrics, &labels, report_flag(report, "healthy"));
	if (report == NULL)
		return;

	struct labels state = labels_with(&labels, "state", report_text(report, "state").text);
	struct labels version =
		labels_with(&labels, "version", report_text(report, "version").text);

	metrics_add(metrics, "build_info", "Always 1; the label has the running version.", &version,
		    1);
	metrics_add(metrics, "state_since_seconds", "Unix time at which this state began.", &state,
		    report_real(report, "since"));
	metrics_add_fields(metrics, &labels, report, STATUS_PROCESS);
	round->style->measure(metrics, &labels, report);
}

/* With --watch, the percentiles are those of the last interval. */
static void narrow_latencies(const struct display *display)
{
	report_narrow_latencies(display->report, display->earlier);
	report_for_each(export, display->report, "exports")
		report_narrow_latencies(export.part, display_earlier_export(display, export.part));
}

/* Prints the report, and keeps it under `path` for the next round's rates. */
static void show(struct round *round, const char *path, json_object *report)
{
	struct display display = {report, report_part(round->earlier_reports, path)};

	narrow_latencies(&display);
	if (round->settings->is_json) {
		puts(json_object_to_json_string_ext(report, JSON_C_TO_STRING_NOSLASHESCAPE));
	} else if (!round->settings->is_prometheus) {
		if (json_object_object_length(round->reports) > 0)
			putchar('\n');
		round->style->display(&display);
	}
	json_object_object_add(round->reports, path, report);
}

static void look_at(struct round *round, const char *path)
{
	const struct control_target *program = &round->settings->program;
	const char *export = round->settings->export;
	json_object *report;
	struct error error;
	int err = control_ask_at(path, request_create("status"), program->timeout, &report, &error);

	if (err == 0 && strcmp(report_text(report, "role").text, program->role) != 0) {
		err = error_set(&error, -EINVAL,
				"%s is not a %s's socket; use 'rdma-nbd-%s status'", path,
				program->role, report_text(report, "role").text);
		json_object_put(report);
		report = NULL;
	}
	if (err == 0 && export != NULL && !round->settings->narrow(report, export)) {
		json_object_put(report);
		return;
	}
	round->answer_count++;
	if (err < 0) {
		command_failed(&error);
	} else {
		report_put_text(report, "control", path);
		show(round, path, report);
	}
	if (round->settings->is_prometheus)
		measure(round, path, report);
	round->is_healthy &= report_flag(report, "healthy");
}

static void show_dead(struct round *round, json_object *report)
{
	struct report_text device = report_text(report, "device");
	struct labels labels = labels_with(NULL, "device", device.text);

	show(round, device.text, json_object_get(report));
	if (round->settings->is_prometheus) {
		measure_health(&round->metrics, &labels, false);
		log_error("%s", report_text(report, "reason").text);
	}
	round->is_healthy = false;
}

/* Shows the dead programs and returns their count. With --control there are none to show. */
static size_t look_for_dead(struct round *round)
{
	const struct control_target *program = &round->settings->program;

	if (round->settings->find_dead == NULL || program->control != NULL)
		return 0;

	json_object *reports = round->settings->find_dead(program->selector);
	size_t count = json_object_array_length(reports);

	for (size_t i = 0; i < count; i++)
		show_dead(round, json_object_array_get_idx(reports, i));
	json_object_put(reports);
	return count;
}

static void look_at_all(struct round *round)
{
	struct socket_paths list;
	struct error error;

	json_object_put(round->earlier_reports);
	round->earlier_reports = round->reports;
	round->reports = json_object_new_object();
	metrics_init(&round->metrics, round->settings->program.role);

	int err = control_find_all(&round->settings->program, &list, &error);

	round->is_healthy = err == 0;
	round->answer_count = 0;
	for (unsigned i = 0; i < list.count; i++)
		look_at(round, list.paths[i].text);
	if (err == 0 && round->answer_count == 0) {
		round->is_healthy = false;
		err = error_set(&error, -ENOENT, "there is no export '%s'; see '%s list'",
				round->settings->export, program_invocation_short_name);
	}
	if (look_for_dead(round) > 0 && err == -ENOENT)
		err = 0;
	if (err < 0)
		command_failed(&error);
	metrics_finish(&round->metrics);
	free(list.paths);
}

static void wait_for_next_round(const struct status_settings *settings)
{
	struct timespec pause = {(time_t)(settings->interval / SECOND),
				 (long)(settings->interval % SECOND)};

	nanosleep(&pause, NULL);
	if (!settings->is_json)
		putchar('\n');
}

int status_run(const struct command *command, const struct status_settings *settings,
	       const struct status_style *style)
{
	struct round round = {.settings = settings, .style = style};
	bool redraws = settings->is_watching && !settings->is_json && isatty(STDOUT_FILENO);
	struct error error;
	int err = 0;

	if (settings->is_prometheus && (settings->is_json || settings->is_watching)) {
		error_set(
			&error, -EINVAL,
			"--prometheus cannot be combined with --json or --watch; drop one of them");
		return command_misused(command, &error);
	}
	for (;; wait_for_next_round(settings)) {
		if (redraws && write(STDOUT_FILENO, CLEAR_SCREEN, strlen(CLEAR_SCREEN)) < 0)
			redraws = false;
		look_at_all(&round);
		if (fflush(stdout) != 0 || ferror(stdout))
			err = error_set(&error, -EIO,
					"cannot write the output: %s; check where it goes",
					strerror(errno));
		if (err < 0 || !settings->is_watching)
			break;
	}
	json_object_put(round.earlier_reports);
	json_object_put(round.reports);
	if (err < 0)
		return command_failed(&error);
	return round.is_healthy ? EXIT_OK : EXIT_FAILED;
}
