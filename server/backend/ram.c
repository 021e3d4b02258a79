#include "server/backend/ram.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/quantity.h"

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

/* Going past this would not fail, but get the server killed. */
static uint64_t control_group_limit(void)
{
	char groups[PATH_MAX], path[PATH_MAX];
	uint64_t limit = UINT64_MAX;

	if (host_read_text("/proc/self/cgroup", groups, sizeof(groups)) < 0 ||
	    strncmp(groups, "0::/", strlen("0::/")) != 0)
		return limit;
	for (char *end = groups + strlen(groups); end != NULL; end = strrchr(groups, '/')) {
		*end = '\0';
		text_format(path, sizeof(path), "/sys/fs/cgroup%s/memory.max",
			    groups + strlen("0::"));
		limit = min_u64(limit, read_number(path, ""));
	}
	return limit;
}

uint64_t ram_available_bytes(void)
{
	uint64_t available_kib = read_number("/proc/meminfo", "MemAvailable:");

	return min_u64(min_u64(available_kib, UINT64_MAX / KIB) * KIB, control_group_limit());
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
