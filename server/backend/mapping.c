#include "server/backend/mapping.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "common/base/pages.h"
#include "common/base/quantity.h"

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

int mapping_check_room(const struct source *source, uint64_t size, struct error *error)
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

int mapping_show(const struct source *source, void *start, uint64_t offset, size_t length,
		 bool is_writable, struct error *error)
{
	if (start == NULL ||
	    mmap(start, length, PROT_READ | (is_writable ? PROT_WRITE : 0),
		 MAP_SHARED | MAP_FIXED | MAP_NORESERVE, source->fd, (off_t)offset) == MAP_FAILED)
		return error_set(error, -ENOMEM,
				 "it cannot be mapped (%s); check 'ulimit -v' and vm.max_map_count",
				 strerror(errno));
	madvise(start, length, MADV_DONTDUMP);
	/* In a child, the mapping would keep the source's locks alive. */
	madvise(start, length, MADV_DONTFORK);
	ORDERED_BY_CLIENTS(start, length);
	return 0;
}

int mapping_extend(struct source *source, uint64_t size, struct error *error)
{
	struct mapping *mapping = &source->mapping;
	size_t start = mapping->mapped_bytes, end = round_up(size, source->page_bytes);

	if (mapping->base == NULL || end <= start)
		return 0;

	int err = mapping_show(source, mapping->base + start, start, end - start,
			       !source->backend.is_read_only, error);

	if (err == 0)
		mapping->mapped_bytes = end;
	return err;
}

void mapping_close(struct source *source)
{
	pages_unmap(source->mapping.base, source->mapping.room_bytes);
	source->mapping = (struct mapping){0};
}

int mapping_open(struct source *source, struct error *error)
{
	bool is_needed = source->kind == SOURCE_MEMORY ||
			 (source->kind == SOURCE_HUGETLBFS && !source->backend.is_read_only);
	int err = is_needed ? reserve(source, source->backend.size, error) : 0;

	return err < 0 ? err : mapping_extend(source, source->backend.size, error);
}
