/* Paths and directories. */
#pragma once

#include <limits.h>

#include "common/base/error.h"

struct file_path {
	char text[PATH_MAX];
};

/* Keeps symbolic links as they are, so that messages show the name that the user knows. */
int file_absolute_path(const char *path, struct file_path *absolute, struct error *error);

/* Makes a file's new name durable, by syncing the directory that holds it. */
int file_sync_directory(const char *file);

/* Whether this process may create a file in the directory, and there is space for one. */
int file_check_room(const char *directory);
