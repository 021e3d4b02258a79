/* Opening a source by its path, with a message for each way in which that can fail. */
#pragma once

#include "server/backend/source.h"

/* Returns a new descriptor for the same file, or a negative errno. */
int fd_reopen(int fd, int flags);

/*
 * `path_fd` is O_PATH, since to really open a FIFO or a tape just to examine it could hang.
 * Fails unless it is of `type`, which is S_IFREG or S_IFBLK.
 */
int path_check_type(int path_fd, mode_t type, struct error *error);
/* For --check: the type and the permissions of a path that exists. */
int path_check(const struct backend_settings *settings, struct error *error);

/* These return `err`. The first is for a path that leads nowhere, the second for a failed open. */
int path_explain_lookup(int err, struct error *error);
int path_explain_refusal(const struct source *source, int path_fd, int err, struct error *error);
