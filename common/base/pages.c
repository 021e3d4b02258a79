#include "common/base/pages.h"

#include <sys/mman.h>

#include "common/base/random.h"

/* The kernel puts the program, its heap and its libraries above this, on x86-64 and arm64. */
#define RANDOM_ADDRESS_END ((uint64_t)1 << 46)

enum {
	TRIES_PER_RANGE = 16
};

static void *map(uintptr_t hint, size_t size, int protection)
{
	void *pages = mmap((void *)hint, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (pages == MAP_FAILED)
		return NULL;
	madvise(pages, size, MADV_DONTDUMP);
	madvise(pages, size, MADV_DONTFORK);
	return pages;
}

/*
 * Tries the upper half of ever smaller ranges, since some address spaces end sooner. An address far
 * above 0 also means that an offset, sent in its place by mistake, misses the memory.
 */
static void *map_at_random(size_t size, size_t alignment, int protection)
{
	for (uint64_t half = min_u64(RANDOM_ADDRESS_END, SIZE_MAX / 2 + 1) / 2; half >= alignment;
	     half /= 2) {
		for (int i = 0; i < TRIES_PER_RANGE; i++) {
			uintptr_t hint = round_down(half + random_u64() % half, alignment);
			void *pages = map(hint, size, protection);

			if (pages == NULL || (uintptr_t)pages == hint)
				return pages;
			munmap(pages, size);
		}
	}
	return NULL;
}

void *pages_map(size_t size)
{
	return map(0, size, PROT_READ | PROT_WRITE);
}

void *pages_map_at_random(size_t size, size_t alignment)
{
	void *pages = map_at_random(size, alignment, PROT_READ | PROT_WRITE);

	if (pages != NULL)
		madvise(pages, size, MADV_HUGEPAGE);
	return pages;
}

void *pages_reserve_at_random(size_t size, size_t alignment)
{
	return map_at_random(size, alignment, PROT_NONE);
}

void *pages_map_wiped_on_fork(size_t size)
{
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (pages == MAP_FAILED)
		return NULL;
	madvise(pages, size, MADV_WIPEONFORK);
	return pages;
}

void pages_unmap(void *pages, size_t size)
{
	if (pages != NULL)
		munmap(pages, size);
}
