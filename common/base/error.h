/*
 * The error convention: a function returns 0 or a negative errno. If a person may have to act, it
 * also fills a `struct error` with one sentence: the cause, a semicolon, and the next step.
 * For -EMFILE and -ENFILE, error_set() gives a sentence about that limit in place of the caller's.
 * The caller that handles the error logs it, once.
 */
#pragma once

#include "common/base/util.h"

/*
 * Why a session is refused, interrupted or ended. Each reason has a short code, which ends its
 * message in brackets, for scripts and tests to match. docs/troubleshooting.md lists the codes.
 */

/* What a failure means for a session. An errno cannot say that: any system call may return it. */
enum error_class {
	ERROR_RETRY,   /* it may pass by itself */
	ERROR_DENIED,  /* somebody must change a setting */
	ERROR_LOST,    /* this session can never go on */
	ERROR_STOPPED, /* the export is closing, and every answered write is synced */
};

enum reason {
	REASON_SERVER_STOPPING,
	REASON_SERVER_BUSY,
	REASON_NO_SERVER_MEMORY,
	REASON_TOO_MANY_CLIENTS,
	REASON_NO_SUCH_EXPORT,
	REASON_SOURCE_MISSING,
	REASON_EXPORT_CLOSING,
	REASON_LEASE_HELD,
	REASON_WRITER_PRESENT,
	REASON_TAKEOVER_PENDING,
	REASON_REPLACED,
	REASON_KEYS_RELOADED,
	REASON_DATA_PATH_CHANGED,
	REASON_OTHER_SERVER,
	REASON_NO_ANSWER,
	REASON_NO_HEARTBEAT,
	REASON_RECONNECT_TIMEOUT,
	REASON_VERSION_MISMATCH,
	REASON_AUTH_MISMATCH,
	REASON_KEY_REJECTED,
	REASON_ENCRYPT_MISMATCH,
	REASON_NOT_ALLOWED,
	REASON_EXPORT_UNNAMED,
	REASON_SERVER_TOO_OLD,
	REASON_LEASE_LOST,
	REASON_HANDED_OVER,
	REASON_WRITER_ADMITTED,
	REASON_EVICTED,
	REASON_WRITES_LOST,
	REASON_EXPORT_SHRUNK,
	REASON_DIFFERENT_EXPORT,
	REASON_CONTENTS_CHANGED,
	REASON_STALE_HISTORY,
	REASON_TARGETS_DIFFER,
	REASON_CREDENTIALS_CHANGED,
	REASON_EXPORT_CLOSED,
};

int error_class_errno(enum error_class class);

struct error {
	char text[768];
	enum error_class class;
};

/* Both return `code`. The arguments may include error->text itself. */
int error_set(struct error *error, int code, const char *format, ...) PRINTF_LIKE(3);
/* Puts "CONTEXT: " in front of the sentence, and keeps the class. */
int error_prefix(struct error *error, int code, const char *format, ...) PRINTF_LIKE(3);

/* Ends the sentence with the reason's code, sets its class, and returns its errno. */
int error_set_reason(struct error *error, enum reason reason, const char *format, ...)
	PRINTF_LIKE(3);
/* Goes by the text, so it holds for a peer's refusal too. */
bool error_has_reason(const struct error *error, enum reason reason);
