/* Chooses a source's type, opens it step by step, and makes a backend of the parts. */
#include "server/backend/backend.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/pages.h"
#include "common/base/quantity.h"
#include "server/backend/request.h"
#include "server/backend/source.h"

/* Whether a source's I/O goes through the page cache, or around it with O_DIRECT. */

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

/* After pinning_choose(). Sets the backend's is_direct and block_bytes. */
static int cache_choose(struct source *source, enum backend_cache cache, struct error *error)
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

/* A buffered read starts on a loop's thread, where it must not wait for the file's metadata. */
static void cache_preload_metadata(const struct source *source)
{
	add_open_flag(source->fd, O_NOATIME); /* only the owner may */
	if (source->file_system == EXT4_SUPER_MAGIC)
		ioctl(source->fd, EXT4_PRECACHE_EXTENTS);
}

/* Knows other programs' image formats by their headers. We would serve those bytes as they are. */

static const struct {
	const char *name, *magic;
	int offset; /* from the end, if negative */
} formats[] = {
	{"qcow2", "QFI\xfb", 0},
	{"VMDK", "KDMV", 0},
	{"VMDK", "COWD", 0},
	{"VMDK", "# Disk DescriptorFile", 0},
	{"VHDX", "vhdxfile", 0},
	{"VDI", "\x7f\x10\xda\xbe", 64},
	{"VHD", "conectix", 0},
	{"VHD", "conectix", -512}, /* one of fixed size has only a footer */
	{"Parallels", "WithoutFreeSpace", 0},
	{"Parallels", "WithouFreSpacExt", 0},
};

/* The format's name, or NULL. */
static const char *format_find(const struct source *source, uint8_t *bounce)
{
	uint64_t size = atomic_load(&source->backend.size);

	for (size_t i = 0; i < ARRAY_LENGTH(formats) && source->kind != SOURCE_MEMORY; i++) {
		uint64_t offset = (formats[i].offset < 0 ? size : 0) + (uint64_t)formats[i].offset;
		size_t length = strlen(formats[i].magic);
		uint8_t found[32];

		/* A failed read is not reported here: a client that reads there gets the error. */
		if (offset < size && length <= size - offset &&
		    transfer_read(source, found, offset, length, bounce) == 0 &&
		    memcmp(found, formats[i].magic, length) == 0)
			return formats[i].name;
	}
	return NULL;
}

#define BOUNCE_POOL_BYTES ((size_t)POOL_SLOTS * BOUNCE_BYTES)

/* A source, with what its disks share. */
struct source_backend {
	struct source source;
	struct range_lock range_lock;
	struct syncer syncer;
	uint8_t *bounce_buffers;
};

/* The first that matches is the one. The last takes all the rest, and explains what is no file. */
static const struct source_type *const source_types[] = {
	&memory_source_type,
	&device_source_type,
	&file_source_type,
};

static const struct source_type *type_of(const char *text)
{
	size_t index = 0;

	while (index + 1 < ARRAY_LENGTH(source_types) && !source_types[index]->matches(text))
		index++;
	return source_types[index];
}

static struct source_backend *whole_of(struct backend *backend)
{
	return container_of(backend, struct source_backend, source.backend);
}

/* The operations. */

static struct disk *open_disk(struct backend *backend, struct loop *loop)
{
	struct source_backend *whole = whole_of(backend);

	return source_disk_open(&(struct source_disk){
		.source = &whole->source,
		.range_lock = &whole->range_lock,
		.syncer = &whole->syncer,
		.bounce_buffers = whole->bounce_buffers,
		.loop = loop,
	});
}

static int sync_backend(struct backend *backend)
{
	return sync_now(&whole_of(backend)->syncer);
}

static int grow(struct backend *backend, uint64_t size, struct error *error)
{
	int err = size_grow(source_of(backend), size, error);

	if (err == 0 && sync_backend(backend) < 0)
		err = error_set(error, -EIO, "it cannot be synced; see the server's log");
	if (err < 0)
		return error_prefix(error, err, "cannot resize %s to %s", source_of(backend)->name,
				    size_text(size).text);
	return 0;
}

static struct backend_space measure_space(struct backend *backend)
{
	const struct source *source = source_of(backend);

	return source->type->measure_space != NULL ? source->type->measure_space(source)
						   : (struct backend_space){0};
}

static int perform(struct backend *backend, struct disk_op *op)
{
	uint8_t *bounce = backend->is_direct ? pages_map(BOUNCE_BYTES) : NULL;
	int err = backend->is_direct && bounce == NULL
			  ? -ENOMEM
			  : source_perform(source_of(backend), op, bounce);

	pages_unmap(bounce, BOUNCE_BYTES);
	return err;
}

static const char *find_format(struct backend *backend)
{
	return format_find(source_of(backend), whole_of(backend)->bounce_buffers);
}

static void drop_cache(struct backend *backend)
{
	posix_fadvise(source_of(backend)->fd, 0, 0, POSIX_FADV_DONTNEED);
}

static void close_backend(struct backend *backend)
{
	struct source_backend *whole = whole_of(backend);
	struct source *source = &whole->source;

	mapping_close(source);
	size_free_canary(source);
	pages_unmap(whole->bounce_buffers, BOUNCE_POOL_BYTES);
	fd_close(&source->tail_fd);
	lock_close_source(source);
	pthread_mutex_destroy(&source->resize_lock);
	range_lock_destroy(&whole->range_lock);
	syncer_destroy(&whole->syncer);
	free(whole);
}

static const struct backend_ops source_backend_ops = {
	.open_disk = open_disk,
	.close_disk = source_disk_close,
	.advise_disk = source_disk_advise,
	.sync = sync_backend,
	.check_size = size_check,
	.grow = grow,
	.locate = place_locate,
	.rescue = place_rescue,
	.find_format = find_format,
	.drop_cache = drop_cache,
	.measure_space = measure_space,
	.perform = perform,
	.publish = file_publish,
	.close = close_backend,
	.watch = watch_source,
	.unwatch = unwatch_source,
	.may_have_been_opened = source_may_have_been_opened,
	.begin_pins = pinning_begin,
	.end_pins = pinning_end,
	.map_part = pinning_map_part,
	.unmap_part = pinning_unmap_part,
};

/* Opening. */

static struct source_backend *create(const struct backend_settings *settings)
{
	struct source_backend *whole = allocate(sizeof(*whole));
	struct source *source = &whole->source;

	source->backend.ops = &source_backend_ops;
	source->backend.is_read_only = settings->is_read_only;
	source->type = type_of(settings->source);
	text_copy(source->name, sizeof(source->name), settings->source);
	source->fd = source->tail_fd = -1;
	source->page_bytes = (size_t)sysconf(_SC_PAGESIZE);
	pthread_mutex_init(&source->resize_lock, NULL);
	range_lock_init(&whole->range_lock);
	syncer_init(&whole->syncer, source);
	return whole;
}

static int open_source(struct source *source, const struct backend_settings *settings,
		       struct error *error)
{
	if (settings->data_path == DATA_PATH_ONE_SIDED && settings->cache == BACKEND_CACHE_NONE)
		return error_set(error, -EINVAL,
				 "--data-path one-sided works on the page cache, which --cache "
				 "none bypasses; leave out one of them");

	int err = source->type->open(source, settings, error);

	if (err == 0 && settings->size > 0 && settings->size != source->backend.size &&
	    !settings->is_draft)
		log_warning("%s keeps its size of %s, since --size only creates a missing file; "
			    "to grow it, use 'rdma-nbd-server resize'",
			    source->name, size_text(source->backend.size).text);
	return err;
}

static int map_bounce_buffers(struct source_backend *whole, struct error *error)
{
	whole->bounce_buffers = pages_map(BOUNCE_POOL_BYTES);
	if (whole->bounce_buffers == NULL)
		return error_set(error, -ENOMEM, "out of memory; free some, or raise 'ulimit -v'");
	return 0;
}

static int set_up(struct source_backend *whole, const struct backend_settings *settings,
		  struct error *error)
{
	struct source *source = &whole->source;
	int err = open_source(source, settings, error);

	if (err == 0)
		err = mapping_open(source, error);
	if (err == 0)
		err = pinning_choose(source, settings, error);
	if (err == 0)
		err = cache_choose(source, settings->cache, error);
	if (err == 0 && source->backend.is_direct)
		err = map_bounce_buffers(whole, error);
	if (err == 0)
		err = source->type->identify(source, settings->id, error);
	if (err < 0)
		return err;
	source->backend.is_device = source->kind == SOURCE_DEVICE;
	source->backend.can_stall = !source_is_in_memory(source);
	cache_preload_metadata(source);
	return 0;
}

int backend_open(const struct backend_settings *settings, struct backend **backend,
		 struct error *error)
{
	struct source_backend *whole = create(settings);
	struct source *source = &whole->source;

	/* A write past 'ulimit -f' then fails with EFBIG, and does not end the program. */
	(void)signal(SIGXFSZ, SIG_IGN);
	/* SIGIO comes if another program opens the file while we briefly hold a lease on it. */
	(void)signal(SIGIO, SIG_IGN);

	int err = set_up(whole, settings, error);

	if (err == 0) {
		*backend = &source->backend;
		return 0;
	}
	if (source->backend.was_created)
		unlink(source->name);
	close_backend(&source->backend);
	/* Cut, so that the longest path leaves room for the cause. */
	return error_prefix(error, err, "cannot export %.300s", settings->source);
}

int source_check(const struct backend_settings *settings, struct error *error)
{
	return type_of(settings->source)->check(settings, error);
}
