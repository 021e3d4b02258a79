/* Growth, and noticing a shrink. */
#pragma once

#include "server/backend/source.h"

/* Sets the fatal error if the source has shrunk. It never waits for a disk or a network. */
void size_detect_shrink(struct source *source);
/* These block. The first adopts the size of a source that has grown. */
void size_check(struct backend *backend);
int size_grow(struct source *source, uint64_t size, struct error *error);

/* While the canary is set, a shrink shows even if the file has grown again since. */
int size_set_canary(struct source *source, struct error *error);
void size_clear_canary(struct source *source);
void size_free_canary(struct source *source);
