/* Checks that an open source's path still leads to it. */
#include <sys/stat.h>
#include <unistd.h>

#include "server/backend/file_backend.h"

static bool leads_to(const char *path, const struct stat *source)
{
	struct stat found;

	if (stat(path, &found) != 0)
		return false;
	if (S_ISBLK(source->st_mode))
		return S_ISBLK(found.st_mode) && found.st_rdev == source->st_rdev;
	return found.st_dev == source->st_dev && found.st_ino == source->st_ino;
}

static enum backend_place explain(const struct file_backend *file, const struct stat *source,
				  struct error *trouble)
{
	char handle[64], path[PATH_MAX] = "";

	text_format(handle, sizeof(handle), "/proc/%d/fd/%d", getpid(), file->fd);
	if (readlink(handle, path, sizeof(path) - 1) > 0 && leads_to(path, source)) {
		error_set(trouble, -ENOENT,
			  "%.250s no longer leads to its source, which is at %.250s, so a restart "
			  "would not find it; put it back, or export it by that path",
			  file->name, path);
		return BACKEND_MOVED;
	}
	if (file->kind == FILE_KIND_DEVICE || source->st_nlink > 0) {
		error_set(trouble, -ENOENT,
			  "%.250s no longer leads to its source, which is still open as %s, so a "
			  "restart would not find it; check the path's mounts, links and devices",
			  file->name, handle);
		return BACKEND_MOVED;
	}
	error_set(trouble, -ENOENT,
		  "%.250s was deleted or replaced, so its data ends when this export is closed; "
		  "detach its writers, then rescue it with 'cp --sparse=always %s NEW-FILE'",
		  file->name, handle);
	return BACKEND_DELETED;
}

enum backend_place place_locate(struct backend *backend, struct error *trouble)
{
	const struct file_backend *file = file_backend_of(backend);
	struct stat source;

	/* A source that cannot even be examined fails its I/O, which says so. */
	if (file->kind == FILE_KIND_MEMORY || fstat(file->fd, &source) != 0 ||
	    leads_to(file->name, &source))
		return BACKEND_IN_PLACE;
	return explain(file, &source, trouble);
}
