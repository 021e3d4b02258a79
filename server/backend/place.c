#include "server/backend/place.h"

#include <sys/stat.h>
#include <unistd.h>

static bool leads_to(const char *path, const struct stat *status)
{
	struct stat found;

	if (stat(path, &found) != 0)
		return false;
	if (S_ISBLK(status->st_mode))
		return S_ISBLK(found.st_mode) && found.st_rdev == status->st_rdev;
	return found.st_dev == status->st_dev && found.st_ino == status->st_ino;
}

static enum backend_place explain(const struct source *source, const struct stat *status,
				  struct error *problem)
{
	char handle[64], path[PATH_MAX] = "";

	text_format(handle, sizeof(handle), "/proc/%d/fd/%d", getpid(), source->fd);
	if (readlink(handle, path, sizeof(path) - 1) > 0 && leads_to(path, status)) {
		error_set(problem, -ENOENT,
			  "%.250s no longer leads to its source, which is at %.250s, so a restart "
			  "would not find it; put it back, or export it by that path",
			  source->name, path);
		return BACKEND_MOVED;
	}
	if (source->kind == SOURCE_DEVICE || status->st_nlink > 0) {
		error_set(problem, -ENOENT,
			  "%.250s no longer leads to its source, which is still open as %s, so a "
			  "restart would not find it; check the path's mounts, links and devices",
			  source->name, handle);
		return BACKEND_MOVED;
	}
	error_set(problem, -ENOENT,
		  "%.250s was deleted or replaced, so its data ends when this export is closed; "
		  "detach its writers, then rescue it with 'cp --sparse=always %s NEW-FILE'",
		  source->name, handle);
	return BACKEND_DELETED;
}

enum backend_place place_locate(struct backend *backend, struct error *problem)
{
	const struct source *source = source_of(backend);
	struct stat status;

	/* A source that cannot even be examined fails its I/O, which says so. */
	if (source->kind == SOURCE_MEMORY || fstat(source->fd, &status) != 0 ||
	    leads_to(source->name, &status))
		return BACKEND_IN_PLACE;
	return explain(source, &status, problem);
}
