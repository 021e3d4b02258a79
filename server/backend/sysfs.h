/* A block device's attributes in sysfs. */
#pragma once

#include <sys/types.h>

#include "server/backend/backend.h"

struct sysfs_directory {
	char path[64];
};

struct sysfs_directory sysfs_directory_of(dev_t device);
/* Returns false if the attribute is missing or blank. */
bool sysfs_read(const char *directory, const char *name, char *value, size_t size);
/* An attribute of its request queue, which a partition shares with its disk. 0 if there is none. */
uint32_t sysfs_queue_number(const char *directory, const char *name);
/* Whether it is known to have no volatile write cache. */
bool sysfs_is_write_through(const char *directory);

static inline bool sysfs_is_rotational(const char *directory)
{
	return sysfs_queue_number(directory, "rotational") == 1;
}
