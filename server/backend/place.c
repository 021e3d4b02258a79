#include "server/backend/place.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/file.h"
#include "server/backend/path.h"

#define UNFINISHED ".part"

bool place_has_name(const struct source *source)
{
	struct statx status;

	return statx(source->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_NLINK, &status) !=
		       0 ||
	       status.stx_nlink > 0;
}

bool place_is_deleted(const struct source *source)
{
	return source->had_name && (atomic_load(&source->is_hidden) || !place_has_name(source));
}

/* Where the kernel has it now, or last had it. */
static struct file_path present_path(const struct source *source)
{
	struct file_path path = {""};
	char handle[32];

	text_format(handle, sizeof(handle), "/proc/self/fd/%d", source->fd);
	if (readlink(handle, path.text, sizeof(path.text) - 1) < 0)
		text_copy(path.text, sizeof(path.text), source->name);
	return path;
}

/* NFS and FUSE keep a deleted file under such a name, until it is closed. */
static bool is_hiding_place(const char *path)
{
	const char *name = strrchr(path, '/') ?: path;

	return strncmp(name, "/.nfs", strlen("/.nfs")) == 0 ||
	       strncmp(name, "/.fuse_hidden", strlen("/.fuse_hidden")) == 0;
}

static bool leads_to(const char *path, const struct stat *status)
{
	struct stat found;

	if (stat(path, &found) != 0)
		return false;
	if (S_ISBLK(status->st_mode))
		return S_ISBLK(found.st_mode) && found.st_rdev == status->st_rdev;
	return found.st_dev == status->st_dev && found.st_ino == status->st_ino;
}

static enum backend_place explain(struct source *source, const struct stat *status,
				  struct error *problem)
{
	struct file_path path = present_path(source);
	bool is_hidden = is_hiding_place(path.text);
	char handle[64];

	text_format(handle, sizeof(handle), "/proc/%d/fd/%d", getpid(), source->fd);
	atomic_store(&source->is_hidden, is_hidden);
	if (!is_hidden && leads_to(path.text, status)) {
		error_set(problem, -ENOENT,
			  "%.250s no longer leads to its source, which is at %.250s, so a restart "
			  "would not find it; put it back, or export it by that path",
			  source->name, path.text);
		return BACKEND_MOVED;
	}
	if (source->kind == SOURCE_DEVICE || (status->st_nlink > 0 && !is_hidden)) {
		error_set(problem, -ENOENT,
			  "%.250s no longer leads to its source, which is still open as %s, so a "
			  "restart would not find it; check the path's mounts, links and devices",
			  source->name, handle);
		return BACKEND_MOVED;
	}
	error_set(problem, -ENOENT,
		  "%.250s was deleted or replaced, so flushes fail, and only this export holds its "
		  "data; rescue it with 'rdma-nbd-server move', or detach its writers and use 'cp "
		  "--sparse=always %s NEW-FILE'",
		  source->name, handle);
	return BACKEND_DELETED;
}

enum backend_place place_locate(struct backend *backend, struct error *problem)
{
	struct source *source = source_of(backend);
	struct stat status;

	/* A source that cannot even be examined fails its I/O, which says so. */
	if (source->kind == SOURCE_MEMORY || fstat(source->fd, &status) != 0 ||
	    leads_to(source->name, &status)) {
		atomic_store(&source->is_hidden, false);
		return BACKEND_IN_PLACE;
	}
	return explain(source, &status, problem);
}

/* Rescuing. */

/* On a file system that can share blocks, this takes no time and no space. */
static int copy_sparsely(int from, int to, off_t size)
{
	off_t start = 0;

	while ((start = lseek(from, start, SEEK_DATA)) >= 0) {
		off_t end = lseek(from, start, SEEK_HOLE), to_offset = start;

		do {
			ssize_t done = end < 0 ? -1
					       : copy_file_range(from, &start, to, &to_offset,
								 (size_t)(end - start), 0);

			if (done <= 0)
				return done < 0 ? -errno : -EIO;
		} while (start < end);
	}
	return errno_unless(errno == ENXIO && ftruncate(to, size) == 0 && fsync(to) == 0);
}

/* Beside where it was. If that directory has gone too, in the nearest one above it. */
static struct file_path rescue_template(const struct source *source)
{
	struct file_path old = present_path(source), path;
	char *directory = dirname(old.text);

	while (access(directory, F_OK) != 0 && strlen(directory) > 1)
		directory = dirname(directory);
	text_format(path.text, sizeof(path.text), "%s/%.200s.rescued-XXXXXX" UNFINISHED, directory,
		    strrchr(source->name, '/') != NULL ? strrchr(source->name, '/') + 1
						       : source->name);
	return path;
}

int place_rescue(struct backend *backend, struct error *error)
{
	const struct source *source = source_of(backend);
	struct file_path draft = rescue_template(source);
	int to = mkostemps(draft.text, strlen(UNFINISHED), O_CLOEXEC);
	int from = to < 0 ? -errno : fd_reopen(source->fd, O_RDONLY);
	int err = from < 0 ? from : copy_sparsely(from, to, (off_t)atomic_load(&backend->size));
	struct file_path copy = draft;

	copy.text[strlen(copy.text) - strlen(UNFINISHED)] = '\0';
	if (err == 0)
		err = errno_unless(rename(draft.text, copy.text) == 0);
	if (err < 0 && to >= 0)
		unlink(draft.text);
	fd_close(&from);
	fd_close(&to);
	if (err < 0)
		return error_set(
			error, err,
			"its source had been deleted, and cannot be copied to %.300s (%s), "
			"so its data is gone; restore it from a backup",
			copy.text, strerror(-err));
	file_sync_directory(copy.text);
	return error_set(error, -ENOENT,
			 "its source had been deleted, so its data was saved as %.300s; export "
			 "that, or delete it",
			 copy.text);
}
