#include "server/backend/space.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "server/backend/extents.h"
#include "server/backend/size.h"
#include "server/backend/transfer.h"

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
	/* What a shrink took away looks like a hole. */
	size_detect_shrink(source);
	return 0;
}
