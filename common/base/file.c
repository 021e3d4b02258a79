#include "common/base/file.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/base/host.h"

int file_absolute_path(const char *path, struct file_path *absolute, struct error *error)
{
	char *text = absolute->text;

	text[0] = '\0';
	if (path[0] != '/' && getcwd(text, sizeof(absolute->text)) == NULL)
		return error_set(
			error, -errno,
			"cannot name the current directory: %s; give the absolute path of %s",
			strerror(errno), path);

	const char *slash = strlen(text) > strlen("/") ? "/" : "";

	if (strlen(text) + strlen(slash) + strlen(path) >= sizeof(absolute->text))
		return error_set(error, -ENAMETOOLONG,
				 "the path %.64s... is too long; give one of under %d bytes", path,
				 PATH_MAX);
	text_append(text, sizeof(absolute->text), "%s%s", slash, path);
	return 0;
}

int file_sync_directory(const char *file)
{
	struct file_path copy;

	text_copy(copy.text, sizeof(copy.text), file);

	int fd = open(dirname(copy.text), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	int err = fd >= 0 && fsync(fd) == 0 ? 0 : -errno;

	fd_close(&fd);
	return err;
}

int file_check_room(const char *directory)
{
	struct statvfs space;

	if (faccessat(AT_FDCWD, directory, W_OK, AT_EACCESS) < 0 || statvfs(directory, &space) < 0)
		return -errno;

	bool has_free_blocks = (geteuid() == 0 ? space.f_bfree : space.f_bavail) > 0;

	/* A file system with no limit reports no blocks at all. */
	return has_free_blocks || space.f_blocks == 0 ? 0 : -ENOSPC;
}

/* With one writer the name is fixed, so the next draft replaces one that a kill has left. */
int file_draft_write(struct file_draft *draft, const void *bytes, size_t size)
{
	struct id unique = id_random();

	text_format(draft->draft_path, sizeof(draft->draft_path), "%s.%.8s", draft->path,
		    draft->has_rivals ? id_text(&unique).text : "new");
	draft->fd = open(draft->draft_path,
			 O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC |
				 (draft->has_rivals ? O_EXCL : O_TRUNC),
			 draft->mode);

	ssize_t written = draft->fd >= 0 ? write(draft->fd, bytes, size) : -1;

	return written < 0 ? -errno : (size_t)written < size ? -ENOSPC : 0;
}

int file_draft_commit(struct file_draft *draft, int err)
{
	if (err == 0 && !draft->is_volatile && fsync(draft->fd) < 0)
		err = -errno;
	if (err == 0 && (draft->must_be_new ? link : rename)(draft->draft_path, draft->path) < 0)
		err = -errno;
	if (err < 0 || draft->must_be_new)
		file_draft_discard(draft);
	return err;
}

void file_draft_discard(const struct file_draft *draft)
{
	if (draft->fd >= 0)
		unlink(draft->draft_path);
}
