/* What `doctor` has found: printed as it goes, or as one JSON document at the end. */
#pragma once

#include "common/base/util.h"

enum verdict {
	VERDICT_OK,
	VERDICT_NOTE,
	VERDICT_WARNING, /* something is slower or missing, but I/O can work */
	VERDICT_FAILURE,
};

/* Starts zeroed. */
struct findings {
	bool as_json;
	bool has_failure;
	struct json_object *list;
};

/* A warning or a failure ends with its fix. */
void finding(struct findings *findings, enum verdict verdict, const char *topic, const char *format,
	     ...) PRINTF_LIKE(4);

/* Returns the exit status. */
int findings_finish(struct findings *findings);
