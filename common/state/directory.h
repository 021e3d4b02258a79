/* A state store that keeps each state file as NAME.json in one directory. */
#pragma once

#include <limits.h>

#include "common/state/state_store.h"

struct state_directory {
	struct state_store state_store;
	char path[PATH_MAX];
	const char *setting_name; /* what errors call the directory; a program puts its flag here */
};

/* NULL means the default. The directory is created with its first state file. */
int state_directory_init(struct state_directory *directory, const char *path, struct error *error);
