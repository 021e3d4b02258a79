#include "common/base/arena.h"

#include <stdlib.h>

enum {
	WORD_BITS = 64
};

static size_t pages_for(size_t size)
{
	return round_up(size, ARENA_PAGE_BYTES) / ARENA_PAGE_BYTES;
}

void arena_init(struct arena *arena, size_t size)
{
	arena->page_count = size / ARENA_PAGE_BYTES;
	arena->used = allocate(round_up(arena->page_count, WORD_BITS) / 8);
}

void arena_destroy(struct arena *arena)
{
	free(arena->used);
	*arena = (struct arena){0};
}

/* The first page in [page, end) that is used, or that is free; `end` if there is none. */
static size_t find_page(const struct arena *arena, size_t page, size_t end, bool is_used)
{
	for (; page < end; page = round_down(page, WORD_BITS) + WORD_BITS) {
		uint64_t word = arena->used[page / WORD_BITS];
		uint64_t matches = (is_used ? word : ~word) >> page % WORD_BITS;

		if (matches != 0)
			return min_u64(page + (size_t)__builtin_ctzll(matches), end);
	}
	return end;
}

static void flip_pages(struct arena *arena, size_t page, size_t end)
{
	while (page < end) {
		size_t count = min_u64(end - page, WORD_BITS - page % WORD_BITS);

		arena->used[page / WORD_BITS] ^= UINT64_MAX >> (WORD_BITS - count)
								       << page % WORD_BITS;
		page += count;
	}
}

bool arena_take(struct arena *arena, size_t size, size_t *offset)
{
	size_t count = pages_for(size);
	size_t first, end = 0;

	assert(count > 0);
	do {
		first = find_page(arena, end, arena->page_count, false);
		if (count > arena->page_count - first)
			return false;
		end = find_page(arena, first, first + count, true);
	} while (end < first + count);
	flip_pages(arena, first, end);
	*offset = first * ARENA_PAGE_BYTES;
	return true;
}

void arena_give_back(struct arena *arena, size_t offset, size_t size)
{
	size_t first = offset / ARENA_PAGE_BYTES;
	size_t end = first + pages_for(size);

	assert(end <= arena->page_count && find_page(arena, first, end, false) == end);
	flip_pages(arena, first, end);
}
