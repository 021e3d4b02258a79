/* Keeps small named state files across restarts and power loss. Every call blocks. */
#pragma once

#include "common/base/error.h"

enum {
	STATE_FILE_BYTES_MAX = 131072
};

/* Held by one process at a time, until it closes the state file or dies. */
struct state_file {
	/* Replaces the whole text, atomically and durably. */
	int (*save)(struct state_file *file, const char *text, struct error *error);
	void (*close)(struct state_file *file, bool should_remove);
	const char *place; /* for messages */
	const char *text;  /* as it was when opened; empty if new */
	/* False if it has gone from its place, or a save looks bound to fail. May be NULL. */
	bool (*looks_sound)(struct state_file *file);
};

enum state_file_flag {
	STATE_FILE_CREATE = BIT(0),
	STATE_FILE_NO_WAIT = BIT(1),
};

struct state_store {
	/*
	 * Fails with -ENOENT if the state file is missing and may not be created, and with -EBUSY
	 * if it is held: without STATE_FILE_NO_WAIT, after a moment's wait for a holder that is
	 * dying.
	 */
	int (*open)(const struct state_store *state_store, const char *name, unsigned flags,
		    struct state_file **file, struct error *error);
};
