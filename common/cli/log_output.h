/* Where a program's log lines go: stderr, the journal behind it, or syslog. */
#pragma once

#include "common/base/log.h"

/* The sink of a program. It writes every line to stderr until it is told otherwise. */
extern const struct log_sink log_output;

/* Set the threshold before there are threads. */
void log_set_threshold(enum log_level level);
void log_use_syslog(void);

/*
 * Call this once, before there are other threads and after any fork. From then on no caller waits
 * for the log: lines queue within a bound, and those past it are counted.
 */
int log_start_writer(struct error *error);
/* Waits up to 0.5 s for queued lines. After a time-out it waits no more until a line has left. */
void log_flush(void);

/* How many lines have been dropped since the start, because the queue was full. */
uint64_t log_dropped_count(void);

/* The latest warning or error, or empty text. */
void log_last_problem(char *text, size_t size);
void log_forget_problem(void);
