/*
 * The sector size that a block device shows. A partition table counts in sectors, and a file system
 * may have blocks as small as one, so it must be the size that the contents were made with.
 */
#pragma once

#include "client/session/volume.h"
#include "common/state/store.h"

enum {
	SECTOR_SIZE_DEFAULT = 512,
	SECTOR_SIZE_MAX = 4096,
};

static inline bool sector_size_is_valid(uint64_t bytes)
{
	return bytes >= SECTOR_SIZE_DEFAULT && bytes <= SECTOR_SIZE_MAX &&
	       __builtin_popcountll(bytes) == 1;
}

struct sector_choice {
	uint32_t bytes;
	bool has_partitions; /* so another size would misplace them */
};

/* Whether the server's disk has larger sectors than the default. */
bool sectors_are_large(const struct volume *volume);

/*
 * Blocks, and reads through the first queue's pool, so no front end may be serving yet. Takes the
 * size that the contents show, or else the server's. Fails with -EMEDIUMTYPE if they may have been
 * made for another; `choice` then has the server's.
 */
int sectors_choose(struct volume *volume, const struct state_store *store,
		   struct sector_choice *choice, struct error *error);

/* Blocks. Saves the size of a device, for contents that will not show it. */
void sectors_remember(const struct volume *volume, const struct state_store *store, uint32_t bytes);
