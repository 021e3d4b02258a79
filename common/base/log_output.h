/* Where log lines go: stderr, the journal behind it, or syslog. log.h has the rest of the calls. */
#pragma once

#include "common/base/log.h"

enum {
	LOG_LINE_BYTES = 2048
};

/* For a line that has been escaped. */
void log_output(enum log_level level, const char *text);
