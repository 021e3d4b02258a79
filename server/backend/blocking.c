/* The commands in their blocking form, for the pool. */
#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "server/backend/source.h"

/* Blocking reads and writes, at any alignment. */

/* Asks for `length` bytes, but the file may end after `needed` of them. */
static int read_at_least(int fd, uint8_t *data, uint64_t offset, size_t length, size_t needed)
{
	for (size_t done = 0; done < needed;) {
		ssize_t count = pread(fd, data + done, length - done, (off_t)(offset + done));

		if (count > 0)
			done += (size_t)count;
		else if (count == 0 || errno != EINTR)
			return count == 0 ? -EIO : -errno;
	}
	return 0;
}

static int write_all(int fd, const uint8_t *data, uint64_t offset, size_t length)
{
	for (size_t done = 0; done < length;) {
		ssize_t count = pwrite(fd, data + done, length - done, (off_t)(offset + done));

		if (count > 0)
			done += (size_t)count;
		else if (count == 0 || errno != EINTR)
			return count == 0 ? -EIO : -errno;
	}
	return 0;
}

/* hugetlbfs has no write(). When the kernel does the copy, a missing page is an error. */
static int write_huge_pages(const struct source *source, const uint8_t *data, uint64_t offset,
			    size_t length)
{
	struct iovec from = {(void *)data, length};
	struct iovec to = {source->mapping.base + offset, length};
	ssize_t count = process_vm_writev(getpid(), &from, 1, &to, 1, 0);

	if (count < 0 && errno != EFAULT)
		return -errno;
	return count == (ssize_t)length ? 0 : -ENOSPC;
}

/* The next part of an O_DIRECT transfer. */
struct dio_segment {
	bool is_bounced;
	uint64_t start; /* of its first block */
	size_t skip;    /* from there to the caller's bytes */
	size_t length;  /* of the caller's bytes */
	size_t span;    /* of all its blocks */
};

static struct dio_segment next_segment(const struct source *source, const uint8_t *data,
				       uint64_t offset, size_t length)
{
	size_t block = source->backend.block_bytes;
	struct dio_segment segment = {.start = round_down(offset, block), .skip = offset % block};

	segment.is_bounced =
		segment.skip != 0 || length < block || (uintptr_t)data % source->page_bytes != 0;
	segment.length = segment.is_bounced ? min_u64(length, BOUNCE_BYTES - segment.skip)
					    : round_down(length, block);
	segment.span = round_up(segment.skip + segment.length, block);
	return segment;
}

static int read_direct(const struct source *source, uint8_t *data, uint64_t offset, size_t length,
		       uint8_t *bounce)
{
	for (size_t done = 0; done < length;) {
		struct dio_segment segment =
			next_segment(source, data + done, offset + done, length - done);
		int err = read_at_least(source->fd, segment.is_bounced ? bounce : data + done,
					segment.start, segment.span, segment.skip + segment.length);

		if (err < 0)
			return err;
		if (segment.is_bounced)
			memcpy(data + done, bounce + segment.skip, segment.length);
		done += segment.length;
	}
	return 0;
}

static int read_modify_write(const struct source *source, const struct dio_segment *segment,
			     const uint8_t *data, uint8_t *bounce)
{
	size_t block = source->backend.block_bytes;
	size_t last = segment->span - block;
	bool keeps_start = segment->skip > 0;
	bool keeps_end = segment->skip + segment->length < segment->span;
	int err = 0;

	if (keeps_start)
		err = read_at_least(source->fd, bounce, segment->start, block, block);
	if (err == 0 && keeps_end && (last > 0 || !keeps_start))
		err = read_at_least(source->fd, bounce + last, segment->start + last, block, block);
	if (err < 0)
		return err;
	memcpy(bounce + segment->skip, data, segment->length);
	return write_all(source->fd, bounce, segment->start, segment->span);
}

/*
 * The partial last block goes through the page cache, since a whole block would lengthen the file.
 * It is written back at once, or its dirty page could later overwrite a direct write.
 */
static int write_tail(const struct source *source, const uint8_t *data, uint64_t offset,
		      size_t length)
{
	int err = write_all(source->tail_fd, data, offset, length);

	if (err == 0)
		err = errno_unless(sync_file_range(source->tail_fd, 0, 0,
						   SYNC_FILE_RANGE_WRITE_AND_WAIT) == 0);
	posix_fadvise(source->tail_fd, 0, 0, POSIX_FADV_DONTNEED);
	return err;
}

uint64_t transfer_tail_offset(const struct source *source)
{
	return round_down(atomic_load(&source->backend.size), source->backend.block_bytes);
}

static int write_direct(const struct source *source, const uint8_t *data, uint64_t offset,
			size_t length, uint8_t *bounce)
{
	size_t body = min_u64(length, max_u64(transfer_tail_offset(source), offset) - offset);

	for (size_t done = 0; done < body;) {
		struct dio_segment segment =
			next_segment(source, data + done, offset + done, body - done);
		int err = segment.is_bounced
				  ? read_modify_write(source, &segment, data + done, bounce)
				  : write_all(source->fd, data + done, segment.start, segment.span);

		if (err < 0)
			return err;
		done += segment.length;
	}
	return body < length ? write_tail(source, data + body, offset + body, length - body) : 0;
}

int transfer_read(const struct source *source, uint8_t *data, uint64_t offset, size_t length,
		  uint8_t *bounce)
{
	if (source->kind == SOURCE_MEMORY) {
		memcpy(data, source->mapping.base + offset, length);
		return 0;
	}
	if (source->backend.is_direct)
		return read_direct(source, data, offset, length, bounce);
	return read_at_least(source->fd, data, offset, length, length);
}

int transfer_write(const struct source *source, const uint8_t *data, uint64_t offset, size_t length,
		   uint8_t *bounce)
{
	if (source->kind == SOURCE_MEMORY) {
		memcpy(source->mapping.base + offset, data, length);
		return 0;
	}
	if (source->kind == SOURCE_HUGETLBFS)
		return write_huge_pages(source, data, offset, length);
	if (source->backend.is_direct)
		return write_direct(source, data, offset, length, bounce);
	return write_all(source->fd, data, offset, length);
}

/*
 * SEEK_HOLE takes no limit, and looks through all data up to the next hole. So FIEMAP, or on tmpfs
 * cachestat(2), tells how far the data goes. Neither is trusted to tell a hole: FIEMAP misses some
 * writes that are still in the page cache. Only SEEK_DATA does that.
 */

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

/* The extent at `offset`, of at most `limit` bytes. Whatever is in doubt counts as data. */
static struct disk_extent extent_find(const struct source *source, uint64_t offset, uint32_t limit)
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

/* The commands that move no payload: trim, zero, cache and extents. All of them block. */

struct range {
	uint64_t start, end;
};

/* The kernel would clear a partial page through the page cache, which must not mix with O_DIRECT.
 */
static struct range whole_pages_of(const struct source *source, const struct disk_op *op)
{
	uint64_t unit = max_u64(source->page_bytes, source->backend.block_bytes);

	return (struct range){round_up(op->offset, unit),
			      round_down(op->offset + op->length, unit)};
}

static bool must_keep_pages(const struct source *source)
{
	return source->backend.pinning.keeps_pages || source->kind == SOURCE_MEMORY;
}

static int reallocate(const struct source *source, int mode, struct range range)
{
	int err;

	do {
		err = errno_unless(fallocate(source->fd, mode | FALLOC_FL_KEEP_SIZE,
					     (off_t)range.start,
					     (off_t)(range.end - range.start)) == 0);
	} while (err == -EINTR);
	return err;
}

int space_trim(const struct source *source, const struct disk_op *op)
{
	struct range pages = whole_pages_of(source, op);
	uint64_t start_and_length[] = {pages.start, pages.end - pages.start};

	if (pages.start >= pages.end || must_keep_pages(source))
		return 0;

	int err = source->kind == SOURCE_DEVICE
			  ? errno_unless(ioctl(source->fd, BLKDISCARD, start_and_length) == 0)
			  : reallocate(source, FALLOC_FL_PUNCH_HOLE, pages);

	return err == -ENOTSUP ? 0 : err;
}

static int write_zeroes(const struct source *source, struct range range, uint8_t *bounce)
{
	/* Never written, so it takes no memory. */
	static _Alignas(4096) uint8_t zeroes[MIB];
	int err = 0;

	while (err == 0 && range.start < range.end) {
		uint64_t next = min_u64(round_down(range.start, MIB) + MIB, range.end);

		err = transfer_write(source, zeroes, range.start, next - range.start, bounce);
		range.start = next;
	}
	return err;
}

/* Gives -ENOTSUP, with nothing changed, where the kernel has no way that the flags allow. */
static int zero_in_kernel(const struct source *source, struct range pages, unsigned flags)
{
	bool is_fast_on_device = source->kind == SOURCE_DEVICE && (flags & DISK_FAST_ZERO);
	int err = -ENOTSUP;

	/* The kernel drops a device's cached pages, even dirty ones, before it may refuse to zero.
	 */
	if (must_keep_pages(source) || (is_fast_on_device && !source->backend.is_direct))
		return -ENOTSUP;
	if (!(flags & DISK_NO_HOLE))
		err = reallocate(source, FALLOC_FL_PUNCH_HOLE, pages);
	/* On a device, this one may write every block. */
	if (err == -ENOTSUP && !is_fast_on_device)
		err = reallocate(source, FALLOC_FL_ZERO_RANGE, pages);
	return err;
}

int space_zero(const struct source *source, const struct disk_op *op, uint8_t *bounce)
{
	struct range all = {op->offset, op->offset + op->length};
	struct range pages = whole_pages_of(source, op);

	if (pages.start >= pages.end)
		return write_zeroes(source, all, bounce);

	int err = zero_in_kernel(source, pages, op->flags);

	if (err == -ENOTSUP && !(op->flags & DISK_FAST_ZERO))
		return write_zeroes(source, all, bounce);
	if (err == 0)
		err = write_zeroes(source, (struct range){all.start, pages.start}, bounce);
	if (err == 0)
		err = write_zeroes(source, (struct range){pages.end, all.end}, bounce);
	return err;
}

int space_cache(const struct source *source, const struct disk_op *op)
{
	if (!source->backend.is_direct && !source_is_in_memory(source))
		posix_fadvise(source->fd, (off_t)op->offset, op->length, POSIX_FADV_WILLNEED);
	return 0;
}

static struct disk_extent extent_at(const struct source *source, uint64_t offset, uint32_t limit)
{
	if (source->kind == SOURCE_DEVICE || source->kind == SOURCE_MEMORY ||
	    source->backend.pinning.is_writable)
		return (struct disk_extent){limit, 0};
	return extent_find(source, offset, limit);
}

int space_extents(struct source *source, struct disk_op *op)
{
	struct disk_extent *extents = op->data;
	uint32_t count = 0;

	for (uint32_t done = 0; done < op->length && count < op->extent_count; count++) {
		extents[count] = extent_at(source, op->offset + done, op->length - done);
		done += extents[count].length;
	}
	op->extent_count = count;
	/* Check for a shrink, since a truncated range would look like a hole. */
	size_detect_shrink(source);
	return 0;
}
