/* The commands that move no payload: trim, zero, cache and extents. All of them block. */
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "server/backend/backing.h"

struct range {
	uint64_t start, end;
};

/* The kernel clears part of a page through the page cache, which O_DIRECT must keep out of. */
static struct range whole_pages_of(const struct backing *backing, const struct disk_op *op)
{
	uint64_t unit = max_u64(backing->page_bytes, backing->store.block_bytes);

	return (struct range){round_up(op->offset, unit),
			      round_down(op->offset + op->length, unit)};
}

static bool must_keep_pages(const struct backing *backing)
{
	return backing_may_be_pinned(backing) || backing->medium == MEDIUM_MEMORY;
}

static int reallocate(const struct backing *backing, int mode, struct range range)
{
	int err;

	do {
		err = errno_unless(fallocate(backing->fd, mode | FALLOC_FL_KEEP_SIZE,
					     (off_t)range.start,
					     (off_t)(range.end - range.start)) == 0);
	} while (err == -EINTR);
	return err;
}

int space_trim(const struct backing *backing, const struct disk_op *op)
{
	struct range pages = whole_pages_of(backing, op);
	uint64_t start_and_length[] = {pages.start, pages.end - pages.start};

	if (pages.start >= pages.end || must_keep_pages(backing))
		return 0;

	int err = backing->medium == MEDIUM_DEVICE
			  ? errno_unless(ioctl(backing->fd, BLKDISCARD, start_and_length) == 0)
			  : reallocate(backing, FALLOC_FL_PUNCH_HOLE, pages);

	return err == -ENOTSUP ? 0 : err;
}

static int write_zeroes(const struct backing *backing, struct range range, uint8_t *bounce)
{
	/* Never written, so it takes no memory. */
	static _Alignas(4096) uint8_t zeroes[MIB];
	int err = 0;

	while (err == 0 && range.start < range.end) {
		uint64_t next = min_u64(round_down(range.start, MIB) + MIB, range.end);

		err = transfer_write(backing, zeroes, range.start, next - range.start, bounce);
		range.start = next;
	}
	return err;
}

/* Gives -ENOTSUP, with nothing changed, where the kernel has no way that the flags allow. */
static int zero_in_kernel(const struct backing *backing, struct range pages, unsigned flags)
{
	bool is_fast_on_device = backing->medium == MEDIUM_DEVICE && (flags & DISK_FAST_ZERO);
	int err = -ENOTSUP;

	/* A device drops its cached pages, dirty or not, before it finds that it cannot. */
	if (must_keep_pages(backing) || (is_fast_on_device && !backing->store.is_direct))
		return -ENOTSUP;
	if (!(flags & DISK_NO_HOLE))
		err = reallocate(backing, FALLOC_FL_PUNCH_HOLE, pages);
	/* On a device, this one may write every block. */
	if (err == -ENOTSUP && !is_fast_on_device)
		err = reallocate(backing, FALLOC_FL_ZERO_RANGE, pages);
	return err;
}

int space_zero(const struct backing *backing, const struct disk_op *op, uint8_t *bounce)
{
	struct range all = {op->offset, op->offset + op->length};
	struct range pages = whole_pages_of(backing, op);

	if (pages.start >= pages.end)
		return write_zeroes(backing, all, bounce);

	int err = zero_in_kernel(backing, pages, op->flags);

	if (err == -ENOTSUP && !(op->flags & DISK_FAST_ZERO))
		return write_zeroes(backing, all, bounce);
	if (err == 0)
		err = write_zeroes(backing, (struct range){all.start, pages.start}, bounce);
	if (err == 0)
		err = write_zeroes(backing, (struct range){pages.end, all.end}, bounce);
	return err;
}

int space_cache(const struct backing *backing, const struct disk_op *op)
{
	if (!backing->store.is_direct && !backing_is_in_memory(backing))
		posix_fadvise(backing->fd, (off_t)op->offset, op->length, POSIX_FADV_WILLNEED);
	return 0;
}

/* Whatever is in doubt counts as data. */
static struct disk_extent extent_at(const struct backing *backing, uint64_t offset, uint32_t limit)
{
	if (backing->medium == MEDIUM_DEVICE || backing->medium == MEDIUM_MEMORY ||
	    backing->store.window.is_writable)
		return (struct disk_extent){limit, 0};

	off_t data = lseek(backing->fd, (off_t)offset, SEEK_DATA);

	if (data < 0)
		data = errno == ENXIO ? INT64_MAX : (off_t)offset;
	if ((uint64_t)data > offset)
		return (struct disk_extent){(uint32_t)min_u64((uint64_t)data - offset, limit),
					    DISK_EXTENT_HOLE | DISK_EXTENT_ZERO};

	off_t hole = lseek(backing->fd, (off_t)offset, SEEK_HOLE);

	if (hole > (off_t)offset)
		limit = (uint32_t)min_u64((uint64_t)hole - offset, limit);
	return (struct disk_extent){limit, 0};
}

int space_extents(struct backing *backing, struct disk_op *op)
{
	struct disk_extent *extents = op->data;
	uint32_t count = 0;

	for (uint32_t done = 0; done < op->length && count < op->extent_count; count++) {
		extents[count] = extent_at(backing, op->offset + done, op->length - done);
		done += extents[count].length;
	}
	op->extent_count = count;
	/* What a shrink took away looks like a hole. */
	size_detect_shrink(backing);
	return 0;
}
