/* Chooses a source's type, opens it step by step, and makes a backend of the parts. */
#include "server/backend/backend.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/pages.h"
#include "common/base/quantity.h"
#include "server/backend/cache.h"
#include "server/backend/disk.h"
#include "server/backend/file.h"
#include "server/backend/format.h"
#include "server/backend/lock.h"
#include "server/backend/mapping.h"
#include "server/backend/pinning.h"
#include "server/backend/place.h"
#include "server/backend/range_lock.h"
#include "server/backend/size.h"
#include "server/backend/sync.h"
#include "server/backend/transfer.h"
#include "server/backend/watch.h"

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
	/* Nor does an open by another program, in the moment for which we hold a lease. */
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
