#include "common/cli/status/display.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/base/quantity.h"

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
		text_append(link.text, sizeof(link.text), "; staged since %s",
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
	display_field("control", report, "control");
	display_field("last error", report, "last_error");
}
