#include "common/base/file.h"

#include <fcntl.h>
#include <libgen.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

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
