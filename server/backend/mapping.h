/* Shows a source in memory. One that has no write(), or no need of it, is kept mapped whole. */
#pragma once

#include "server/backend/source.h"

/* Maps a range over reserved address space at `start`, which is NULL if none could be had. */
int mapping_show(const struct source *source, void *start, uint64_t offset, size_t length,
		 bool is_writable, struct error *error);

/* These are for the whole mapping, and succeed for a source that needs none. */
int mapping_open(struct source *source, struct error *error);
int mapping_check_room(const struct source *source, uint64_t size, struct error *error);
int mapping_extend(struct source *source, uint64_t size, struct error *error);
void mapping_close(struct source *source);
