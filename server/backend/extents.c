/*
 * SEEK_HOLE takes no limit, and looks through all data up to the next hole. So FIEMAP, or on tmpfs
 * cachestat(2), tells how far the data goes. Neither is trusted to tell a hole: FIEMAP misses some
 * writes that are still in the page cache. Only SEEK_DATA does that.
 */
#include "server/backend/extents.h"

#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Headers before Linux 6.5 lack it. The number is the same on all that we build for. */
#ifndef SYS_cachestat
#define SYS_cachestat 451
#endif

enum {
	/* SEEK_HOLE will do where the rest of the file is at most this many times the range. */
	SCAN_FACTOR = 16,
	MAP_EXTENTS = 32,
	/* Where only SEEK_DATA can tell, it is asked at steps of this fraction of the way so far.
	 */
	PROBE_DIVISOR = 256,
};

static uint64_t next_data(const struct source *source, uint64_t offset)
{
	off_t data = lseek(source->fd, (off_t)offset, SEEK_DATA);

	if (data < 0)
		return errno == ENXIO ? UINT64_MAX : offset;
	return (uint64_t)data;
}

static uint64_t next_hole(const struct source *source, uint64_t offset)
{
	off_t hole = lseek(source->fd, (off_t)offset, SEEK_HOLE);

	return hole > (off_t)offset ? (uint64_t)hole : UINT64_MAX;
}

static bool has_all_pages(const struct source *source, uint64_t offset, uint64_t length)
{
	uint64_t range[] = {offset, length};
	struct {
		uint64_t cached, dirty, in_writeback, evicted, recently_evicted;
	} pages;

	return syscall(SYS_cachestat, source->fd, range, &pages, 0) == 0 &&
	       (pages.cached + pages.evicted) * source->page_bytes >= length;
}

/* On tmpfs, the end of the allocated pages from `offset` on, or `offset`. It may pass `end`. */
static uint64_t skip_pages(const struct source *source, uint64_t offset, uint64_t end)
{
	uint64_t next = round_down(offset, source->page_bytes);

	for (uint64_t step = source->page_bytes; next < end && has_all_pages(source, next, step);
	     step *= 2)
		next += step;
	return max_u64(next, offset);
}

/* Moves `offset` over some of the written blocks that begin there. False if there is no FIEMAP. */
static bool skip_blocks(const struct source *source, uint64_t *offset, uint64_t end)
{
	union {
		struct fiemap map;
		uint8_t room[sizeof(struct fiemap) + MAP_EXTENTS * sizeof(struct fiemap_extent)];
	} answer = {.room = {0}};
	struct fiemap *map = &answer.map;

	map->fm_start = *offset;
	map->fm_length = end - *offset;
	map->fm_extent_count = MAP_EXTENTS;
	if (ioctl(source->fd, FS_IOC_FIEMAP, map) != 0)
		return false;
	for (unsigned i = 0; i < map->fm_mapped_extents; i++) {
		const struct fiemap_extent *extent = &map->fm_extents[i];

		if (extent->fe_logical > *offset || (extent->fe_flags & FIEMAP_EXTENT_UNWRITTEN))
			break;
		*offset = max_u64(*offset, extent->fe_logical + extent->fe_length);
	}
	return true;
}

static struct disk_extent extent_between(uint64_t start, uint64_t stop, uint64_t end, bool is_hole)
{
	return (struct disk_extent){(uint32_t)(min_u64(stop, end) - start),
				    is_hole ? DISK_EXTENT_HOLE | DISK_EXTENT_ZERO : 0};
}

static struct disk_extent find_by_seeking(const struct source *source, uint64_t start, uint64_t end)
{
	uint64_t data = next_data(source, start);

	return extent_between(start, data > start ? data : next_hole(source, start), end,
			      data > start);
}

struct disk_extent extent_find(const struct source *source, uint64_t offset, uint32_t limit)
{
	uint64_t end = offset + limit, reached = offset;

	if (atomic_load(&source->backend.size) - offset <= (uint64_t)SCAN_FACTOR * limit)
		return find_by_seeking(source, offset, end);
	while (reached < end) {
		uint64_t before = reached;

		if (source->kind == SOURCE_TMPFS)
			reached = skip_pages(source, reached, end);
		else if (!skip_blocks(source, &reached, end))
			return find_by_seeking(source, offset, end);
		if (reached > before)
			continue;

		uint64_t data = next_data(source, reached);

		if (data > reached && reached == offset)
			return extent_between(offset, data, end, true);
		if (data > reached)
			break;
		reached = round_up(reached + 1 + (reached - offset) / PROBE_DIVISOR,
				   source->page_bytes);
	}
	return extent_between(offset, reached, end, false);
}
