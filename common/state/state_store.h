/* Keeps small named records across restarts and power loss. Every call blocks. */
#pragma once

#include "common/base/error.h"

enum {
	RECORD_BYTES_MAX = 131072
};

/* Held by one process at a time, until it closes the record or dies. */
struct record {
	/* Replaces the whole text, atomically and durably. */
	int (*save)(struct record *record, const char *text, struct error *error);
	void (*close)(struct record *record, bool should_remove);
	const char *place; /* for messages */
	const char *text;  /* as it was when opened; empty if new */
	/* False if it has gone from its place, or a save looks bound to fail. May be NULL. */
	bool (*looks_sound)(struct record *record);
};

enum record_flag {
	RECORD_CREATE = BIT(0),
	RECORD_NO_WAIT = BIT(1),
};

struct keeper {
	/*
	 * Fails with -ENOENT if the record is missing and may not be created, and with -EBUSY if it
	 * is held: without RECORD_NO_WAIT, after a moment's wait for a holder that is dying.
	 */
	int (*open)(const struct keeper *keeper, const char *name, unsigned flags,
		    struct record **record, struct error *error);
};
