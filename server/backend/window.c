#include "server/backend/window.h"

#include <linux/magic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "common/base/quantity.h"
#include "common/link/link.h"
#include "server/backend/ram.h"

/* Room to grow in. It costs nothing, unless address space is rationed. */
static uint64_t wanted_headroom(uint64_t size)
{
	uint64_t headroom = max_u64(min_u64(3 * size, KIB * GIB), 64 * GIB);
	struct rlimit limit;

	if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
		headroom = min_u64(headroom, limit.rlim_cur / 16);
	return min_u64(headroom, SIZE_MAX / 16);
}

static int reserve(struct source *source, uint64_t size, struct error *error)
{
	struct mapping *mapping = &source->mapping;
	size_t page = source->page_bytes;

	for (uint64_t headroom = wanted_headroom(size); size < SIZE_MAX / 2; headroom /= 4) {
		size_t room = round_up(size + headroom, page);

		mapping->base = pages_reserve_at_random(room, max_u64(page, HUGE_PAGE_BYTES));
		if (mapping->base != NULL) {
			mapping->room_bytes = room;
			return 0;
		}
		if (headroom == 0)
			break;
	}
	return error_set(error, -ENOMEM,
			 "there is no address space to map its %s; raise 'ulimit -v' or LimitAS=",
			 size_text(size).text);
}

int window_check_room(const struct source *source, uint64_t size, struct error *error)
{
	if (source->mapping.base == NULL || size <= source->mapping.room_bytes)
		return 0;
	return error_set(error, -ENOMEM,
			 "its mapping has room for only %s; export it again at the new size",
			 size_text(source->mapping.room_bytes).text);
}

/* Clients order their own accesses to an export's contents, which ThreadSanitizer cannot see. */
#ifdef __SANITIZE_THREAD__
void AnnotateBenignRaceSized(const char *file, int line, const void *start, size_t size,
			     const char *description);
#define ORDERED_BY_CLIENTS(start, size)                                                            \
	AnnotateBenignRaceSized(__FILE__, __LINE__, start, size, "an export's contents")
#else
#define ORDERED_BY_CLIENTS(start, size)
#endif

int window_extend(struct source *source, uint64_t size, struct error *error)
{
	struct mapping *mapping = &source->mapping;
	size_t end = round_up(size, source->page_bytes);

	if (mapping->base == NULL || end <= mapping->mapped_bytes)
		return 0;

	uint8_t *start = mapping->base + mapping->mapped_bytes;
	size_t length = end - mapping->mapped_bytes;

	if (mmap(start, length, PROT_READ | (mapping->is_writable ? PROT_WRITE : 0),
		 MAP_SHARED | MAP_FIXED | MAP_NORESERVE, source->fd,
		 (off_t)mapping->mapped_bytes) == MAP_FAILED)
		return error_set(error, -errno,
				 "it cannot be mapped (%s); check 'ulimit -v' and vm.max_map_count",
				 strerror(errno));
	madvise(start, length, MADV_DONTDUMP);
	/* In a child, the mapping would keep the source's locks alive. */
	madvise(start, length, MADV_DONTFORK);
	ORDERED_BY_CLIENTS(start, length);
	mapping->mapped_bytes = end;
	return 0;
}

void window_close(struct source *source)
{
	pages_unmap(source->mapping.base, source->mapping.room_bytes);
	source->mapping = (struct mapping){0};
}

static int map(struct source *source, struct error *error)
{
	if (source->mapping.base != NULL)
		return 0;
	/* Never for a disk, since fsync would miss writes that arrive through a pin. */
	source->mapping.is_writable = source_is_in_memory(source) && !source->backend.is_read_only;

	int err = reserve(source, source->backend.size, error);

	if (err == 0)
		err = window_extend(source, source->backend.size, error);
	if (err < 0)
		window_close(source);
	return err;
}

static int check_disk(const struct source *source, bool is_demanded, struct error *error)
{
	uint64_t available = ram_available_bytes();

	if (source->kind == SOURCE_FILE && source->file_system != EXT4_SUPER_MAGIC &&
	    source->file_system != XFS_SUPER_MAGIC)
		return error_set(error, -ENOTSUP,
				 "its file system is not ext4, XFS, tmpfs or hugetlbfs; move it");
	if (!is_demanded)
		return error_set(error, -ENOTSUP, "a pin would hold all of it in RAM");
	if (source->backend.size > available)
		return error_set(error, -ENOMEM,
				 "a pin would hold all its %s in RAM, and only %s is available; "
				 "free some",
				 size_text(source->backend.size).text, size_text(available).text);
	return 0;
}

/* A pin allocates every hole. Doing so here finds out in time whether there is room. */
static int fill_holes(const struct source *source, bool is_demanded, struct error *error)
{
	uint64_t missing = ram_missing_bytes(source, source->backend.size);

	if (missing > 0 && (!is_demanded || source->backend.is_read_only))
		return error_set(error, -ENOTSUP,
				 "it is sparse, and a pin would allocate all of it; do that first "
				 "with 'fallocate -l'");
	return missing > 0 ? ram_allocate(source, source->backend.size, error) : 0;
}

static int prepare(struct source *source, const struct backend_settings *settings,
		   struct error *error)
{
	bool is_demanded = settings->data_path == DATA_PATH_ONE_SIDED;
	uint64_t size = source->backend.size;
	int err = source_is_in_memory(source) ? 0 : check_disk(source, is_demanded, error);

	if (err < 0)
		return err;
	if (size == 0)
		return error_set(error, -EINVAL, "it is empty; give it a size");
	if (round_up(size, source->page_bytes) > settings->pinnable_bytes)
		return error_set(error, -ENOMEM,
				 "it needs %s pinned, and the memlock limit leaves %s; %s",
				 size_text(size).text, size_text(settings->pinnable_bytes).text,
				 MEMLOCK_ADVICE);
	if (source_is_in_memory(source))
		err = fill_holes(source, is_demanded, error);
	return err < 0 ? err : map(source, error);
}

int window_open(struct source *source, const struct backend_settings *settings, struct error *error)
{
	struct backend_window *window = &source->backend.window;
	bool io_needs_mapping = source->kind == SOURCE_MEMORY ||
				(source->kind == SOURCE_HUGETLBFS && !settings->is_read_only);
	int err = io_needs_mapping ? map(source, error) : 0;

	if (err < 0 || settings->data_path == DATA_PATH_STAGED)
		return err;
	err = prepare(source, settings, error);
	if (err == 0) {
		window->base = source->mapping.base;
		window->is_writable = source->mapping.is_writable;
	} else if (settings->data_path == DATA_PATH_ONE_SIDED) {
		return error_set(error, err,
				 "the one-sided path is not possible, as %s, or use --data-path "
				 "staged",
				 error->text);
	} else {
		text_copy(window->why_staged, sizeof(window->why_staged), error->text);
	}
	return 0;
}
