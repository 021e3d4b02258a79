/* What `doctor` has found: printed as it goes, or as one JSON document at the end. */
#pragma once

#include "common/base/util.h"

enum severity {
	SEVERITY_OK,
	SEVERITY_NOTE,
	SEVERITY_WARNING, /* something is slower or missing, but I/O can work */
	SEVERITY_FAILURE,
};

/* Starts zeroed. */
struct findings {
	bool as_json;
	bool has_failure;
	struct json_object *list;
};

/* A warning or a failure ends with its fix. */
void finding(struct findings *findings, enum severity severity, const char *topic,
	     const char *format, ...) PRINTF_LIKE(4);

/* Returns the exit status. */
int findings_finish(struct findings *findings);
