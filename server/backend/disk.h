/* The disk interface over an open source. */
#pragma once

#include "server/backend/request.h"

/* `setup` has the loop and the shared parts. */
struct disk *source_disk_open(const struct source_disk *setup);
void source_disk_advise(struct disk *interface, const struct disk_hints *hints);
/* Blocks. With O_DIRECT, `bounce` is as in transfer.h. */
int source_perform(struct source *source, struct disk_op *op, uint8_t *bounce);
void source_disk_close(struct disk *interface);
