/* The `status` command, apart from what only a server or only a client has to show. */
#pragma once

#include "common/cli/control/caller.h"
#include "common/cli/status/display.h"
#include "common/cli/status/metrics.h"

struct status_settings {
	struct caller caller;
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
		.caller = {.role = (role_name), .timeout = CALLER_STATUS_TIMEOUT},                 \
		.interval = SECOND})

struct status_style {
	void (*display)(const struct display *display);
	void (*measure)(struct metrics *metrics, const struct labels *labels, json_object *report);
};

/* Returns the exit status: success if there is a program, and all are healthy. */
int status_run(const struct command *command, const struct status_settings *settings,
	       const struct status_style *style);
