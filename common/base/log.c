#include "common/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
	QUOTA_LINES = 20,
	QUOTA_SECONDS = 10,
	PAUSE_US = 100000,
};

static const struct log_sink *default_sink;
static _Thread_local const struct log_sink *thread_sink;

void log_set_default_sink(const struct log_sink *sink)
{
	default_sink = sink;
}

const struct log_sink *log_set_thread_sink(const struct log_sink *sink)
{
	const struct log_sink *earlier = thread_sink;

	thread_sink = sink;
	return earlier;
}

const struct log_sink *log_thread_sink(void)
{
	return thread_sink;
}

void log_line(enum log_level level, const char *format, ...)
{
	const struct log_sink *sink = thread_sink ?: default_sink;
	char raw[LOG_LINE_BYTES], line[LOG_LINE_BYTES];
	va_list arguments;

	if (sink == NULL)
		return;
	va_start(arguments, format);
	vsnprintf(raw, sizeof(raw), format, arguments);
	va_end(arguments);
	text_escape(line, sizeof(line), raw);
	sink->write(sink, level, line);
}

void log_abort_or_pause(void)
{
	const struct log_sink *sink = thread_sink ?: default_sink;

	if (sink != NULL && sink->abort != NULL)
		sink->abort();
	usleep(PAUSE_US);
}

bool log_limit_admits(struct log_limit *limit)
{
	uint64_t now = clock_now();

	if (thread_sink != NULL && thread_sink->limits != NULL)
		limit = &thread_sink->limits[(uintptr_t)limit / sizeof(*limit) % LOG_SINK_LIMITS];
	if (now >= atomic_load(&limit->period_start) + QUOTA_SECONDS * SECOND) {
		atomic_store(&limit->period_start, now);
		atomic_store(&limit->line_count, 0);
	}

	unsigned earlier_count = atomic_fetch_add(&limit->line_count, 1);

	if (earlier_count == QUOTA_LINES)
		log_info("a message keeps repeating, and is left out for up to %d s",
			 QUOTA_SECONDS);
	return earlier_count < QUOTA_LINES;
}
