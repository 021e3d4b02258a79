/* The keeper that the programs use: a file for each record, in --state-dir. */
#pragma once

#include <limits.h>

#include "common/state/state_store.h"

struct state_folder {
	struct keeper keeper;
	char path[PATH_MAX];
};

/* NULL means the default. The folder is created with its first record. */
int state_folder_init(struct state_folder *folder, const char *path, struct error *error);
