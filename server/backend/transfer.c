/*
 * Blocking reads and writes, at any alignment. Only memory:SIZE is copied through its mapping. A
 * mapped file would raise SIGBUS when full or shrunk, allocate the holes that are read, and count
 * as our resident memory.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "server/backend/backing.h"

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
static int write_huge_pages(const struct backing *backing, const uint8_t *data, uint64_t offset,
			    size_t length)
{
	struct iovec from = {(void *)data, length};
	struct iovec to = {backing->mapping.base + offset, length};
	ssize_t count = process_vm_writev(getpid(), &from, 1, &to, 1, 0);

	if (count < 0 && errno != EFAULT)
		return -errno;
	return count == (ssize_t)length ? 0 : -ENOSPC;
}

/* The next part of an O_DIRECT transfer. */
struct piece {
	bool is_bounced;
	uint64_t start; /* of its first block */
	size_t skip;    /* from there to the caller's bytes */
	size_t length;  /* of the caller's bytes */
	size_t span;    /* of all its blocks */
};

static struct piece next_piece(const struct backing *backing, const uint8_t *data, uint64_t offset,
			       size_t length)
{
	size_t block = backing->store.block_bytes;
	struct piece piece = {.start = round_down(offset, block), .skip = offset % block};

	piece.is_bounced =
		piece.skip != 0 || length < block || (uintptr_t)data % backing->page_bytes != 0;
	piece.length = piece.is_bounced ? min_u64(length, BOUNCE_BYTES - piece.skip)
					: round_down(length, block);
	piece.span = round_up(piece.skip + piece.length, block);
	return piece;
}

static int read_direct(const struct backing *backing, uint8_t *data, uint64_t offset, size_t length,
		       uint8_t *bounce)
{
	for (size_t done = 0; done < length;) {
		struct piece piece = next_piece(backing, data + done, offset + done, length - done);
		int err = read_at_least(backing->fd, piece.is_bounced ? bounce : data + done,
					piece.start, piece.span, piece.skip + piece.length);

		if (err < 0)
			return err;
		if (piece.is_bounced)
			memcpy(data + done, bounce + piece.skip, piece.length);
		done += piece.length;
	}
	return 0;
}

static int read_modify_write(const struct backing *backing, const struct piece *piece,
			     const uint8_t *data, uint8_t *bounce)
{
	size_t block = backing->store.block_bytes;
	size_t last = piece->span - block;
	bool keeps_start = piece->skip > 0;
	bool keeps_end = piece->skip + piece->length < piece->span;
	int err = 0;

	if (keeps_start)
		err = read_at_least(backing->fd, bounce, piece->start, block, block);
	if (err == 0 && keeps_end && (last > 0 || !keeps_start))
		err = read_at_least(backing->fd, bounce + last, piece->start + last, block, block);
	if (err < 0)
		return err;
	memcpy(bounce + piece->skip, data, piece->length);
	return write_all(backing->fd, bounce, piece->start, piece->span);
}

/* A whole block would lengthen the file. No dirty page may stay to land on a later direct write. */
static int write_tail(const struct backing *backing, const uint8_t *data, uint64_t offset,
		      size_t length)
{
	int err = write_all(backing->tail_fd, data, offset, length);

	if (err == 0)
		err = errno_unless(sync_file_range(backing->tail_fd, 0, 0,
						   SYNC_FILE_RANGE_WRITE_AND_WAIT) == 0);
	posix_fadvise(backing->tail_fd, 0, 0, POSIX_FADV_DONTNEED);
	return err;
}

uint64_t transfer_tail_offset(const struct backing *backing)
{
	return round_down(atomic_load(&backing->store.size), backing->store.block_bytes);
}

static int write_direct(const struct backing *backing, const uint8_t *data, uint64_t offset,
			size_t length, uint8_t *bounce)
{
	size_t body = min_u64(length, max_u64(transfer_tail_offset(backing), offset) - offset);

	for (size_t done = 0; done < body;) {
		struct piece piece = next_piece(backing, data + done, offset + done, body - done);
		int err = piece.is_bounced
				  ? read_modify_write(backing, &piece, data + done, bounce)
				  : write_all(backing->fd, data + done, piece.start, piece.span);

		if (err < 0)
			return err;
		done += piece.length;
	}
	return body < length ? write_tail(backing, data + body, offset + body, length - body) : 0;
}

int transfer_read(const struct backing *backing, uint8_t *data, uint64_t offset, size_t length,
		  uint8_t *bounce)
{
	if (backing->medium == MEDIUM_MEMORY) {
		memcpy(data, backing->mapping.base + offset, length);
		return 0;
	}
	if (backing->store.is_direct)
		return read_direct(backing, data, offset, length, bounce);
	return read_at_least(backing->fd, data, offset, length, length);
}

int transfer_write(const struct backing *backing, const uint8_t *data, uint64_t offset,
		   size_t length, uint8_t *bounce)
{
	if (backing->medium == MEDIUM_MEMORY) {
		memcpy(backing->mapping.base + offset, data, length);
		return 0;
	}
	if (backing->medium == MEDIUM_HUGETLBFS)
		return write_huge_pages(backing, data, offset, length);
	if (backing->store.is_direct)
		return write_direct(backing, data, offset, length, bounce);
	return write_all(backing->fd, data, offset, length);
}
