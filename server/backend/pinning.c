/* What of a source may be pinned, and for how long. */
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/pages.h"
#include "common/base/quantity.h"
#include "server/backend/source.h"

/* Notices that another program opens a source. */

/* One for the process, since a user may have only 128, and systemd needs some of root's. */
static struct {
	int fd; /* or the negative errno of why there is none */
	struct watch readable;
	struct list sources;
	atomic_bool is_reading; /* an event may have left the queue, and not yet set its flag */
} inotify;

/* Two read-only exports of one file have the same descriptor. */
static void deliver(const struct inotify_event *event)
{
	list_for_each(source, &inotify.sources, struct source, watch.node) {
		struct source_watch *watch = &source->watch;

		if (watch->descriptor != event->wd && !(event->mask & IN_Q_OVERFLOW))
			continue;
		if (event->mask & IN_OPEN)
			watch->open_count++;
		if ((event->mask & IN_CLOSE) && watch->open_count > 0)
			watch->open_count--;
		if (watch->opened != NULL) {
			atomic_store(&source->backend.was_opened, true);
			loop_defer(inotify.readable.loop, watch->opened);
		}
	}
}

static void on_readable(struct watch *watch, unsigned events)
{
	/* The events of a file have no name, so they are all of one size. */
	struct inotify_event batch[64];

	atomic_store(&inotify.is_reading, true);
	for (ssize_t size; (size = read(inotify.fd, batch, sizeof(batch))) > 0;)
		for (size_t i = 0; i < (size_t)size / sizeof(*batch); i++)
			deliver(&batch[i]);
	atomic_store(&inotify.is_reading, false);
}

bool source_may_have_been_opened(struct backend *backend)
{
	int queued_bytes = 0;

	if (source_of(backend)->kind == SOURCE_MEMORY)
		return false;
	return ioctl(inotify.fd, FIONREAD, &queued_bytes) != 0 || queued_bytes > 0 ||
	       atomic_load(&inotify.is_reading) || atomic_load(&backend->was_opened);
}

static uint32_t events_of(const struct source *source)
{
	/* truncate(2) opens nothing. Its event is of use only where our own writes raise none. */
	bool writes_silently = source->backend.is_read_only || source->kind == SOURCE_HUGETLBFS;

	return IN_OPEN | (writes_silently ? IN_MODIFY : 0) |
	       (source->kind == SOURCE_DEVICE ? IN_CLOSE : 0);
}

static void open_inotify(void)
{
	int fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);

	inotify.fd = fd >= 0 ? fd : -errno;
	inotify.readable.ready = on_readable;
	list_init(&inotify.sources);
}

static int explain_failure(int err, struct error *error)
{
	return error_set(error, err,
			 "it cannot be watched for other programs (%s); raise 'ulimit -n' and the "
			 "limits in /proc/sys/fs/inotify",
			 strerror(-err));
}

/* From any thread, when the source is opened. The rest are the operations of backend.h. */
static int watch_prepare(const struct source *source, struct error *error)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (source->kind == SOURCE_MEMORY)
		return 0;
	pthread_once(&once, open_inotify);
	return inotify.fd < 0 ? explain_failure(inotify.fd, error) : 0;
}

static int add_watch(struct source *source, struct error *error)
{
	char path[32];

	text_format(path, sizeof(path), "/proc/self/fd/%d", source->fd);
	source->watch.descriptor = inotify_add_watch(inotify.fd, path, events_of(source));
	if (source->watch.descriptor < 0)
		return explain_failure(-errno, error);
	list_append(&inotify.sources, &source->watch.node);
	return 0;
}

int watch_source(struct backend *backend, struct loop *loop, struct task *opened,
		 struct error *error)
{
	struct source *source = source_of(backend);

	if (source->kind == SOURCE_MEMORY)
		return 0;

	int err = list_is_linked(&source->watch.node) ? 0 : add_watch(source, error);

	if (err < 0)
		return err;
	if (inotify.readable.loop == NULL)
		watch_start(&inotify.readable, loop, inotify.fd, POLLIN);
	source->watch.opened = opened;
	return 0;
}

/* A device stays watched, since only its events tell whether another program has it open. */
void unwatch_source(struct backend *backend, bool is_last)
{
	struct source_watch *watch = &source_of(backend)->watch;
	bool is_shared = false;

	watch->opened = NULL;
	atomic_store(&backend->was_opened, false);
	if (!list_is_linked(&watch->node) ||
	    (source_of(backend)->kind == SOURCE_DEVICE && !is_last))
		return;
	list_remove(&watch->node);
	list_for_each(other, &inotify.sources, struct source, watch.node)
		is_shared |= other->watch.descriptor == watch->descriptor;
	if (!is_shared)
		inotify_rm_watch(inotify.fd, watch->descriptor);
	on_readable(&inotify.readable, POLLIN); /* the removal is an event too */
	if (list_is_empty(&inotify.sources))
		watch_stop(&inotify.readable);
}

enum {
	/* A cold part mostly shows in its first pages, and each page costs a look-up. */
	PROBE_PAGES = 32,
	XARRAY_FOLIO_PAGES_MAX = 2048,
};

/* Choosing. */

static int check_ram(const struct source *source, struct error *error)
{
	uint64_t size = atomic_load(&source->backend.size), available = ram_available_bytes();

	if (size > available)
		return error_set(error, -ENOMEM,
				 "a pin would hold all its %s in RAM, and only %s is available; "
				 "free some",
				 size_text(size).text, size_text(available).text);
	return 0;
}

/* To a user who may not write to a file, the kernel calls every page cached, even past its end. */
static int check_cache_is_visible(const struct source *source, struct error *error)
{
	size_t page = source->page_bytes;
	off_t past_end = (off_t)round_up(source->backend.size + 1, GIB);
	void *start = mmap(NULL, page, PROT_READ, MAP_SHARED, source->fd, past_end);
	unsigned char state = 0;

	if (start != MAP_FAILED) {
		mincore(start, page, &state);
		munmap(start, page);
	}
	if (state & 1)
		return error_set(error, -EPERM,
				 "the server cannot tell which parts of it are cached; make the "
				 "server's user its owner, or give the server CAP_FOWNER and "
				 "CAP_LEASE");
	return 0;
}

static int check_disk(const struct source *source, const struct backend_settings *settings,
		      struct error *error)
{
	bool is_demanded = settings->data_path == DATA_PATH_ONE_SIDED;

	if (source->kind == SOURCE_FILE && source->file_system != EXT4_SUPER_MAGIC &&
	    source->file_system != XFS_SUPER_MAGIC)
		return error_set(error, -ENOTSUP,
				 "its file system is not ext4, XFS, tmpfs or hugetlbfs; move it");
	if (settings->cache == BACKEND_CACHE_NONE)
		return error_set(error, -ENOTSUP, "--cache none bypasses the page cache");
	if (source->kind == SOURCE_DEVICE && !is_demanded)
		return error_set(error, -ENOTSUP,
				 "a block device is pinned only with --data-path one-sided");
	return is_demanded ? check_ram(source, error) : check_cache_is_visible(source, error);
}

/* In memory, a pin allocates every hole. Doing so here finds out in time whether there is room. */
static int fill_holes(const struct source *source, struct error *error)
{
	uint64_t size = atomic_load(&source->backend.size);

	if (!source_is_in_memory(source) || ram_missing_bytes(source, size) == 0)
		return 0;
	if (source->fills_holes)
		return ram_allocate(source, size, error);
	return error_set(error, -ENOTSUP,
			 "it is sparse, and a pin would allocate all of it; do that first with "
			 "'fallocate -l'");
}

static int check_whole(const struct source *source, const struct backend_settings *settings,
		       struct error *error)
{
	uint64_t size = source->backend.size;

	if (size == 0)
		return error_set(error, -EINVAL, "it is empty; give it a size");
	if (round_up(size, source->page_bytes) > settings->pinnable_bytes)
		return error_set(error, -ENOMEM,
				 "it needs %s pinned, and the memlock limit leaves %s; %s",
				 size_text(size).text, size_text(settings->pinnable_bytes).text,
				 MEMLOCK_ADVICE);
	return fill_holes(source, error);
}

/* As much as one page of page table entries maps, or as the page cache's index can split. */
static uint64_t largest_folio_bytes(const struct source *source)
{
	return source->page_bytes *
	       min_u64(source->page_bytes / sizeof(uint64_t), XARRAY_FOLIO_PAGES_MAX);
}

int pinning_choose(struct source *source, const struct backend_settings *settings,
		   struct error *error)
{
	struct backend_pinning *pinning = &source->backend.pinning;
	bool is_demanded = settings->data_path == DATA_PATH_ONE_SIDED;
	bool is_in_memory = source_is_in_memory(source);

	if (settings->data_path == DATA_PATH_STAGED)
		return 0;
	source->fills_holes = is_demanded && !source->backend.is_read_only;

	int err = is_in_memory ? 0 : check_disk(source, settings, error);

	if (err == 0 && (is_in_memory || is_demanded))
		err = check_whole(source, settings, error);
	if (err == 0)
		err = watch_prepare(source, error);
	if (err < 0 && is_demanded)
		return error_set(error, err,
				 "the one-sided path is not possible, as %s, or use --data-path "
				 "staged",
				 error->text);
	if (err < 0) {
		text_copy(pinning->why_staged, sizeof(pinning->why_staged), error->text);
		return 0;
	}
	*pinning = (struct backend_pinning){
		.mode = is_in_memory || is_demanded ? PIN_EVERYTHING : PIN_HOT_PARTS,
		/* Never for a disk, since fsync would miss writes that arrive through a pin. */
		.is_writable = is_in_memory && !source->backend.is_read_only,
		.keeps_pages = is_in_memory,
		/*
		 * An export in memory is recalled whole, so its parts are as large as every card
		 * can register.
		 */
		.least_part_bytes = is_in_memory ? GIB : HUGE_PAGE_BYTES,
		.folio_bytes = largest_folio_bytes(source),
	};
	return 0;
}

/* Parts. */

static bool is_cached(const struct source *source, uint8_t *base, uint64_t offset, uint32_t bytes,
		      bool holes_are_cached)
{
	size_t page = source->page_bytes;
	unsigned char states[16 * PROBE_PAGES];
	uint64_t hole_end = 0;

	for (size_t done = 0, length; done < bytes; done += length) {
		length = min_u64(bytes - done, (done == 0 ? PROBE_PAGES : sizeof(states)) * page);
		if (mincore(base + done, length, states) != 0)
			return false;
		for (size_t i = 0; i * page < length; i++) {
			uint64_t start = offset + done + i * page;

			if ((states[i] & 1) || start + page <= hole_end)
				continue;
			if (!holes_are_cached)
				return false;

			off_t data = lseek(source->fd, (off_t)start, SEEK_DATA);

			hole_end = data >= 0 ? (uint64_t)data : errno == ENXIO ? UINT64_MAX : 0;
			if (start + page > hole_end)
				return false;
		}
	}
	return true;
}

void pinning_unmap_part(struct backend *backend, void *base, uint32_t bytes)
{
	pages_unmap(base, round_up(bytes, source_of(backend)->page_bytes));
}

int pinning_map_part(struct backend *backend, uint64_t offset, uint32_t bytes,
		     bool holes_are_cached, void **base, struct error *error)
{
	const struct source *source = source_of(backend);
	size_t length = round_up(bytes, source->page_bytes);
	void *start = pages_reserve_at_random(length, max_u64(source->page_bytes, HUGE_PAGE_BYTES));
	int err = mapping_show(source, start, offset, length, backend->pinning.is_writable, error);

	*base = NULL;
	if (err < 0 || (backend->pinning.mode == PIN_HOT_PARTS &&
			!is_cached(source, start, offset, bytes, holes_are_cached))) {
		pages_unmap(start, length);
		return err;
	}
	/* Turn read-ahead off, or a page fault in a hole would read cold data from the disk. */
	if (backend->pinning.mode == PIN_HOT_PARTS)
		madvise(start, length, MADV_RANDOM);
	*base = start;
	return 0;
}

/* Other programs. */

/*
 * The kernel gives a write lease only while nobody else has the file open, and a read lease only
 * while nobody has it open to write. It is held for a moment, since it fails a non-blocking open.
 */
static int check_alone(const struct source *source, struct error *error)
{
	int err = 0;

	if (source->kind == SOURCE_DEVICE) {
		err = source->watch.open_count > 0 ? -EAGAIN : 0;
	} else if (source->kind != SOURCE_MEMORY) {
		int lease = source->backend.is_read_only ? F_RDLCK : F_WRLCK;

		err = errno_unless(fcntl(source->fd, F_SETLEASE, lease) == 0 &&
				   fcntl(source->fd, F_SETLEASE, F_UNLCK) == 0);
	}
	if (err == -EAGAIN)
		return error_set(error, err,
				 "another program has it open; end that ('fuser -v' names it)");
	if (err < 0)
		return error_set(error, err,
				 "the server cannot tell whether another program has it open (%s); "
				 "make the server's user its owner, or give the server CAP_LEASE",
				 strerror(-err));
	return 0;
}

int pinning_begin(struct backend *backend, struct error *error)
{
	struct source *source = source_of(backend);
	int err = check_alone(source, error);

	/* It may have grown since it was opened. */
	if (err == 0 && backend->pinning.mode == PIN_EVERYTHING && !source_is_in_memory(source))
		err = check_ram(source, error);
	if (err == 0)
		err = size_set_canary(source, error);
	atomic_store(&source->had_holes, false);
	/* Filling must not hide a shrink. */
	size_detect_shrink(source);
	if (err == 0 && !source_has_failed(source))
		err = fill_holes(source, error);
	return err;
}

/* Only memory takes one-sided writes. It had no hole when it was pinned, and we make none. */
void pinning_note_holes(struct source *source)
{
	if (source->backend.pinning.is_writable &&
	    ram_missing_bytes(source, atomic_load(&source->backend.size)) > 0)
		atomic_store(&source->had_holes, true);
}

void pinning_end(struct backend *backend, bool has_unsure_writes)
{
	struct source *source = source_of(backend);

	size_detect_shrink(source);
	size_clear_canary(source);
	pinning_note_holes(source);
	if (has_unsure_writes && atomic_load(&source->had_holes) &&
	    source_set_fatal_error(source, BACKEND_PAGES_DROPPED))
		log_error("another program has punched holes in %s while clients wrote to it, so "
			  "all its I/O now fails; check the data, then export it again",
			  source->name);
}
