#include "common/base/reason.h"

#include <errno.h>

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

const char *reason_code(enum reason reason)
{
	return reasons[reason].code;
}

enum verdict reason_verdict(enum reason reason)
{
	return reasons[reason].verdict;
}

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

int reason_errno(enum reason reason)
{
	if (reason == REASON_NO_ANSWER || reason == REASON_NO_HEARTBEAT ||
	    reason == REASON_RECONNECT_TIMEOUT)
		return -ETIMEDOUT;
	return verdict_errno(reason_verdict(reason));
}
