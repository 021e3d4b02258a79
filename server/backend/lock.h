/*
 * Keeps other users off a source, by the convention that qemu and its tools follow: a lock on one
 * byte announces a use, and a lock on another forbids that use to everybody else. An OFD lock lasts
 * as long as any I/O on its descriptor, even after the process was killed.
 */
#pragma once

#include "server/backend/source.h"

/* Fails with -EBUSY if another program uses the source in a way that conflicts with ours. */
int lock_source(struct source *source, struct error *error);
/* After -EBUSY. If a killed server holds it, rewrites the error and returns -EINPROGRESS. */
int lock_explain_holder(int path_fd, struct error *error);
/* Closes its descriptor, whether it was locked or not. */
void lock_close_source(struct source *source);
