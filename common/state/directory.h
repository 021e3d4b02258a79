/* The state store that the programs use: a file for each state file, in --state-dir. */
#pragma once

#include <limits.h>

#include "common/state/state_store.h"

struct state_directory {
	struct state_store state_store;
	char path[PATH_MAX];
};

/* NULL means the default. The directory is created with its first state file. */
int state_directory_init(struct state_directory *directory, const char *path, struct error *error);
