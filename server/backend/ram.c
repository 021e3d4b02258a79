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
