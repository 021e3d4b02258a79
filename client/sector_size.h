/* --sector-size: the logical block size that a block device shows. */
#pragma once

#include "client/session/volume.h"
#include "common/cli/options.h"

enum {
	SECTOR_SIZE_DEFAULT = 512,
	SECTOR_SIZE_MAX = 4096,
};

/* Its settings are one uint32_t, which stays 0 if the flag is not given. */
extern const struct option_spec sector_size_options[];

/* Warns if the export's disk has other sectors. */
void sector_size_check(const struct volume *volume, uint32_t sector_bytes);
