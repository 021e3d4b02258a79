/* Checks that an open source's path still leads to it. */
#include <sys/stat.h>
#include <unistd.h>

#include "server/backend/backing.h"

static bool leads_to(const char *path, const struct stat *source)
{
	struct stat found;

	if (stat(path, &found) != 0)
		return false;
	if (S_ISBLK(source->st_mode))
		return S_ISBLK(found.st_mode) && found.st_rdev == source->st_rdev;
	return found.st_dev == source->st_dev && found.st_ino == source->st_ino;
}

static enum store_place explain(const struct backing *backing, const struct stat *source,
				struct error *trouble)
{
	char handle[64], path[PATH_MAX] = "";

	text_format(handle, sizeof(handle), "/proc/%d/fd/%d", getpid(), backing->fd);
	if (readlink(handle, path, sizeof(path) - 1) > 0 && leads_to(path, source)) {
		error_set(trouble, -ENOENT,
			  "%.250s no longer leads to its source, which is at %.250s, so a restart "
			  "would not find it; put it back, or export it by that path",
			  backing->name, path);
		return STORE_MOVED;
	}
	if (backing->medium == MEDIUM_DEVICE || source->st_nlink > 0) {
		error_set(trouble, -ENOENT,
			  "%.250s no longer leads to its source, which is still open as %s, so a "
			  "restart would not find it; check the path's mounts, links and devices",
			  backing->name, handle);
		return STORE_MOVED;
	}
	error_set(trouble, -ENOENT,
		  "%.250s was deleted or replaced, so its data ends when this export is closed; "
		  "detach its writers, then rescue it with 'cp --sparse=always %s NEW-FILE'",
		  backing->name, handle);
	return STORE_DELETED;
}

enum store_place place_locate(struct store *store, struct error *trouble)
{
	const struct backing *backing = backing_of(store);
	struct stat source;

	/* A source that cannot even be examined fails its I/O, which says so. */
	if (backing->medium == MEDIUM_MEMORY || fstat(backing->fd, &source) != 0 ||
	    leads_to(backing->name, &source))
		return STORE_IN_PLACE;
	return explain(backing, &source, trouble);
}
