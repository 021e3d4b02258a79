/* How the checks of `doctor` tell what they have found. */
#pragma once

#include "common/base/util.h"

enum severity {
	SEVERITY_OK,
	SEVERITY_NOTE,
	SEVERITY_WARNING, /* something is slower or missing, but I/O can work */
	SEVERITY_FAILURE,
};

struct findings {
	/* The text is escaped. */
	void (*add)(struct findings *findings, enum severity severity, const char *topic,
		    const char *text);
	bool has_failure;
};

/* A warning or a failure ends with its fix. */
void finding(struct findings *findings, enum severity severity, const char *topic,
	     const char *format, ...) PRINTF_LIKE(4);
