/* One line an event, from any thread. Lines are escaped, so they may hold a peer's text. */
#pragma once

#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/escape.h"

enum log_level {
	LOG_LEVEL_INFO,
	LOG_LEVEL_WARNING,
	LOG_LEVEL_ERROR,
	LOG_LEVEL_SILENT,
};

/* Set the threshold before there are threads. The default is every line, to stderr. */
void log_set_threshold(enum log_level level);
void log_use_syslog(void);

/*
 * Once, before there are other threads, and after any fork. From then on no caller waits for the
 * log: lines queue within a bound, and those past it are counted.
 */
int log_start_writer(struct error *error);
/* Before the process ends or says that it is ready. Waits half a second at most, and only once. */
void log_flush(void);

void log_line(enum log_level level, const char *format, ...) PRINTF_LIKE(2);

#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)

/* For a state that the program cannot go on from. */
#define log_fatal(...)                                                                             \
	do {                                                                                       \
		log_error(__VA_ARGS__);                                                            \
		log_flush();                                                                       \
		abort();                                                                           \
	} while (0)

/* The latest warning or error, or empty text. */
void log_last_problem(char *text, size_t size);
void log_forget_problem(void);

struct log_limit {
	_Atomic uint64_t period_start;
	atomic_uint line_count;
};

bool log_limit_admits(struct log_limit *limit);

/* For lines that a peer or a failing disk can cause at will: each call site has a quota. */
#define log_limited(level, ...)                                                                    \
	do {                                                                                       \
		static struct log_limit limit_;                                                    \
		if (log_limit_admits(&limit_))                                                     \
			log_line(level, __VA_ARGS__);                                              \
	} while (0)
