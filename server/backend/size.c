/* Growth, and noticing a shrink. */
#include <fcntl.h>
#include <inttypes.h>
#include <linux/fs.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "server/backend/file_backend.h"

bool file_set_fatal_error(struct file_backend *file, enum backend_fatal_error fatal_error)
{
	enum backend_fatal_error expected = BACKEND_OK;

	return atomic_compare_exchange_strong(&file->backend.fatal_error, &expected, fatal_error);
}

int size_measure(const struct file_backend *file, uint64_t *size)
{
	struct statx status;

	if (file->kind == FILE_KIND_DEVICE)
		return errno_unless(ioctl(file->fd, BLKGETSIZE64, size) == 0);
	if (statx(file->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &status) != 0)
		return -errno;
	*size = status.stx_size;
	return 0;
}

void size_detect_shrink(struct file_backend *file)
{
	/* In this order, since a growing source is ahead of the backend. */
	uint64_t expected = atomic_load(&file->backend.size);
	uint64_t actual = expected;

	if (file->kind == FILE_KIND_MEMORY || size_measure(file, &actual) < 0)
		return;
	if (actual < expected && file_set_fatal_error(file, BACKEND_SHRUNK))
		log_error("%s has shrunk from %" PRIu64 " to %" PRIu64 " bytes, so all its I/O now "
			  "fails; find what shrank it, check the data, then export it again",
			  file->name, expected, actual);
}

/* Brings the source, the mapping and then the backend to `size`. */
static int extend(struct file_backend *file, uint64_t actual, uint64_t size, struct error *error)
{
	int err = window_check_room(file, size, error);

	if (err < 0)
		return err;
	if (file->kind == FILE_KIND_MEMORY || file->backend.window.is_writable)
		err = memory_allocate(file, size, error);
	else if (actual < size && ftruncate(file->fd, (off_t)size) != 0)
		err = error_set(error, -errno, "%s; choose a size that its file system allows",
				strerror(errno));
	if (err == 0)
		err = window_extend(file, size, error);
	if (err == 0)
		atomic_store(&file->backend.size, size);
	return err;
}

void size_check(struct backend *backend)
{
	struct file_backend *file = file_backend_of(backend);
	struct error error;
	uint64_t actual = 0;

	pthread_mutex_lock(&file->resize_lock);
	size_detect_shrink(file);
	if (!file_has_failed(file) && size_measure(file, &actual) == 0 &&
	    actual > atomic_load(&backend->size) && extend(file, actual, actual, &error) < 0)
		log_limited(LOG_LEVEL_WARNING, "%s has grown to %s, but its export has not: %s",
			    file->name, size_text(actual).text, error.text);
	pthread_mutex_unlock(&file->resize_lock);
}

static int grow_locked(struct file_backend *file, uint64_t size, struct error *error)
{
	uint64_t current = atomic_load(&file->backend.size);
	uint64_t actual = 0;
	int err = size_measure(file, &actual);

	size_detect_shrink(file);
	if (err < 0 || file_has_failed(file))
		return error_set(error, -EIO, "it has failed; see the server's log");
	if (size < current)
		return error_set(error, -EINVAL,
				 "an export never shrinks; give at least %" PRIu64 " bytes",
				 current);
	if (size > actual && file->kind == FILE_KIND_DEVICE)
		return error_set(error, -EINVAL,
				 "the device has only %s; grow it first, as with lvextend",
				 size_text(actual).text);
	if (size > actual && file->backend.is_read_only)
		return error_set(error, -EROFS,
				 "the export is read-only; grow the file itself first");
	if (file->kind == FILE_KIND_HUGETLBFS && size % file->page_bytes != 0)
		return error_set(error, -EINVAL, "it is on hugetlbfs; give a multiple of %s",
				 size_text(file->page_bytes).text);
	return extend(file, actual, max_u64(size, actual), error);
}

int size_grow(struct backend *backend, uint64_t size, struct error *error)
{
	struct file_backend *file = file_backend_of(backend);

	pthread_mutex_lock(&file->resize_lock);
	int err = grow_locked(file, size, error);

	pthread_mutex_unlock(&file->resize_lock);
	if (err == 0 && sync_now(backend) < 0)
		err = error_set(error, -EIO, "it cannot be synced; see the server's log");
	if (err < 0)
		return error_prefix(error, err, "cannot resize %s to %s", file->name,
				    size_text(size).text);
	return 0;
}
