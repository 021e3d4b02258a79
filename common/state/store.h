/* Keeps small named state files across restarts and power loss. Every call blocks. */
#pragma once

#include <limits.h>

#include "common/base/error.h"

enum {
	STATE_FILE_BYTES_MAX = 131072
};

/* Held by one process at a time, until it closes the state file or dies. */
struct state_file {
	/* Replaces the whole text, atomically and durably. */
	int (*save)(struct state_file *file, const char *text, struct error *error);
	void (*close)(struct state_file *file, bool should_remove);
	const char *place; /* its path, for messages */
	const char *text;  /* as it was when opened; empty if new */
	/* False if the file was removed or replaced, or a save would fail. May be NULL. */
	bool (*looks_sound)(struct state_file *file);
};

enum state_file_flag {
	STATE_FILE_CREATE = BIT(0),
	STATE_FILE_NO_WAIT = BIT(1),
};

struct state_store {
	/*
	 * Fails with -ENOENT if the file is missing and STATE_FILE_CREATE is not set, and with
	 * -EBUSY if another process holds it. Without STATE_FILE_NO_WAIT it first waits a second,
	 * in case the holder is exiting.
	 */
	int (*open)(const struct state_store *state_store, const char *name, unsigned flags,
		    struct state_file **file, struct error *error);
};

/* A state store that keeps each state file as NAME.json in one directory. */

struct state_directory {
	struct state_store state_store;
	char path[PATH_MAX];
	const char *setting_name; /* what errors call the directory; a program puts its flag here */
};

/* NULL means the default. The directory is created with its first state file. */
int state_directory_init(struct state_directory *directory, const char *path, struct error *error);
