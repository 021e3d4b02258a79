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
#include "server/backend/backing.h"

bool backing_damage(struct backing *backing, enum store_damage damage)
{
	enum store_damage expected = STORE_INTACT;

	return atomic_compare_exchange_strong(&backing->store.damage, &expected, damage);
}

int size_measure(const struct backing *backing, uint64_t *size)
{
	struct statx status;

	if (backing->medium == MEDIUM_DEVICE)
		return errno_unless(ioctl(backing->fd, BLKGETSIZE64, size) == 0);
	if (statx(backing->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &status) != 0)
		return -errno;
	*size = status.stx_size;
	return 0;
}

void size_detect_shrink(struct backing *backing)
{
	/* In this order, since a growing source is ahead of the store. */
	uint64_t expected = atomic_load(&backing->store.size);
	uint64_t actual = expected;

	if (backing->medium == MEDIUM_MEMORY || size_measure(backing, &actual) < 0)
		return;
	if (actual < expected && backing_damage(backing, STORE_SHRUNK))
		log_error("%s has shrunk from %" PRIu64 " to %" PRIu64 " bytes, so all its I/O now "
			  "fails; find what shrank it, check the data, then export it again",
			  backing->name, expected, actual);
}

/* Brings the source, the mapping and then the store to `size`. */
static int extend(struct backing *backing, uint64_t actual, uint64_t size, struct error *error)
{
	int err = window_check_room(backing, size, error);

	if (err < 0)
		return err;
	if (backing->medium == MEDIUM_MEMORY || backing->store.window.is_writable)
		err = memory_allocate(backing, size, error);
	else if (actual < size && ftruncate(backing->fd, (off_t)size) != 0)
		err = error_set(error, -errno, "%s; choose a size that its file system allows",
				strerror(errno));
	if (err == 0)
		err = window_extend(backing, size, error);
	if (err == 0)
		atomic_store(&backing->store.size, size);
	return err;
}

void size_check(struct store *store)
{
	struct backing *backing = backing_of(store);
	struct error error;
	uint64_t actual = 0;

	pthread_mutex_lock(&backing->resize_lock);
	size_detect_shrink(backing);
	if (!backing_is_damaged(backing) && size_measure(backing, &actual) == 0 &&
	    actual > atomic_load(&store->size) && extend(backing, actual, actual, &error) < 0)
		log_limited(LOG_LEVEL_WARNING, "%s has grown to %s, but its export has not: %s",
			    backing->name, size_text(actual).text, error.text);
	pthread_mutex_unlock(&backing->resize_lock);
}

static int grow_locked(struct backing *backing, uint64_t size, struct error *error)
{
	uint64_t current = atomic_load(&backing->store.size);
	uint64_t actual = 0;
	int err = size_measure(backing, &actual);

	size_detect_shrink(backing);
	if (err < 0 || backing_is_damaged(backing))
		return error_set(error, -EIO, "it has failed; see the server's log");
	if (size < current)
		return error_set(error, -EINVAL,
				 "an export never shrinks; give at least %" PRIu64 " bytes",
				 current);
	if (size > actual && backing->medium == MEDIUM_DEVICE)
		return error_set(error, -EINVAL,
				 "the device has only %s; grow it first, as with lvextend",
				 size_text(actual).text);
	if (size > actual && backing->store.is_read_only)
		return error_set(error, -EROFS,
				 "the export is read-only; grow the file itself first");
	if (backing->medium == MEDIUM_HUGETLBFS && size % backing->page_bytes != 0)
		return error_set(error, -EINVAL, "it is on hugetlbfs; give a multiple of %s",
				 size_text(backing->page_bytes).text);
	return extend(backing, actual, max_u64(size, actual), error);
}

int size_grow(struct store *store, uint64_t size, struct error *error)
{
	struct backing *backing = backing_of(store);

	pthread_mutex_lock(&backing->resize_lock);
	int err = grow_locked(backing, size, error);

	pthread_mutex_unlock(&backing->resize_lock);
	if (err == 0 && sync_now(store) < 0)
		err = error_set(error, -EIO, "it cannot be synced; see the server's log");
	if (err < 0)
		return error_prefix(error, err, "cannot resize %s to %s", backing->name,
				    size_text(size).text);
	return 0;
}
