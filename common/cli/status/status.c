#include "common/cli/status/status.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/base/log.h"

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
	metrics_add(metrics, "pinned_bytes", "Memory pinned.", &labels,
		    report_real(report, "pinned_bytes"));
	metrics_add(metrics, "dropped_log_lines_total", "Log lines dropped while the log was full.",
		    &labels, report_real(report, "dropped_log_lines"));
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
	const struct caller *caller = &round->settings->caller;
	const char *export = round->settings->export;
	json_object *report;
	struct error error;
	int err = caller_ask_at(path, request_create("status"), caller->timeout, &report, &error);

	if (err == 0 && strcmp(report_text(report, "role").text, caller->role) != 0) {
		err = error_set(&error, -EINVAL,
				"%s is not a %s's socket; use 'rdma-nbd-%s status'", path,
				caller->role, report_text(report, "role").text);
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
	const struct caller *caller = &round->settings->caller;

	if (round->settings->find_dead == NULL || caller->control != NULL)
		return 0;

	json_object *reports = round->settings->find_dead(caller->selector);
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
	metrics_init(&round->metrics, round->settings->caller.role);

	int err = caller_find_all(&round->settings->caller, &list, &error);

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
