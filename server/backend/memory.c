/* Sources that live in RAM. memory:SIZE is a tmpfs file with no name. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/quantity.h"
#include "server/backend/file_backend.h"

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

uint64_t memory_available_bytes(void)
{
	uint64_t available_kib = read_number("/proc/meminfo", "MemAvailable:");

	return min_u64(min_u64(available_kib, UINT64_MAX / KIB) * KIB, control_group_limit());
}

uint64_t memory_missing_bytes(const struct file_backend *file, uint64_t size)
{
	struct stat status;

	if (fstat(file->fd, &status) != 0)
		return size;
	return size - min_u64(size, (uint64_t)status.st_blocks * S_BLKSIZE);
}

int memory_allocate(const struct file_backend *file, uint64_t size, struct error *error)
{
	uint64_t missing = memory_missing_bytes(file, size);
	uint64_t available = memory_available_bytes();
	int err = 0;

	if (file->kind != FILE_KIND_HUGETLBFS && missing > available)
		return error_set(error, -ENOMEM,
				 "it needs %s of RAM and only %s is available; choose a smaller "
				 "size, or export a file on a disk",
				 size_text(missing).text, size_text(available).text);
	do {
		err = errno_unless(fallocate(file->fd, 0, 0, (off_t)size) == 0);
	} while (err == -EINTR);
	if (err < 0)
		return error_set(error, err,
				 "its missing %s cannot be allocated: %s; make room, or choose a "
				 "smaller size",
				 size_text(missing).text, strerror(-err));
	return 0;
}

int memory_parse_size(const char *text, uint64_t *size, struct error *error)
{
	int err = size_parse(text, size, error);

	if (err == 0 && *size == 0)
		return error_set(error, -EINVAL, "it would be empty; give a size such as 1G");
	return err;
}

int memory_open(struct file_backend *file, const char *text, struct error *error)
{
	uint64_t size;
	int err = memory_parse_size(text, &size, error);

	if (err < 0)
		return err;
	file->kind = FILE_KIND_MEMORY;
	file->backend.size = size;
	file->fd = memfd_create("rdma-nbd", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	/* With the seal, its mapping can never raise SIGBUS. */
	if (file->fd < 0 || fcntl(file->fd, F_ADD_SEALS, F_SEAL_SHRINK) != 0)
		return error_set(error, -errno, "%s; check 'ulimit -n' and the seccomp profile",
				 strerror(errno));
	return memory_allocate(file, size, error);
}
