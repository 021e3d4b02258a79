/* Logs one line for each event, from any thread. Lines are escaped, so may quote a peer. */
#pragma once

#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/util.h"

enum log_level {
	LOG_LEVEL_INFO,
	LOG_LEVEL_WARNING,
	LOG_LEVEL_ERROR,
	LOG_LEVEL_SILENT,
};

enum {
	LOG_LINE_BYTES = 2048,
	LOG_SINK_LIMITS = 61,
};

struct log_limit {
	_Atomic uint64_t period_start;
	atomic_uint line_count;
};

/* Takes the lines of a program, or those of one handle of the library. */
struct log_sink {
	void (*write)(const struct log_sink *sink, enum log_level level, const char *line);
	/* Ends the process. NULL in the library, which must not. */
	void (*abort)(void);
	/* NULL, or LOG_SINK_LIMITS quotas of its own, so that no handle uses up those of another.
	 */
	struct log_limit *limits;
};

/* For threads that have no sink of their own. Set it before there are threads. */
void log_set_default_sink(const struct log_sink *sink);
/* Gives this thread its own sink, or with NULL the default. Returns the one that it had. */
const struct log_sink *log_set_thread_sink(const struct log_sink *sink);
const struct log_sink *log_thread_sink(void);

void log_line(enum log_level level, const char *format, ...) PRINTF_LIKE(2);

#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)

/*
 * For a failure that leaves no way to go on. A program ends. In the library this returns after a
 * pause, so the caller must loop and try again.
 */
#define log_fatal_or_pause(...)                                                                    \
	do {                                                                                       \
		log_limited(LOG_LEVEL_ERROR, __VA_ARGS__);                                         \
		log_abort_or_pause();                                                              \
	} while (0)

void log_abort_or_pause(void);

bool log_limit_admits(struct log_limit *limit);

/* For lines that a peer or a failing disk can cause at will: each call site has a quota. */
#define log_limited(level, ...)                                                                    \
	do {                                                                                       \
		static struct log_limit limit_;                                                    \
		if (log_limit_admits(&limit_))                                                     \
			log_line(level, __VA_ARGS__);                                              \
	} while (0)
