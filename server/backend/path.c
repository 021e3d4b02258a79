#include "server/backend/path.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int fd_reopen(int fd, int flags)
{
	char path[32];

	text_format(path, sizeof(path), "/proc/self/fd/%d", fd);

	int new_fd = open(path, flags | O_CLOEXEC);

	return new_fd >= 0 ? new_fd : -errno;
}

int path_explain_lookup(int err, struct error *error)
{
	if (err == -ENOENT)
		return error_set(error, err,
				 "it does not exist; check the path, or give --size to create it");
	if (err == -EACCES)
		return error_set(
			error, err,
			"permission denied for a directory on its path; check their modes, "
			"or run as another user");
	return error_set(error, err, "%s; check the path", strerror(-err));
}

int path_explain_refusal(const struct source *source, int path_fd, int err, struct error *error)
{
	if (err != -EACCES && err != -EPERM && err != -EROFS && err != -ETXTBSY)
		return error_set(error, err, "%s; check that other programs can open it",
				 strerror(-err));

	int fd = source->backend.is_read_only ? err : fd_reopen(path_fd, O_RDONLY);

	if (fd < 0)
		return error_set(error, err,
				 "it may not be read (%s); change its permissions, or run as "
				 "another user",
				 strerror(-err));
	close(fd);
	return error_set(error, err,
			 "it may be read but not written (%s); give --read-only, or make it "
			 "writable",
			 strerror(-err));
}

static const char *describe_type(mode_t mode)
{
	if (S_ISDIR(mode))
		return "a directory";
	if (S_ISFIFO(mode))
		return "a FIFO";
	return S_ISSOCK(mode) ? "a socket" : "a character device";
}

static int check_type(mode_t mode, struct error *error)
{
	if (S_ISREG(mode) || S_ISBLK(mode))
		return 0;
	return error_set(error, -EINVAL,
			 "it is %s; give a regular file, a block device or memory:SIZE",
			 describe_type(mode));
}

int path_check_type(int path_fd, mode_t type, struct error *error)
{
	struct stat status;

	if (fstat(path_fd, &status) != 0)
		return path_explain_lookup(-errno, error);
	if (check_type(status.st_mode, error) < 0)
		return -EINVAL;
	if ((status.st_mode & S_IFMT) != type)
		return error_set(error, -EAGAIN,
				 "it was replaced while it was being opened; try again");
	return 0;
}

int path_check(const struct backend_settings *settings, struct error *error)
{
	struct stat status;

	if (stat(settings->source, &status) != 0)
		return path_explain_lookup(-errno, error);
	if (check_type(status.st_mode, error) < 0)
		return -EINVAL;
	if (faccessat(AT_FDCWD, settings->source, settings->is_read_only ? R_OK : R_OK | W_OK,
		      AT_EACCESS) != 0)
		return error_set(error, -errno, "%s; change its permissions%s", strerror(errno),
				 settings->is_read_only ? "" : ", or make the export read-only");
	return 0;
}
