/* The commands that move no payload: trim, zero, cache and extents. All of them block. */
#pragma once

#include "server/backend/source.h"

/* `bounce` is as for transfer_write(). */
int space_trim(const struct source *source, const struct disk_op *op);
int space_zero(const struct source *source, const struct disk_op *op, uint8_t *bounce);
int space_cache(const struct source *source, const struct disk_op *op);
int space_extents(struct source *source, struct disk_op *op);
