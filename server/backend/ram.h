/* Allocating a source that lives in RAM, without running the host out of memory. */
#pragma once

#include "server/backend/source.h"

/*
 * What can be taken without swapping, and within this process's control group. The kernel counts
 * the page cache in, even what is pinned of it.
 */
uint64_t ram_available_bytes(void);
/* Allocates every page of the first `size` bytes of a source in memory, extending it if need be. */
int ram_allocate(const struct source *source, uint64_t size, struct error *error);
uint64_t ram_missing_bytes(const struct source *source, uint64_t size);
