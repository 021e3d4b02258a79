/*
 * The error convention: a function returns 0 or a negative errno. If a person may have to act, it
 * also fills a `struct error` with one sentence: the cause, a semicolon, and the next step.
 * For -EMFILE and -ENFILE, error_set() gives a sentence about that limit in place of the caller's.
 * The caller that handles the error logs it, once.
 */
#pragma once

#include "common/base/reason.h"
#include "common/base/util.h"

struct error {
	char text[768];
	enum verdict verdict;
};

/* Both return `code`. The arguments may include error->text itself. */
int error_set(struct error *error, int code, const char *format, ...) PRINTF_LIKE(3);
/* Puts "CONTEXT: " in front of the sentence, and keeps the verdict. */
int error_prefix(struct error *error, int code, const char *format, ...) PRINTF_LIKE(3);

/* Ends the sentence with the reason's code, sets its verdict, and returns its errno. */
int error_set_reason(struct error *error, enum reason reason, const char *format, ...)
	PRINTF_LIKE(3);
