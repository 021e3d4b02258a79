/* Finds, creates and opens what an export names. */
#include <fcntl.h>
#include <libgen.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "server/backend/file_backend.h"

#define MEMORY_PREFIX "memory:"

int source_reopen(int fd, int flags)
{
	char path[32];

	text_format(path, sizeof(path), "/proc/self/fd/%d", fd);

	int new_fd = open(path, flags | O_CLOEXEC);

	return new_fd >= 0 ? new_fd : -errno;
}

static int explain_bad_path(int err, struct error *error)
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

static int explain_refusal(const struct file_backend *file, int path_fd, int err,
			   struct error *error)
{
	if (err != -EACCES && err != -EPERM && err != -EROFS && err != -ETXTBSY)
		return error_set(error, err, "%s; check that other programs can open it",
				 strerror(-err));

	int fd = file->backend.is_read_only ? err : source_reopen(path_fd, O_RDONLY);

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

static bool is_write_protected(int device_fd)
{
	int is_protected = 0;

	return ioctl(device_fd, BLKROGET, &is_protected) == 0 && is_protected;
}

/* `path_fd` is O_PATH: to really open a FIFO or a tape just to look would hang, or worse. */
static int open_existing(struct file_backend *file, int path_fd, struct error *error)
{
	struct stat status;

	if (fstat(path_fd, &status) != 0)
		return explain_bad_path(-errno, error);
	if (check_type(status.st_mode, error) < 0)
		return -EINVAL;

	bool is_device = S_ISBLK(status.st_mode);
	bool is_read_only = file->backend.is_read_only;
	int fd = source_reopen(path_fd,
			       (is_read_only ? O_RDONLY : O_RDWR) | (is_device ? O_EXCL : 0));

	if (fd == -EBUSY && is_device)
		return device_explain_busy(file->name, status.st_rdev, error);
	if (fd < 0)
		return explain_refusal(file, path_fd, fd, error);
	file->fd = fd;
	file->kind = is_device ? FILE_KIND_DEVICE : FILE_KIND_REGULAR;
	if (is_device && !is_read_only && is_write_protected(fd))
		return explain_refusal(file, path_fd, -EROFS, error);
	return source_lock(file, error);
}

static int sync_new_file(const struct file_backend *file)
{
	if (fsync(file->fd) != 0)
		return -errno;

	int err = file_sync_directory(file->name);

	return err == -EINVAL ? 0 : err; /* some file systems cannot sync a directory */
}

static int refuse_read_only_creation(struct error *error)
{
	return error_set(error, -ENOENT,
			 "it does not exist, and a read-only export creates nothing; check the "
			 "path, or leave out --read-only");
}

static int explain_failed_creation(int err, struct error *error)
{
	return error_set(
		error, err,
		"it cannot be created: %s; check that its directory exists and is writable",
		strerror(-err));
}

static int create(struct file_backend *file, uint64_t size, struct error *error)
{
	if (file->backend.is_read_only)
		return refuse_read_only_creation(error);
	file->fd = open(file->name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (file->fd < 0 && errno == EEXIST)
		return error_set(error, -EEXIST,
				 "it is a link to nothing, or has only just appeared; check it");
	if (file->fd < 0)
		return explain_failed_creation(-errno, error);

	int err = source_lock(file, error);

	if (err < 0)
		return err;
	file->backend.was_created = true;
	if (ftruncate(file->fd, (off_t)size) != 0)
		return error_set(error, -errno,
				 "it cannot be given a size of %s: %s; choose one that its file "
				 "system allows (on hugetlbfs, whole huge pages)",
				 size_text(size).text, strerror(errno));
	err = sync_new_file(file);
	if (err < 0)
		return error_set(error, err,
				 "the new file cannot be synced: %s; check its directory and disk",
				 strerror(-err));
	log_info("created %s, blank, of %s", file->name, size_text(size).text);
	return 0;
}

/* No ioctl gives it. A partition has its disk's. */
static uint32_t discard_granularity(int device_fd)
{
	static const char *const queues[] = {"queue", "../queue"};
	struct stat status = {0};
	char path[96], text[16] = "";

	fstat(device_fd, &status);
	for (size_t i = 0; i < ARRAY_LENGTH(queues) && text[0] == '\0'; i++) {
		text_format(path, sizeof(path), "/sys/dev/block/%u:%u/%s/discard_granularity",
			    major(status.st_rdev), minor(status.st_rdev), queues[i]);
		host_read_text(path, text, sizeof(text));
	}
	return (uint32_t)strtoul(text, NULL, 10);
}

static void read_limits(struct file_backend *file)
{
	struct block_limits *limits = &file->backend.limits;

	if (file->kind == FILE_KIND_DEVICE) {
		ioctl(file->fd, BLKSSZGET, &limits->logical_block_size);
		ioctl(file->fd, BLKPBSZGET, &limits->physical_block_size);
		ioctl(file->fd, BLKIOMIN, &limits->minimum_io_size);
		ioctl(file->fd, BLKIOOPT, &limits->optimal_io_size);
		limits->discard_granularity = discard_granularity(file->fd);
	}
	/* Only whole pages are trimmed. */
	limits->discard_granularity = (uint32_t)max_u64(limits->discard_granularity, getpagesize());
}

static int examine(struct file_backend *file, struct error *error)
{
	struct statfs file_system = {0};
	uint64_t size = 0;
	int err = size_measure(file, &size);

	if (err == 0 && file->kind == FILE_KIND_REGULAR)
		err = errno_unless(fstatfs(file->fd, &file_system) == 0);
	if (err < 0)
		return error_set(error, err, "it cannot be examined: %s; check the kernel's log",
				 strerror(-err));
	file->backend.size = size;
	read_limits(file);
	file->file_system = (uint32_t)file_system.f_type;
	if (file->file_system == TMPFS_MAGIC)
		file->kind = FILE_KIND_TMPFS;
	if (file->file_system == HUGETLBFS_MAGIC) {
		file->kind = FILE_KIND_HUGETLBFS;
		file->page_bytes = (size_t)file_system.f_bsize;
	}
	return 0;
}

static int open_path(struct file_backend *file, const struct backend_settings *settings,
		     struct error *error)
{
	int path_fd = open(settings->source, O_PATH | O_CLOEXEC);
	int err;

	if (path_fd >= 0)
		err = open_existing(file, path_fd, error);
	else if (errno == ENOENT && settings->size > 0 && !settings->must_exist)
		err = create(file, settings->size, error);
	else
		err = explain_bad_path(-errno, error);
	if (err == -EBUSY && path_fd >= 0)
		err = source_explain_holder(path_fd, error);
	fd_close(&path_fd);
	return err < 0 ? err : examine(file, error);
}

int source_open(struct file_backend *file, const struct backend_settings *settings,
		struct error *error)
{
	size_t prefix_length = strlen(MEMORY_PREFIX);
	int err = strncmp(settings->source, MEMORY_PREFIX, prefix_length) == 0
			  ? memory_open(file, settings->source + prefix_length, error)
			  : open_path(file, settings, error);

	if (err == 0 && settings->size > 0 && settings->size != file->backend.size)
		log_warning("%s keeps its size of %s, since --size only creates a missing file; "
			    "to grow it, use 'rdma-nbd-server resize'",
			    file->name, size_text(file->backend.size).text);
	return err;
}

static int check_creation(const struct backend_settings *settings, struct error *error)
{
	char copy[PATH_MAX];

	if (settings->is_read_only)
		return refuse_read_only_creation(error);
	text_copy(copy, sizeof(copy), settings->source);
	if (faccessat(AT_FDCWD, dirname(copy), W_OK | X_OK, AT_EACCESS) != 0)
		return explain_failed_creation(-errno, error);
	return 0;
}

int source_check(const struct backend_settings *settings, struct error *error)
{
	struct stat status;
	uint64_t size;

	if (source_is_memory(settings->source))
		return memory_parse_size(settings->source + strlen(MEMORY_PREFIX), &size, error);
	if (stat(settings->source, &status) != 0)
		return errno == ENOENT && settings->size > 0 ? check_creation(settings, error)
							     : explain_bad_path(-errno, error);
	if (check_type(status.st_mode, error) < 0)
		return -EINVAL;
	if (faccessat(AT_FDCWD, settings->source, settings->is_read_only ? R_OK : R_OK | W_OK,
		      AT_EACCESS) != 0)
		return error_set(error, -errno, "%s; change its permissions%s", strerror(errno),
				 settings->is_read_only ? "" : ", or make the export read-only");
	return 0;
}
