#include "server/backend/transfer.h"

#include <fcntl.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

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
