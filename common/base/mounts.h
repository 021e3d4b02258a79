/* The block devices that are mounted in this process's mount namespace. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

struct mount_entry {
	char source[PATH_MAX]; /* the device's node, with links resolved */
	dev_t device;
	char directory[PATH_MAX];
};

typedef bool mount_filter_fn(const struct mount_entry *mount, const void *context);

/* Blocks. Finds the first mount that `is_wanted` accepts. */
bool mount_find(mount_filter_fn *is_wanted, const void *context, struct mount_entry *mount);
