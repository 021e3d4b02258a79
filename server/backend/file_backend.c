/* Opens and closes a backend. backing.h lists the parts. */
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/pages.h"
#include "server/backend/file_backend.h"

#define EXT4_PRECACHE_EXTENTS _IO('f', 18)

enum {
	SECTOR_BYTES = 512,
	USUAL_BLOCK_BYTES = 4096,
};

static bool add_open_flag(int fd, int flag)
{
	return fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | flag) == 0;
}

/* 0 if the file says that it cannot do direct I/O. */
static uint32_t direct_alignment(int fd)
{
	struct statx status;

	if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) != 0 ||
	    !(status.stx_mask & STATX_DIOALIGN))
		return USUAL_BLOCK_BYTES;
	return status.stx_dio_offset_align;
}

static int bypass_cache(struct file_backend *file, struct error *error)
{
	struct backend *backend = &file->backend;

	if (file->kind == FILE_KIND_REGULAR)
		backend->block_bytes = direct_alignment(file->fd);
	if (backend->block_bytes == 0 || backend->block_bytes > BOUNCE_BYTES ||
	    !add_open_flag(file->fd, O_DIRECT))
		return error_set(error, -EINVAL,
				 "it does not support O_DIRECT; use --cache writeback");
	backend->is_direct = true;
	file->bounce_buffers = pages_map((size_t)POOL_SLOTS * BOUNCE_BYTES);
	if (file->bounce_buffers == NULL)
		return error_set(error, -ENOMEM, "out of memory; free some, or raise 'ulimit -v'");
	if (file->kind == FILE_KIND_REGULAR && !backend->is_read_only) {
		file->tail_fd = source_reopen(file->fd, O_RDWR);
		if (file->tail_fd < 0)
			return error_set(error, file->tail_fd,
					 "it cannot be opened a second time; check 'ulimit -n'");
	}
	return 0;
}

static int choose_cache(struct file_backend *file, enum backend_cache cache, struct error *error)
{
	int block_bytes = SECTOR_BYTES;

	if (file->kind == FILE_KIND_DEVICE) {
		ioctl(file->fd, BLKSSZGET, &block_bytes);
		if (cache == BACKEND_CACHE_DEFAULT && !file_may_be_pinned(file))
			cache = BACKEND_CACHE_NONE;
	}
	file->backend.block_bytes = (uint32_t)block_bytes;
	if (cache != BACKEND_CACHE_NONE)
		return 0;
	if (!file_is_in_memory(file))
		return bypass_cache(file, error);
	log_warning("%s is in memory, so there is no cache to bypass; leave out --cache none",
		    file->name);
	return 0;
}

/* A buffered read starts on the loop's thread, where it must not wait for metadata. */
static void spare_reads_the_metadata(const struct file_backend *file)
{
	add_open_flag(file->fd, O_NOATIME); /* only the owner may */
	if (file->file_system == EXT4_SUPER_MAGIC)
		ioctl(file->fd, EXT4_PRECACHE_EXTENTS);
}

/* Others, as on a network, may set the time later on. In memory, pinning the file can. */
static bool keeps_true_times(const struct file_backend *file)
{
	return file->file_system == EXT4_SUPER_MAGIC || file->file_system == XFS_SUPER_MAGIC ||
	       file->file_system == BTRFS_SUPER_MAGIC;
}

static struct backend_stamp read_stamp(const struct file_backend *file)
{
	struct stat status;

	if (!keeps_true_times(file) || fstat(file->fd, &status) != 0)
		return (struct backend_stamp){0};
	return (struct backend_stamp){(uint64_t)status.st_size,
				      (uint64_t)status.st_mtim.tv_sec * SECOND +
					      (uint64_t)status.st_mtim.tv_nsec};
}

static struct backend_stamp durable_stamp(struct backend *backend)
{
	struct backend_stamp stamp = read_stamp(file_backend_of(backend));

	return stamp.modified != 0 && sync_with_times(backend) == 0 ? stamp
								    : (struct backend_stamp){0};
}

static int set_up(struct file_backend *file, const struct backend_settings *settings,
		  struct error *error)
{
	if (settings->data_path == DATA_PATH_ONE_SIDED && settings->cache == BACKEND_CACHE_NONE)
		return error_set(error, -EINVAL,
				 "--data-path one-sided works on the page cache, which --cache "
				 "none bypasses; leave out one of them");

	int err = source_open(file, settings, error);

	if (err == 0)
		err = window_open(file, settings, error);
	if (err == 0)
		err = choose_cache(file, settings->cache, error);
	if (err == 0)
		err = identity_find(file, settings->id, error);
	if (err < 0)
		return err;
	spare_reads_the_metadata(file);
	format_warn(file);
	/* --id vouches for the contents, also of a copy. */
	if (settings->id == NULL)
		file->backend.first_stamp = read_stamp(file);
	return 0;
}

static void backend_close(struct backend *backend)
{
	struct file_backend *file = file_backend_of(backend);

	window_close(file);
	pages_unmap(file->bounce_buffers, (size_t)POOL_SLOTS * BOUNCE_BYTES);
	fd_close(&file->tail_fd);
	fd_close(&file->fd);
	fd_close(&file->pulse_fd);
	pthread_mutex_destroy(&file->resize_lock);
	pthread_mutex_destroy(&file->range_lock.lock);
	pthread_mutex_destroy(&file->syncer.turn);
	pthread_mutex_destroy(&file->syncer.lock);
	free(file);
}

static const struct backend_ops file_backend_ops = {
	.open_disk = file_disk_open,
	.close_disk = file_disk_close,
	.sync = sync_now,
	.check_size = size_check,
	.grow = size_grow,
	.durable_stamp = durable_stamp,
	.locate = place_locate,
	.close = backend_close,
};

static struct file_backend *file_backend_create(const struct backend_settings *settings)
{
	struct file_backend *file = allocate(sizeof(*file));

	file->backend.ops = &file_backend_ops;
	file->backend.is_read_only = settings->is_read_only;
	text_copy(file->name, sizeof(file->name), settings->source);
	file->fd = file->tail_fd = file->pulse_fd = -1;
	file->page_bytes = (size_t)sysconf(_SC_PAGESIZE);
	pthread_mutex_init(&file->resize_lock, NULL);
	pthread_mutex_init(&file->range_lock.lock, NULL);
	list_init(&file->range_lock.payloads_awaiting_slot);
	list_init(&file->range_lock.others_awaiting_slot);
	list_init(&file->range_lock.awaiting_range);
	list_init(&file->range_lock.sharing);
	list_init(&file->range_lock.excluding);
	pthread_mutex_init(&file->syncer.turn, NULL);
	pthread_mutex_init(&file->syncer.lock, NULL);
	list_init(&file->syncer.waiting);
	return file;
}

int backend_open(const struct backend_settings *settings, struct backend **backend,
		 struct error *error)
{
	struct file_backend *file = file_backend_create(settings);

	/* A write past 'ulimit -f' then fails with EFBIG, and does not end the program. */
	(void)signal(SIGXFSZ, SIG_IGN);

	int err = set_up(file, settings, error);

	if (err == 0) {
		*backend = &file->backend;
		return 0;
	}
	if (file->backend.was_created)
		unlink(file->name);
	backend_close(&file->backend);
	/* Cut, so that the longest path leaves room for the cause. */
	return error_prefix(error, err, "cannot export %.300s", settings->source);
}
