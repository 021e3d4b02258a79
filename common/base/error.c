#include "common/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Why a session is refused, interrupted or ended. */

static const struct {
	const char *code;
	enum verdict verdict;
} reasons[] = {
	[REASON_SERVER_STOPPING] = {"server-stopping", VERDICT_RETRY},
	[REASON_SERVER_BUSY] = {"server-busy", VERDICT_RETRY},
	[REASON_NO_SERVER_MEMORY] = {"no-server-memory", VERDICT_RETRY},
	[REASON_TOO_MANY_CLIENTS] = {"too-many-clients", VERDICT_RETRY},
	[REASON_NO_SUCH_EXPORT] = {"no-such-export", VERDICT_RETRY},
	[REASON_SOURCE_MISSING] = {"source-missing", VERDICT_RETRY},
	[REASON_EXPORT_CLOSING] = {"export-closing", VERDICT_RETRY},
	[REASON_LEASE_HELD] = {"lease-held", VERDICT_RETRY},
	[REASON_WRITER_PRESENT] = {"writer-present", VERDICT_RETRY},
	[REASON_TAKEOVER_PENDING] = {"takeover-pending", VERDICT_RETRY},
	[REASON_REPLACED] = {"replaced", VERDICT_RETRY},
	[REASON_KEYS_RELOADED] = {"keys-reloaded", VERDICT_RETRY},
	[REASON_DATA_PATH_CHANGED] = {"data-path-changed", VERDICT_RETRY},
	[REASON_OTHER_SERVER] = {"other-server", VERDICT_RETRY},
	[REASON_NO_ANSWER] = {"no-answer", VERDICT_RETRY},
	[REASON_NO_HEARTBEAT] = {"no-heartbeat", VERDICT_RETRY},
	[REASON_RECONNECT_TIMEOUT] = {"reconnect-timeout", VERDICT_RETRY},
	[REASON_VERSION_MISMATCH] = {"version-mismatch", VERDICT_DENIED},
	[REASON_AUTH_MISMATCH] = {"auth-mismatch", VERDICT_DENIED},
	[REASON_KEY_REJECTED] = {"key-rejected", VERDICT_DENIED},
	[REASON_ENCRYPT_MISMATCH] = {"encrypt-mismatch", VERDICT_DENIED},
	[REASON_NOT_ALLOWED] = {"not-allowed", VERDICT_DENIED},
	[REASON_EXPORT_UNNAMED] = {"export-unnamed", VERDICT_DENIED},
	[REASON_SERVER_TOO_OLD] = {"server-too-old", VERDICT_DENIED},
	[REASON_LEASE_LOST] = {"lease-lost", VERDICT_LOST},
	[REASON_HANDED_OVER] = {"handed-over", VERDICT_LOST},
	[REASON_WRITER_ADMITTED] = {"writer-admitted", VERDICT_LOST},
	[REASON_EVICTED] = {"evicted", VERDICT_LOST},
	[REASON_WRITES_LOST] = {"writes-lost", VERDICT_LOST},
	[REASON_EXPORT_SHRUNK] = {"export-shrunk", VERDICT_LOST},
	[REASON_DIFFERENT_EXPORT] = {"different-export", VERDICT_LOST},
	[REASON_CONTENTS_CHANGED] = {"contents-changed", VERDICT_LOST},
	[REASON_STALE_HISTORY] = {"stale-history", VERDICT_LOST},
	[REASON_TARGETS_DIFFER] = {"targets-differ", VERDICT_LOST},
	[REASON_CREDENTIALS_CHANGED] = {"credentials-changed", VERDICT_LOST},
	[REASON_EXPORT_CLOSED] = {"export-closed", VERDICT_STOPPED},
};

int verdict_errno(enum verdict verdict)
{
	static const int codes[] = {
		[VERDICT_RETRY] = -EAGAIN,
		[VERDICT_DENIED] = -EACCES,
		[VERDICT_LOST] = -ESTALE,
		[VERDICT_STOPPED] = -ESHUTDOWN,
	};

	return codes[verdict];
}

/* The negative errno that goes with it. */
static int reason_errno(enum reason reason)
{
	if (reason == REASON_NO_ANSWER || reason == REASON_NO_HEARTBEAT ||
	    reason == REASON_RECONNECT_TIMEOUT)
		return -ETIMEDOUT;
	return verdict_errno(reasons[reason].verdict);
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
	struct error new = {.verdict = VERDICT_RETRY};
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
	struct error new = {.verdict = error->verdict};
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
	struct error new = {.verdict = reasons[reason].verdict};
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
