/* Prints the parts of a status report for people. */
#pragma once

#include "common/report.h"

/* A report, and with --watch the one before it. */
struct display {
	json_object *report;
	json_object *earlier; /* or NULL */
};

/* One indented line under a label. */
void display_line(const char *label, const char *format, ...) PRINTF_LIKE(2);
/* Nothing if the field is null. */
void display_field(const char *label, json_object *part, const char *name);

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
