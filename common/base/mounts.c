#include "common/base/mounts.h"

#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/util.h"

/* Looks only at sources in /dev, since any other path may lie on a file system that hangs. */
static bool describe(const struct mntent *line, struct mount_entry *mount)
{
	struct stat status;

	if (strncmp(line->mnt_fsname, "/dev/", strlen("/dev/")) != 0 ||
	    realpath(line->mnt_fsname, mount->source) == NULL || stat(mount->source, &status) < 0)
		return false;
	mount->device = status.st_rdev;
	text_copy(mount->directory, sizeof(mount->directory), line->mnt_dir);
	return true;
}

bool mount_find(mount_filter_fn *is_wanted, const void *context, struct mount_entry *mount)
{
	FILE *table = setmntent("/proc/self/mounts", "re");
	char strings[2 * PATH_MAX];
	struct mntent line;
	bool is_found = false;

	if (table == NULL)
		return false;
	while (!is_found && getmntent_r(table, &line, strings, sizeof(strings)) != NULL)
		is_found = describe(&line, mount) && is_wanted(mount, context);
	endmntent(table);
	return is_found;
}
