/* Opens and closes a store. backing.h lists the parts. */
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
#include "server/backend/backing.h"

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

static int bypass_cache(struct backing *backing, struct error *error)
{
	struct store *store = &backing->store;

	if (backing->medium == MEDIUM_FILE)
		store->block_bytes = direct_alignment(backing->fd);
	if (store->block_bytes == 0 || store->block_bytes > BOUNCE_BYTES ||
	    !add_open_flag(backing->fd, O_DIRECT))
		return error_set(error, -EINVAL,
				 "it does not support O_DIRECT; use --cache writeback");
	store->is_direct = true;
	backing->bounce_buffers = pages_map((size_t)HELPER_SLOTS * BOUNCE_BYTES);
	if (backing->bounce_buffers == NULL)
		return error_set(error, -ENOMEM, "out of memory; free some, or raise 'ulimit -v'");
	if (backing->medium == MEDIUM_FILE && !store->is_read_only) {
		backing->tail_fd = source_reopen(backing->fd, O_RDWR);
		if (backing->tail_fd < 0)
			return error_set(error, backing->tail_fd,
					 "it cannot be opened a second time; check 'ulimit -n'");
	}
	return 0;
}

static int choose_cache(struct backing *backing, enum store_cache cache, struct error *error)
{
	int block_bytes = SECTOR_BYTES;

	if (backing->medium == MEDIUM_DEVICE) {
		ioctl(backing->fd, BLKSSZGET, &block_bytes);
		if (cache == STORE_CACHE_DEFAULT && !backing_may_be_pinned(backing))
			cache = STORE_CACHE_NONE;
	}
	backing->store.block_bytes = (uint32_t)block_bytes;
	if (cache != STORE_CACHE_NONE)
		return 0;
	if (!backing_is_in_memory(backing))
		return bypass_cache(backing, error);
	log_warning("%s is in memory, so there is no cache to bypass; leave out --cache none",
		    backing->name);
	return 0;
}

/* A buffered read starts on the loop's thread, where it must not wait for metadata. */
static void spare_reads_the_metadata(const struct backing *backing)
{
	add_open_flag(backing->fd, O_NOATIME); /* only the owner may */
	if (backing->file_system == EXT4_SUPER_MAGIC)
		ioctl(backing->fd, EXT4_PRECACHE_EXTENTS);
}

/* Others, as on a network, may set the time later on. In memory, pinning the file can. */
static bool keeps_true_times(const struct backing *backing)
{
	return backing->file_system == EXT4_SUPER_MAGIC ||
	       backing->file_system == XFS_SUPER_MAGIC || backing->file_system == BTRFS_SUPER_MAGIC;
}

static struct store_stamp read_stamp(const struct backing *backing)
{
	struct stat status;

	if (!keeps_true_times(backing) || fstat(backing->fd, &status) != 0)
		return (struct store_stamp){0};
	return (struct store_stamp){(uint64_t)status.st_size,
				    (uint64_t)status.st_mtim.tv_sec * SECOND +
					    (uint64_t)status.st_mtim.tv_nsec};
}

static struct store_stamp durable_stamp(struct store *store)
{
	struct store_stamp stamp = read_stamp(backing_of(store));

	return stamp.modified != 0 && sync_with_times(store) == 0 ? stamp : (struct store_stamp){0};
}

static int set_up(struct backing *backing, const struct store_settings *settings,
		  struct error *error)
{
	if (settings->data_path == DATA_PATH_ONE_SIDED && settings->cache == STORE_CACHE_NONE)
		return error_set(error, -EINVAL,
				 "--data-path one-sided works on the page cache, which --cache "
				 "none bypasses; leave out one of them");

	int err = source_open(backing, settings, error);

	if (err == 0)
		err = window_open(backing, settings, error);
	if (err == 0)
		err = choose_cache(backing, settings->cache, error);
	if (err == 0)
		err = identity_find(backing, settings->id, error);
	if (err < 0)
		return err;
	spare_reads_the_metadata(backing);
	format_warn(backing);
	/* --id vouches for the contents, also of a copy. */
	if (settings->id == NULL)
		backing->store.first_stamp = read_stamp(backing);
	return 0;
}

static void store_close(struct store *store)
{
	struct backing *backing = backing_of(store);

	window_close(backing);
	pages_unmap(backing->bounce_buffers, (size_t)HELPER_SLOTS * BOUNCE_BYTES);
	fd_close(&backing->tail_fd);
	fd_close(&backing->fd);
	fd_close(&backing->pulse_fd);
	pthread_mutex_destroy(&backing->resize_lock);
	pthread_mutex_destroy(&backing->gate.lock);
	pthread_mutex_destroy(&backing->syncer.turn);
	pthread_mutex_destroy(&backing->syncer.lock);
	free(backing);
}

static const struct store_ops backing_ops = {
	.open_disk = store_disk_open,
	.close_disk = store_disk_close,
	.sync = sync_now,
	.check_size = size_check,
	.grow = size_grow,
	.durable_stamp = durable_stamp,
	.locate = place_locate,
	.close = store_close,
};

static struct backing *backing_create(const struct store_settings *settings)
{
	struct backing *backing = allocate(sizeof(*backing));

	backing->store.ops = &backing_ops;
	backing->store.is_read_only = settings->is_read_only;
	text_copy(backing->name, sizeof(backing->name), settings->source);
	backing->fd = backing->tail_fd = backing->pulse_fd = -1;
	backing->page_bytes = (size_t)sysconf(_SC_PAGESIZE);
	pthread_mutex_init(&backing->resize_lock, NULL);
	pthread_mutex_init(&backing->gate.lock, NULL);
	list_init(&backing->gate.payloads_awaiting_slot);
	list_init(&backing->gate.others_awaiting_slot);
	list_init(&backing->gate.awaiting_claim);
	list_init(&backing->gate.sharing);
	list_init(&backing->gate.excluding);
	pthread_mutex_init(&backing->syncer.turn, NULL);
	pthread_mutex_init(&backing->syncer.lock, NULL);
	list_init(&backing->syncer.waiting);
	return backing;
}

int store_open(const struct store_settings *settings, struct store **store, struct error *error)
{
	struct backing *backing = backing_create(settings);

	/* A write past 'ulimit -f' then fails with EFBIG, and does not end the program. */
	(void)signal(SIGXFSZ, SIG_IGN);

	int err = set_up(backing, settings, error);

	if (err == 0) {
		*store = &backing->store;
		return 0;
	}
	if (backing->store.was_created)
		unlink(backing->name);
	store_close(&backing->store);
	/* Cut, so that the longest path leaves room for the cause. */
	return error_prefix(error, err, "cannot export %.300s", settings->source);
}
