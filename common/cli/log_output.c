#include "common/cli/log_output.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>

#include "common/base/list.h"
#include "common/base/thread.h"

#define QUEUE_BYTES_MAX (256 * KIB)
#define FLUSH_TIMEOUT (500 * MILLISECOND)

struct line {
	struct list node;
	int priority; /* for syslog; or -1 for stderr */
	char text[];
};

static struct {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	enum log_level threshold;
	char last_problem[LOG_LINE_BYTES];
	bool has_writer, uses_syslog, is_journal;
	bool is_stuck;     /* a flush has timed out, and no line has left since */
	struct list lines; /* the first stays until it is written */
	size_t queued_bytes;
	uint64_t dropped_count, reported_count; /* of dropped lines */
} output = {
	.lock = PTHREAD_MUTEX_INITIALIZER,
	.changed = PTHREAD_COND_INITIALIZER,
	.lines = {&output.lines, &output.lines},
};

static struct line *line_create(enum log_level level, const char *text)
{
	static const char *const labels[] = {"", "warning: ", "error: "};
	static const int priorities[] = {LOG_INFO, LOG_WARNING, LOG_ERR};
	size_t size = strlen(program_invocation_short_name) + strlen(text) + 32;
	struct line *line = calloc(1, sizeof(*line) + size); /* allocate() would log its failure */

	if (line == NULL)
		return NULL;
	line->priority = output.uses_syslog ? priorities[level] : -1;
	if (output.uses_syslog)
		text_format(line->text, size, "%s%s", labels[level], text);
	else if (output.is_journal) /* which adds our name itself */
		text_format(line->text, size, "<%d>%s%s\n", priorities[level], labels[level], text);
	else
		text_format(line->text, size, "%s: %s%s\n", program_invocation_short_name,
			    labels[level], text);
	return line;
}

/* Avoids stdio, since exit() would wait for the lock of a stream that is stuck. */
static void line_write(const struct line *line)
{
	if (line->priority >= 0) {
		syslog(line->priority, "%s", line->text);
		return;
	}
	for (const char *rest = line->text; *rest != '\0';) {
		ssize_t count = write(STDERR_FILENO, rest, strlen(rest));

		if (count <= 0)
			return;
		rest += count;
	}
}

/* Writes without blocking if stderr has room, so that the line precedes what it announces. */
static bool line_write_now(struct line *line)
{
	struct iovec part = {line->text, strlen(line->text)};
	ssize_t count = line->priority < 0 ? pwritev2(STDERR_FILENO, &part, 1, -1, RWF_NOWAIT) : 0;

	if (count > 0)
		memmove(line->text, line->text + count, part.iov_len - (size_t)count + 1);
	return line->text[0] == '\0';
}

static void enqueue(struct line *line)
{
	output.queued_bytes += strlen(line->text);
	list_append(&output.lines, &line->node);
	pthread_cond_broadcast(&output.changed);
}

static void report_dropped_lines(void)
{
	char text[128];

	text_format(text, sizeof(text),
		    "%" PRIu64
		    " log lines were dropped, since the log was full; check what reads it",
		    output.dropped_count - output.reported_count);

	struct line *line = line_create(LOG_LEVEL_WARNING, text);

	output.reported_count = output.dropped_count;
	if (line != NULL)
		enqueue(line);
}

static void *run_writer(void *unused)
{
	pthread_mutex_lock(&output.lock);
	for (;;) {
		struct line *line;

		while ((line = list_first(&output.lines, struct line, node)) == NULL)
			pthread_cond_wait(&output.changed, &output.lock);
		pthread_mutex_unlock(&output.lock);
		line_write(line);
		pthread_mutex_lock(&output.lock);
		list_remove(&line->node);
		output.queued_bytes -= strlen(line->text);
		output.is_stuck = false;
		free(line);
		if (list_is_empty(&output.lines) && output.dropped_count > output.reported_count)
			report_dropped_lines();
		pthread_cond_broadcast(&output.changed);
	}
	return NULL;
}

static void write_line(const struct log_sink *sink, enum log_level level, const char *text)
{
	if (level < output.threshold)
		return;
	pthread_mutex_lock(&output.lock);
	if (level >= LOG_LEVEL_WARNING)
		text_copy(output.last_problem, sizeof(output.last_problem), text);

	struct line *line = line_create(level, text);

	if (line == NULL || output.queued_bytes >= QUEUE_BYTES_MAX) {
		output.dropped_count++;
	} else if (!output.has_writer) {
		line_write(line);
	} else if (!list_is_empty(&output.lines) || !line_write_now(line)) {
		enqueue(line);
		line = NULL;
	}
	pthread_mutex_unlock(&output.lock);
	free(line);
}

void log_flush(void)
{
	uint64_t end = clock_now() + FLUSH_TIMEOUT;
	struct timespec deadline = {(time_t)(end / SECOND), (long)(end % SECOND)};

	pthread_mutex_lock(&output.lock);
	while (!list_is_empty(&output.lines) && !output.is_stuck)
		output.is_stuck = pthread_cond_clockwait(&output.changed, &output.lock,
							 CLOCK_MONOTONIC, &deadline) != 0;
	pthread_mutex_unlock(&output.lock);
}

static void flush_and_abort(void)
{
	log_flush();
	abort();
}

const struct log_sink log_output = {.write = write_line, .abort = flush_and_abort};

void log_set_threshold(enum log_level level)
{
	output.threshold = level;
}

uint64_t log_dropped_count(void)
{
	pthread_mutex_lock(&output.lock);

	uint64_t count = output.dropped_count;

	pthread_mutex_unlock(&output.lock);
	return count;
}

void log_last_problem(char *text, size_t size)
{
	pthread_mutex_lock(&output.lock);
	text_copy(text, size, output.last_problem);
	pthread_mutex_unlock(&output.lock);
}

void log_forget_problem(void)
{
	pthread_mutex_lock(&output.lock);
	output.last_problem[0] = '\0';
	pthread_mutex_unlock(&output.lock);
}

void log_use_syslog(void)
{
	log_flush();
	openlog(program_invocation_short_name, LOG_PID | LOG_NDELAY, LOG_DAEMON);
	pthread_mutex_lock(&output.lock);
	output.uses_syslog = true;
	pthread_mutex_unlock(&output.lock);
}

/* The variable is inherited, so it counts only if it names our own stderr. */
static bool stderr_is_journal(void)
{
	const char *stream = getenv("JOURNAL_STREAM");
	struct stat status;
	char ours[48];

	if (stream == NULL || fstat(STDERR_FILENO, &status) != 0)
		return false;
	text_format(ours, sizeof(ours), "%ju:%ju", (uintmax_t)status.st_dev,
		    (uintmax_t)status.st_ino);
	return strcmp(stream, ours) == 0;
}

int log_start_writer(struct error *error)
{
	pthread_t thread;

	output.is_journal = stderr_is_journal();

	int err = thread_start(&thread, "log", run_writer, NULL, error);

	if (err < 0)
		return err;
	pthread_detach(thread);
	output.has_writer = true;
	return 0;
}
