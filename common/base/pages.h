/* Memory for payloads: zeroed, page-aligned, and left out of core dumps and children. */
#pragma once

#include "common/base/util.h"

#define HUGE_PAGE_BYTES (2 * MIB)

/* These return NULL if there is no memory or no address space. */

void *pages_map(size_t size);
/*
 * For memory whose address a peer will be told. The address is a random multiple of `alignment`,
 * chosen apart from the kernel's own choices, so it says nothing about where the program lies.
 * It asks for transparent huge pages, of which a card has fewer to look up.
 */
void *pages_map_at_random(size_t size, size_t alignment);
/* Like pages_map_at_random(), but only reserves the address space, for a later mmap(). */
void *pages_reserve_at_random(size_t size, size_t alignment);

/* For state that must not be used after a fork: the child finds it all zeroes. */
void *pages_map_wiped_on_fork(size_t size);

void pages_unmap(void *pages, size_t size);
