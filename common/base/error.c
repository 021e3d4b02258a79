#include "common/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Why a session is refused, interrupted or ended. */

static const struct {
	const char *code;
	enum error_class class;
} reasons[] = {
	[REASON_SERVER_STOPPING] = {"server-stopping", ERROR_RETRY},
	[REASON_SERVER_BUSY] = {"server-busy", ERROR_RETRY},
	[REASON_NO_SERVER_MEMORY] = {"no-server-memory", ERROR_RETRY},
	[REASON_TOO_MANY_CLIENTS] = {"too-many-clients", ERROR_RETRY},
	[REASON_NO_SUCH_EXPORT] = {"no-such-export", ERROR_RETRY},
	[REASON_SOURCE_MISSING] = {"source-missing", ERROR_RETRY},
	[REASON_EXPORT_CLOSING] = {"export-closing", ERROR_RETRY},
	[REASON_LEASE_HELD] = {"lease-held", ERROR_RETRY},
	[REASON_WRITER_PRESENT] = {"writer-present", ERROR_RETRY},
	[REASON_TAKEOVER_PENDING] = {"takeover-pending", ERROR_RETRY},
	[REASON_REPLACED] = {"replaced", ERROR_RETRY},
	[REASON_KEYS_RELOADED] = {"keys-reloaded", ERROR_RETRY},
	[REASON_DATA_PATH_CHANGED] = {"data-path-changed", ERROR_RETRY},
	[REASON_OTHER_SERVER] = {"other-server", ERROR_RETRY},
	[REASON_NO_ANSWER] = {"no-answer", ERROR_RETRY},
	[REASON_NO_HEARTBEAT] = {"no-heartbeat", ERROR_RETRY},
	[REASON_RECONNECT_TIMEOUT] = {"reconnect-timeout", ERROR_RETRY},
	[REASON_VERSION_MISMATCH] = {"version-mismatch", ERROR_DENIED},
	[REASON_AUTH_MISMATCH] = {"auth-mismatch", ERROR_DENIED},
	[REASON_KEY_REJECTED] = {"key-rejected", ERROR_DENIED},
	[REASON_ENCRYPT_MISMATCH] = {"encrypt-mismatch", ERROR_DENIED},
	[REASON_NOT_ALLOWED] = {"not-allowed", ERROR_DENIED},
	[REASON_EXPORT_UNNAMED] = {"export-unnamed", ERROR_DENIED},
	[REASON_SERVER_TOO_OLD] = {"server-too-old", ERROR_DENIED},
	[REASON_LEASE_LOST] = {"lease-lost", ERROR_LOST},
	[REASON_HANDED_OVER] = {"handed-over", ERROR_LOST},
	[REASON_WRITER_ADMITTED] = {"writer-admitted", ERROR_LOST},
	[REASON_EVICTED] = {"evicted", ERROR_LOST},
	[REASON_WRITES_LOST] = {"writes-lost", ERROR_LOST},
	[REASON_EXPORT_SHRUNK] = {"export-shrunk", ERROR_LOST},
	[REASON_DIFFERENT_EXPORT] = {"different-export", ERROR_LOST},
	[REASON_CONTENTS_CHANGED] = {"contents-changed", ERROR_LOST},
	[REASON_STALE_HISTORY] = {"stale-history", ERROR_LOST},
	[REASON_TARGETS_DIFFER] = {"targets-differ", ERROR_LOST},
	[REASON_CREDENTIALS_CHANGED] = {"credentials-changed", ERROR_LOST},
	[REASON_EXPORT_CLOSED] = {"export-closed", ERROR_STOPPED},
};

int error_class_errno(enum error_class class)
{
	static const int codes[] = {
		[ERROR_RETRY] = -EAGAIN,
		[ERROR_DENIED] = -EACCES,
		[ERROR_LOST] = -ESTALE,
		[ERROR_STOPPED] = -ESHUTDOWN,
	};

	return codes[class];
}

/* The negative errno that goes with it. */
static int reason_errno(enum reason reason)
{
	if (reason == REASON_NO_ANSWER || reason == REASON_NO_HEARTBEAT ||
	    reason == REASON_RECONNECT_TIMEOUT)
		return -ETIMEDOUT;
	return error_class_errno(reasons[reason].class);
}

/* Any call that opens something can fail so, and then which call it was does not matter. */
static const char *descriptor_limit_text(int code)
{
	if (code == -EMFILE)
		return "too many open files; raise 'ulimit -n', or LimitNOFILE= in the unit";
	return code == -ENFILE ? "too many open files on this host; raise fs.file-max" : NULL;
}

int error_set(struct error *error, int code, const char *format, ...)
{
	struct error new = {.class = ERROR_RETRY};
	const char *limit_text = descriptor_limit_text(code);
	va_list arguments;

	assert(code < 0);
	va_start(arguments, format);
	if (limit_text != NULL)
		text_copy(new.text, sizeof(new.text), limit_text);
	else
		vsnprintf(new.text, sizeof(new.text), format, arguments);
	va_end(arguments);
	*error = new;
	return code;
}

int error_prefix(struct error *error, int code, const char *format, ...)
{
	struct error new = {.class = error->class};
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(new.text, sizeof(new.text), format, arguments);
	va_end(arguments);
	text_append(new.text, sizeof(new.text), ": %s", error->text);
	*error = new;
	return code;
}

int error_set_reason(struct error *error, enum reason reason, const char *format, ...)
{
	struct error new = {.class = reasons[reason].class};
	const char *code = reasons[reason].code;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(new.text, sizeof(new.text) - strlen(code) - strlen(" []"), format, arguments);
	va_end(arguments);
	text_append(new.text, sizeof(new.text), " [%s]", code);
	*error = new;
	return reason_errno(reason);
}

bool error_has_reason(const struct error *error, enum reason reason)
{
	const char *bracket = strrchr(error->text, '[');
	char code[32];

	text_format(code, sizeof(code), "[%s]", reasons[reason].code);
	return bracket != NULL && strcmp(bracket, code) == 0;
}
