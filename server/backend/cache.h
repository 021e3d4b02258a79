/* Whether a source's I/O goes through the page cache, or around it with O_DIRECT. */
#pragma once

#include "server/backend/source.h"

/* After pinning_choose(). Sets the backend's is_direct and block_bytes. */
int cache_choose(struct source *source, enum backend_cache cache, struct error *error);
/* A buffered read starts on a loop's thread, where it must not wait for the file's metadata. */
void cache_preload_metadata(const struct source *source);
