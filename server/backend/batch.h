/*
 * Many reads and writes of a tmpfs file in one io_submit(2), which does buffered I/O before it
 * returns. io_uring would hand each of them to a kernel thread.
 */
#pragma once

#include "server/backend/source.h"

enum {
	BATCH_OPS_MAX = 64
};

/* Tries reads and writes of a tmpfs file. Gives a bit for each that is done; do the rest singly. */
uint64_t batch_transfer(const struct source *source, struct disk_op *const *ops, unsigned count);
