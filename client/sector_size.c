#include "client/sector_size.h"

#include "common/base/log.h"
#include "common/base/quantity.h"

static int parse_sector_size(const struct option_spec *spec, const char *text, void *field,
			     struct error *error)
{
	uint64_t bytes;

	if (size_parse(text, &bytes, error) < 0 || bytes < SECTOR_SIZE_DEFAULT ||
	    bytes > SECTOR_SIZE_MAX || __builtin_popcountll(bytes) != 1)
		return error_set(error, -EINVAL,
				 "'%s' is not a sector size; give 512, 1024, 2048 or 4096", text);
	*(uint32_t *)field = (uint32_t)bytes;
	return 0;
}

const struct option_spec sector_size_options[] = {
	{"sector-size", "BYTES", "the block device's logical block size (default: 512)",
	 parse_sector_size, .offset = 0},
	{0},
};

void sector_size_check(const struct volume *volume, uint32_t sector_bytes)
{
	uint32_t source_bytes = volume->limits.logical_block_size;

	if (source_bytes == 0 || source_bytes == sector_bytes)
		return;
	if (source_bytes > SECTOR_SIZE_MAX)
		log_warning(
			"%s has %u-byte sectors on the server, more than a device here can have, "
			"so a partition table made there is misread; partition it from here",
			volume->name, source_bytes);
	else
		log_warning("%s has %u-byte sectors on the server but %u-byte sectors here, so a "
			    "partition table made there is misread; give --sector-size %u, unless "
			    "its contents were made with %u-byte sectors",
			    volume->name, source_bytes, sector_bytes, source_bytes, sector_bytes);
}
