#include "common/base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/log_output.h"

enum {
	QUOTA_LINES = 20,
	QUOTA_SECONDS = 10,
};

static enum log_level threshold;
static pthread_mutex_t problem_lock = PTHREAD_MUTEX_INITIALIZER;
static char last_problem[LOG_LINE_BYTES];

void log_set_threshold(enum log_level level)
{
	threshold = level;
}

static void remember_problem(const char *line)
{
	pthread_mutex_lock(&problem_lock);
	text_copy(last_problem, sizeof(last_problem), line);
	pthread_mutex_unlock(&problem_lock);
}

void log_forget_problem(void)
{
	remember_problem("");
}

void log_last_problem(char *text, size_t size)
{
	pthread_mutex_lock(&problem_lock);
	text_copy(text, size, last_problem);
	pthread_mutex_unlock(&problem_lock);
}

void log_line(enum log_level level, const char *format, ...)
{
	char raw[LOG_LINE_BYTES], line[LOG_LINE_BYTES];
	va_list arguments;

	if (level < threshold)
		return;
	va_start(arguments, format);
	vsnprintf(raw, sizeof(raw), format, arguments);
	va_end(arguments);
	text_escape(line, sizeof(line), raw);
	if (level >= LOG_LEVEL_WARNING)
		remember_problem(line);
	log_output(level, line);
}

bool log_limit_admits(struct log_limit *limit)
{
	uint64_t now = clock_now();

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
