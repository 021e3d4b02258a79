/* Paths, directories, and files that appear whole. */
#pragma once

#include <limits.h>
#include <sys/types.h>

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

/* A file that is written under another name, so that nobody ever finds half of it. */
struct file_draft {
	/* Set by the caller. */
	const char *path;
	mode_t mode;
	bool has_rivals;  /* another process may write the same path at the same time */
	bool is_volatile; /* it need not outlast a power loss */
	bool must_be_new; /* fail with -EEXIST rather than replace a file */

	int fd; /* open until the caller closes it */
	char draft_path[PATH_MAX + 40];
};

/* Follow it with file_draft_commit() or file_draft_discard(), even if it fails. */
int file_draft_write(struct file_draft *draft, const void *bytes, size_t size);
/* Gives it its name, or discards it if `err` is not 0. The caller syncs the directory. */
int file_draft_commit(struct file_draft *draft, int err);
void file_draft_discard(const struct file_draft *draft);
