/*
 * Blocking reads and writes, at any alignment. Only memory:SIZE is copied through its mapping. A
 * mapped file would raise SIGBUS when full or shrunk, allocate the holes that are read, and count
 * as our resident memory.
 */
#pragma once

#include "server/backend/source.h"

enum {
	BOUNCE_BYTES = 64 * 1024
};

/* With O_DIRECT, `bounce` is a page-aligned buffer of that size. */
int transfer_read(const struct source *source, uint8_t *data, uint64_t offset, size_t length,
		  uint8_t *bounce);
int transfer_write(const struct source *source, const uint8_t *data, uint64_t offset, size_t length,
		   uint8_t *bounce);
/* Where the partial last block of an O_DIRECT file begins; the size, if there is none. */
uint64_t transfer_tail_offset(const struct source *source);
