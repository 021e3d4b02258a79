#include "server/backend/size.h"

#include <inttypes.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/base/random.h"
#include "server/backend/mapping.h"
#include "server/backend/ram.h"

/*
 * The canary. truncate(2) needs no open, and may be undone before we next measure, but it has
 * dropped pinned pages all the same. The kernel does each access, so none can raise SIGBUS.
 */

int size_set_canary(struct source *source, struct error *error)
{
	struct canary *canary = &source->canary;
	uint64_t size = atomic_load(&source->backend.size);
	uint32_t value = (uint32_t)random_u64() | 1;

	if ((source->kind != SOURCE_FILE && source->kind != SOURCE_TMPFS) || size == 0)
		return 0;

	void *page = mmap(canary->page, source->page_bytes, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | (canary->page != NULL ? MAP_FIXED : 0), source->fd,
			  (off_t)round_down(size - 1, source->page_bytes));
	struct iovec from = {&value, sizeof(value)}, to = {page, sizeof(value)};

	if (page != MAP_FAILED) {
		if (canary->page == NULL)
			canary->page = page;
		madvise(page, source->page_bytes, MADV_RANDOM);
		madvise(page, source->page_bytes, MADV_DONTFORK);
	}
	if (page == MAP_FAILED || process_vm_writev(getpid(), &from, 1, &to, 1, 0) < 0)
		return error_set(error, -errno,
				 "its last page cannot be mapped (%s); check the disk, and that "
				 "the server may call process_vm_writev",
				 strerror(errno));
	atomic_store(&canary->value, value);
	return 0;
}

void size_clear_canary(struct source *source)
{
	atomic_store(&source->canary.value, 0);
}

void size_free_canary(struct source *source)
{
	if (source->canary.page != NULL)
		munmap(source->canary.page, source->page_bytes);
}

static bool has_lost_canary(struct source *source)
{
	uint32_t value = atomic_load(&source->canary.value);

	/* With nobody to wake this only compares, for a fraction of process_vm_readv's cost. */
	if (value == 0 ||
	    syscall(SYS_futex, source->canary.page, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0L,
		    source->canary.page, value) == 0 ||
	    (errno != EAGAIN && errno != EFAULT))
		return false;
	/* It may have been cleared, and set anew, meanwhile. */
	return atomic_load(&source->canary.value) == value;
}

void size_detect_shrink(struct source *source)
{
	/* Our size first: the source grows before it does, so growth cannot look like a shrink. */
	uint64_t expected = atomic_load(&source->backend.size);
	uint64_t actual = expected;

	if (source->kind == SOURCE_MEMORY || source->type->measure(source, &actual) < 0)
		return;
	if (actual < expected && source_set_fatal_error(source, BACKEND_SHRUNK))
		log_error("%s has shrunk from %" PRIu64 " to %" PRIu64 " bytes, so all its I/O now "
			  "fails; find what shrank it, check the data, then export it again",
			  source->name, expected, actual);
	if (has_lost_canary(source) && source_set_fatal_error(source, BACKEND_SHRUNK))
		log_error("%s has shrunk and grown again, so all its I/O now fails; find what "
			  "truncated it, check the data, then export it again",
			  source->name);
}

/* Brings the source, the mapping and then the backend to `size`. */
static int extend(struct source *source, uint64_t actual, uint64_t size, struct error *error)
{
	int err = mapping_check_room(source, size, error);

	if (err < 0)
		return err;
	if (source->kind == SOURCE_MEMORY || source->backend.pinning.is_writable)
		err = ram_allocate(source, size, error);
	else if (actual < size && ftruncate(source->fd, (off_t)size) != 0)
		err = error_set(error, -errno, "%s; choose a size that its file system allows",
				strerror(errno));
	if (err == 0)
		err = mapping_extend(source, size, error);
	if (err == 0)
		atomic_store(&source->backend.size, size);
	return err;
}

void size_check(struct backend *backend)
{
	struct source *source = source_of(backend);
	struct error error;
	uint64_t actual = 0;

	pthread_mutex_lock(&source->resize_lock);
	size_detect_shrink(source);
	if (!source_has_failed(source) && source->type->measure(source, &actual) == 0 &&
	    actual > atomic_load(&backend->size) && extend(source, actual, actual, &error) < 0)
		log_limited(LOG_LEVEL_WARNING, "%s has grown to %s, but its export has not: %s",
			    source->name, size_text(actual).text, error.text);
	pthread_mutex_unlock(&source->resize_lock);
}

static int grow_locked(struct source *source, uint64_t size, struct error *error)
{
	uint64_t current = atomic_load(&source->backend.size);
	uint64_t actual = 0;
	int err = source->type->measure(source, &actual);

	size_detect_shrink(source);
	if (err < 0 || source_has_failed(source))
		return error_set(error, -EIO, "it has failed; see the server's log");
	if (size < current)
		return error_set(error, -EINVAL,
				 "an export never shrinks; give at least %" PRIu64 " bytes",
				 current);
	if (size > actual && source->kind == SOURCE_DEVICE)
		return error_set(error, -EINVAL,
				 "the device has only %s; grow it first, as with lvextend",
				 size_text(actual).text);
	if (size > actual && source->backend.is_read_only)
		return error_set(error, -EROFS,
				 "the export is read-only; grow the file itself first");
	if (source->kind == SOURCE_HUGETLBFS && size % source->page_bytes != 0)
		return error_set(error, -EINVAL, "it is on hugetlbfs; give a multiple of %s",
				 size_text(source->page_bytes).text);
	return extend(source, actual, max_u64(size, actual), error);
}

int size_grow(struct source *source, uint64_t size, struct error *error)
{
	pthread_mutex_lock(&source->resize_lock);
	int err = grow_locked(source, size, error);

	pthread_mutex_unlock(&source->resize_lock);
	return err;
}
