/* Finds a file's holes, at a cost that depends on the range and not on the file. It blocks. */
#pragma once

#include "server/backend/source.h"

/* The extent at `offset`, of at most `limit` bytes. Whatever is in doubt counts as data. */
struct disk_extent extent_find(const struct source *source, uint64_t offset, uint32_t limit);
