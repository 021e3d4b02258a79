#include "server/backend/sysfs.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>

struct sysfs_directory sysfs_directory_of(dev_t device)
{
	struct sysfs_directory directory;

	text_format(directory.path, sizeof(directory.path), "/sys/dev/block/%u:%u", major(device),
		    minor(device));
	return directory;
}

bool sysfs_read(const char *directory, const char *name, char *value, size_t size)
{
	char path[PATH_MAX];

	text_format(path, sizeof(path), "%s/%s", directory, name);
	return host_read_text(path, value, size) == 0 && value[strspn(value, " ")] != '\0';
}

static bool read_queue(const char *directory, const char *name, char *value, size_t size)
{
	static const char *const queues[] = {"queue", "../queue"};
	char attribute[64];

	for (size_t i = 0; i < ARRAY_LENGTH(queues); i++) {
		text_format(attribute, sizeof(attribute), "%s/%s", queues[i], name);
		if (sysfs_read(directory, attribute, value, size))
			return true;
	}
	return false;
}

uint32_t sysfs_queue_number(const char *directory, const char *name)
{
	char value[16];

	if (!read_queue(directory, name, value, sizeof(value)))
		return 0;
	return (uint32_t)strtoul(value, NULL, 10);
}

bool sysfs_is_write_through(const char *directory)
{
	char value[32];

	return read_queue(directory, "write_cache", value, sizeof(value)) &&
	       strcmp(value, "write through") == 0;
}
