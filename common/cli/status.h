/* The `status` command, apart from what only a server or only a client has to show. */
#pragma once

#include "common/cli/control_client.h"
#include "common/json/report.h"

/* The kinds of object in a report. status.c has the table of their fields. */
enum status_part {
	STATUS_PROCESS,
	STATUS_SERVER,
	STATUS_EXPORT,
	STATUS_SESSION,
	STATUS_CLIENT,
};

/* Prints the parts of a status report for people. */

/* A report, and with --watch the one before it. */
struct display {
	json_object *report;
	json_object *earlier; /* or NULL */
};

/* One indented line under a label. */
void display_line(const char *label, const char *format, ...) PRINTF_LIKE(2);
/* Nothing if the field is null. */
void display_field(const char *label, json_object *part, const char *name);
void display_fields(json_object *object, enum status_part part);

/* "live for 3 s", and the reason if there is one. */
struct report_text display_state(const struct display *display, json_object *part);
/* "staged, mlx5_0, MTU 4096, 4 queues" */
struct report_text display_link(json_object *path);

/* The export of that name in the earlier report, or NULL. */
json_object *display_earlier_export(const struct display *display, json_object *export);
/* Counters, latencies and the oldest request; and rates, unless `earlier_part` is NULL. */
void display_io(const struct display *display, json_object *part, json_object *earlier_part);
/* The process's own facts. */
void display_process(const struct display *display);

/* Prometheus's text format, which wants all samples of one metric together. */

struct metrics {
	const char *role;
	json_object *families; /* each name's lines */
};

struct labels {
	char text[2048];
};

/* Returns `labels`, which may be NULL, with one more label. */
struct labels labels_with(const struct labels *labels, const char *name, const char *value);

/* Named rdma_nbd_ROLE_NAME. It is a counter if NAME ends in _total, else a gauge. */
void metrics_add(struct metrics *metrics, const char *name, const char *help,
		 const struct labels *labels, double value);

void metrics_add_fields(struct metrics *metrics, const struct labels *labels, json_object *object,
			enum status_part part);
/* Each of the part's counters, as PREFIXNAME_total. */
void metrics_add_counters(struct metrics *metrics, const char *prefix, const struct labels *labels,
			  json_object *part);
/* Counters, latencies and the oldest request. */
void metrics_add_io(struct metrics *metrics, const struct labels *labels, json_object *part);

struct status_settings {
	struct control_target program;
	bool is_json, is_prometheus, is_watching;
	uint64_t interval;
	const char *export; /* show only this one; or NULL */
	/* Leaves only that export in the report. False if it has none of that name. */
	bool (*narrow)(json_object *report, const char *export);
	/*
	 * Returns a report, with a "device" field, for each dead program that matches the selector.
	 * May be NULL.
	 */
	json_object *(*find_dead)(const char *selector);
};

extern const struct option_spec status_options[];

#define STATUS_SETTINGS_DEFAULT(role_name)                                                         \
	((struct status_settings){                                                                 \
		.program = {.role = (role_name), .timeout = CONTROL_STATUS_TIMEOUT},               \
		.interval = SECOND})

struct status_style {
	void (*display)(const struct display *display);
	void (*measure)(struct metrics *metrics, const struct labels *labels, json_object *report);
};

/* Returns the exit status: success if there is a program, and all are healthy. */
int status_run(const struct command *command, const struct status_settings *settings,
	       const struct status_style *style);
