/* A source's size: the RAM and the mapping that go with it, growth, and noticing a shrink. */
#include <fcntl.h>
#include <inttypes.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/pages.h"
#include "common/base/quantity.h"
#include "common/base/random.h"
#include "server/backend/source.h"

/* Allocating a source that lives in RAM, without running the host out of memory. */

/* The number after `label` in a small file, or UINT64_MAX. */
static uint64_t read_number(const char *path, const char *label)
{
	char text[4096], *end;

	if (host_read_text(path, text, sizeof(text)) < 0)
		return UINT64_MAX;

	const char *found = strstr(text, label);

	if (found == NULL)
		return UINT64_MAX;

	uint64_t number = strtoull(found + strlen(label), &end, 10);

	return end > found + strlen(label) ? number : UINT64_MAX;
}

static uint64_t read_group_number(const char *group, const char *file, const char *label)
{
	char path[PATH_MAX];

	text_format(path, sizeof(path), "/sys/fs/cgroup%s/memory.%s", group, file);
	return read_number(path, label);
}

/* What the group's limit leaves, if its page cache is dropped. */
static uint64_t group_room(const char *group)
{
	uint64_t limit =
		min_u64(read_group_number(group, "max", ""), read_group_number(group, "high", ""));

	if (limit == UINT64_MAX)
		return limit;

	uint64_t used = read_group_number(group, "current", "");

	used -= min_u64(used, read_group_number(group, "stat", "\ninactive_file "));
	used -= min_u64(used, read_group_number(group, "stat", "\nactive_file "));
	return limit - min_u64(limit, used);
}

/* Going past this would not fail, but get the server killed. */
static uint64_t control_group_room(void)
{
	char groups[PATH_MAX];
	uint64_t room = UINT64_MAX;

	if (host_read_text("/proc/self/cgroup", groups, sizeof(groups)) < 0 ||
	    strncmp(groups, "0::/", strlen("0::/")) != 0)
		return room;
	for (char *end = groups + strlen(groups); end != NULL; end = strrchr(groups, '/')) {
		*end = '\0';
		room = min_u64(room, group_room(groups + strlen("0::")));
	}
	return room;
}

uint64_t ram_available_bytes(void)
{
	uint64_t available_kib = read_number("/proc/meminfo", "MemAvailable:");

	return min_u64(min_u64(available_kib, UINT64_MAX / KIB) * KIB, control_group_room());
}

uint64_t ram_missing_bytes(const struct source *source, uint64_t size)
{
	struct stat status;

	if (fstat(source->fd, &status) != 0)
		return size;
	return size - min_u64(size, (uint64_t)status.st_blocks * S_BLKSIZE);
}

int ram_allocate(const struct source *source, uint64_t size, struct error *error)
{
	uint64_t missing = ram_missing_bytes(source, size);
	uint64_t available = ram_available_bytes();
	int err = 0;

	if (source->kind != SOURCE_HUGETLBFS && missing > available)
		return error_set(error, -ENOMEM,
				 "it needs %s of RAM and only %s is available; choose a smaller "
				 "size, or export a file on a disk",
				 size_text(missing).text, size_text(available).text);
	do {
		err = errno_unless(fallocate(source->fd, 0, 0, (off_t)size) == 0);
	} while (err == -EINTR);
	if (err < 0)
		return error_set(error, err,
				 "its missing %s cannot be allocated: %s; make room, or choose a "
				 "smaller size",
				 size_text(missing).text, strerror(-err));
	return 0;
}

/* Shows a source in memory. One that has no write(), or no need of it, is kept mapped whole. */

/* Room to grow in. It costs nothing, unless address space is rationed. */
static uint64_t wanted_headroom(uint64_t size)
{
	uint64_t headroom = max_u64(min_u64(3 * size, KIB * GIB), 64 * GIB);
	struct rlimit limit;

	if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
		headroom = min_u64(headroom, limit.rlim_cur / 16);
	return min_u64(headroom, SIZE_MAX / 16);
}

static int reserve(struct source *source, uint64_t size, struct error *error)
{
	struct mapping *mapping = &source->mapping;
	size_t page = source->page_bytes;

	for (uint64_t headroom = wanted_headroom(size); size < SIZE_MAX / 2; headroom /= 4) {
		size_t room = round_up(size + headroom, page);

		mapping->base = pages_reserve_at_random(room, max_u64(page, HUGE_PAGE_BYTES));
		if (mapping->base != NULL) {
			mapping->room_bytes = room;
			return 0;
		}
		if (headroom == 0)
			break;
	}
	return error_set(error, -ENOMEM,
			 "there is no address space to map its %s; raise 'ulimit -v' or LimitAS=",
			 size_text(size).text);
}

static int mapping_check_room(const struct source *source, uint64_t size, struct error *error)
{
	if (source->mapping.base == NULL || size <= source->mapping.room_bytes)
		return 0;
	return error_set(error, -ENOMEM,
			 "its mapping has room for only %s; export it again at the new size",
			 size_text(source->mapping.room_bytes).text);
}

/* Clients order their own accesses to an export's contents, which ThreadSanitizer cannot see. */
#ifdef __SANITIZE_THREAD__
void AnnotateBenignRaceSized(const char *file, int line, const void *start, size_t size,
			     const char *description);
#define ORDERED_BY_CLIENTS(start, size)                                                            \
	AnnotateBenignRaceSized(__FILE__, __LINE__, start, size, "an export's contents")
#else
#define ORDERED_BY_CLIENTS(start, size)
#endif

int mapping_show(const struct source *source, void *start, uint64_t offset, size_t length,
		 bool is_writable, struct error *error)
{
	if (start == NULL ||
	    mmap(start, length, PROT_READ | (is_writable ? PROT_WRITE : 0),
		 MAP_SHARED | MAP_FIXED | MAP_NORESERVE, source->fd, (off_t)offset) == MAP_FAILED)
		return error_set(error, -ENOMEM,
				 "it cannot be mapped (%s); check 'ulimit -v' and vm.max_map_count",
				 strerror(errno));
	madvise(start, length, MADV_DONTDUMP);
	/* In a child, the mapping would keep the source's locks alive. */
	madvise(start, length, MADV_DONTFORK);
	ORDERED_BY_CLIENTS(start, length);
	return 0;
}

static int mapping_extend(struct source *source, uint64_t size, struct error *error)
{
	struct mapping *mapping = &source->mapping;
	size_t start = mapping->mapped_bytes, end = round_up(size, source->page_bytes);

	if (mapping->base == NULL || end <= start)
		return 0;

	int err = mapping_show(source, mapping->base + start, start, end - start,
			       !source->backend.is_read_only, error);

	if (err == 0)
		mapping->mapped_bytes = end;
	return err;
}

void mapping_close(struct source *source)
{
	pages_unmap(source->mapping.base, source->mapping.room_bytes);
	source->mapping = (struct mapping){0};
}

int mapping_open(struct source *source, struct error *error)
{
	bool is_needed = source->kind == SOURCE_MEMORY ||
			 (source->kind == SOURCE_HUGETLBFS && !source->backend.is_read_only);
	int err = is_needed ? reserve(source, source->backend.size, error) : 0;

	return err < 0 ? err : mapping_extend(source, source->backend.size, error);
}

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

	/* With no waiters this only compares the word, for less than process_vm_readv(). */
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
