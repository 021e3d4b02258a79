/* A page allocator that deals in offsets, so the memory may be the peer's. Not thread-safe. */
#pragma once

#include "common/base/util.h"

enum {
	ARENA_PAGE_BYTES = 4096
};

struct arena {
	uint64_t *used; /* a bit for each page */
	size_t page_count;
};

void arena_init(struct arena *arena, size_t size);
void arena_destroy(struct arena *arena);

/* Finds the lowest free, page-aligned run of `size` bytes (not 0). False if there is none now. */
bool arena_take(struct arena *arena, size_t size, size_t *offset);
void arena_give_back(struct arena *arena, size_t offset, size_t size);
