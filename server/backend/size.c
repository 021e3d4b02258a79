#include "server/backend/size.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "server/backend/ram.h"
#include "server/backend/window.h"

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
}

/* Brings the source, the mapping and then the backend to `size`. */
static int extend(struct source *source, uint64_t actual, uint64_t size, struct error *error)
{
	int err = window_check_room(source, size, error);

	if (err < 0)
		return err;
	if (source->kind == SOURCE_MEMORY || source->backend.window.is_writable)
		err = ram_allocate(source, size, error);
	else if (actual < size && ftruncate(source->fd, (off_t)size) != 0)
		err = error_set(error, -errno, "%s; choose a size that its file system allows",
				strerror(errno));
	if (err == 0)
		err = window_extend(source, size, error);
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
