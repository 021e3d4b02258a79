/* A status report is a JSON object. These write and read the parts that both programs have. */
#pragma once

#include "common/disk/stats.h"
#include "common/json/json.h"
#include "common/link/link.h"

/* Writing. Times are those of clock_now(). */

json_object *report_create(const char *role);
/* Escaped. NULL and empty text are null. */
void report_put_text(json_object *report, const char *name, const char *text);
void report_put_flag(json_object *report, const char *name, bool flag);
/* As seconds. FOREVER is null. */
void report_put_duration(json_object *report, const char *name, uint64_t duration);
/* The seconds since `time`. FOREVER is null. */
void report_put_age(json_object *report, const char *name, uint64_t time);
void report_put_state(json_object *report, const char *state, uint64_t since, const char *reason);
/* NULL for a link that is down. */
void report_put_link(json_object *report, const struct link_info *info);
/* Gives the "counters", to add more to. */
json_object *report_put_counters(json_object *report, const struct io_stats *stats);
void report_put_latency(json_object *report, const char *name, const struct histogram *histogram);
/* Makes the percentiles of `part` those since `earlier`, the same part of an earlier report. */
void report_narrow_latencies(json_object *part, json_object *earlier);

/* Both give what they have added, which the report owns. */
json_object *report_add_list(json_object *report, const char *name);
json_object *report_add_item(json_object *list);

/* Reading. What is missing, from a NULL report too, reads as NULL, empty, false or 0. */

struct report_text {
	char text[1024];
};

json_object *report_part(json_object *report, const char *name);
bool report_has(json_object *report, const char *name);
/* Escaped. */
struct report_text report_text(json_object *report, const char *name);
bool report_flag(json_object *report, const char *name);
uint64_t report_number(json_object *report, const char *name);
double report_real(json_object *report, const char *name);
/* FOREVER if it is null. */
uint64_t report_duration(json_object *report, const char *name);
json_object *report_item(json_object *report, const char *name, size_t index);

struct report_cursor {
	json_object *part;
	size_t index;
};

/* Declares the cursor `item`, for each object in the list of that name. */
#define report_for_each(item, report, name)                                                        \
	for (struct report_cursor item = {report_item(report, name, 0), 0}; item.part != NULL;     \
	     item.part = report_item(report, name, ++item.index))
