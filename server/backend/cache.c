#include "server/backend/cache.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "common/base/log.h"
#include "server/backend/path.h"
#include "server/backend/sysfs.h"
#include "server/backend/transfer.h"

#define EXT4_PRECACHE_EXTENTS _IO('f', 18)
/* Headers before Linux 6.1 lack this and its field, though the running kernel may have them. */
#ifndef STATX_DIOALIGN
#define STATX_DIOALIGN 0x2000U
#endif

enum {
	SECTOR_BYTES = 512,
	USUAL_BLOCK_BYTES = 4096,
	STX_DIO_OFFSET_ALIGN_OFFSET = 0x9c,
	PART_BYTES_MIN = 64 * 1024,
};

static bool add_open_flag(int fd, int flag)
{
	return fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | flag) == 0;
}

/* 0 if the file says that it cannot do direct I/O. */
static uint32_t direct_alignment(int fd)
{
	struct statx status;
	uint32_t alignment;

	if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) != 0 ||
	    !(status.stx_mask & STATX_DIOALIGN))
		return USUAL_BLOCK_BYTES;
	memcpy(&alignment, (uint8_t *)&status + STX_DIO_OFFSET_ALIGN_OFFSET, sizeof(alignment));
	return alignment;
}

static void examine_disk(struct source *source)
{
	bool is_device = source->kind == SOURCE_DEVICE;
	struct stat status = {0};

	fstat(source->fd, &status);

	struct sysfs_directory sysfs =
		sysfs_directory_of(is_device ? status.st_rdev : status.st_dev);
	bool is_write_through = sysfs_is_write_through(sysfs.path);
	uint64_t largest = sysfs_queue_number(sysfs.path, "max_sectors_kb") * (uint64_t)KIB;
	bool passes_fua = is_device || source->file_system == EXT4_SUPER_MAGIC ||
			  source->file_system == XFS_SUPER_MAGIC;

	source->has_no_cache = is_device && is_write_through;
	/* Where the kernel would make each FUA a flush, one sync for many writes is cheaper. */
	source->has_cheap_fua =
		passes_fua && (is_write_through || sysfs_queue_number(sysfs.path, "fua") == 1);
	if (largest >= PART_BYTES_MIN && largest <= UINT32_MAX)
		source->part_bytes = (uint32_t)round_down(
			largest, max_u64(source->page_bytes, source->backend.block_bytes));
}

static int bypass_cache(struct source *source, struct error *error)
{
	struct backend *backend = &source->backend;

	if (source->kind == SOURCE_FILE)
		backend->block_bytes = direct_alignment(source->fd);
	if (backend->block_bytes == 0 || backend->block_bytes > BOUNCE_BYTES ||
	    !add_open_flag(source->fd, O_DIRECT))
		return error_set(error, -EINVAL,
				 "it does not support O_DIRECT; use --cache writeback");
	backend->is_direct = true;
	examine_disk(source);
	if (source->kind == SOURCE_FILE && !backend->is_read_only) {
		source->tail_fd = fd_reopen(source->fd, O_RDWR);
		if (source->tail_fd < 0)
			return error_set(error, source->tail_fd,
					 "it cannot be opened a second time; check 'ulimit -n'");
	}
	return 0;
}

int cache_choose(struct source *source, enum backend_cache cache, struct error *error)
{
	int block_bytes = SECTOR_BYTES;

	if (source->kind == SOURCE_DEVICE) {
		ioctl(source->fd, BLKSSZGET, &block_bytes);
		if (cache == BACKEND_CACHE_DEFAULT && source->backend.pinning.mode == PIN_NOTHING)
			cache = BACKEND_CACHE_NONE;
	}
	source->backend.block_bytes = (uint32_t)block_bytes;
	if (cache != BACKEND_CACHE_NONE)
		return 0;
	if (!source_is_in_memory(source))
		return bypass_cache(source, error);
	log_warning("%s is in memory, so there is no cache to bypass; leave out --cache none",
		    source->name);
	return 0;
}

void cache_preload_metadata(const struct source *source)
{
	add_open_flag(source->fd, O_NOATIME); /* only the owner may */
	if (source->file_system == EXT4_SUPER_MAGIC)
		ioctl(source->fd, EXT4_PRECACHE_EXTENTS);
}
