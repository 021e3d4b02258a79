/* Keeps small named records across restarts and power loss. Every call blocks. */
#pragma once

#include "common/base/error.h"

enum {
	RECORD_BYTES_MAX = 65536
};

/* Held by one process at a time, until it closes the record or dies. */
struct record {
	/* Replaces the whole text, atomically and durably. */
	int (*save)(struct record *record, const char *text, struct error *error);
	void (*close)(struct record *record, bool should_remove);
	const char *place; /* for messages */
	const char *text;  /* as it was when opened; empty if new */
};

struct keeper {
	/*
	 * Fails with -ENOENT if the record is missing and may not be created, and with -EBUSY if it
	 * is held, after a moment's wait for a holder that is dying.
	 */
	int (*open)(const struct keeper *keeper, const char *name, bool may_create,
		    struct record **record, struct error *error);
};
