/* A regular file as a source, on any file system. */
#include <fcntl.h>
#include <libgen.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "server/backend/source.h"

static int open_existing(struct source *source, int path_fd, struct error *error)
{
	int err = path_check_type(path_fd, S_IFREG, error);

	if (err < 0)
		return err;

	int fd = fd_reopen(path_fd, source->backend.is_read_only ? O_RDONLY : O_RDWR);

	if (fd < 0)
		return path_explain_refusal(source, path_fd, fd, error);
	source->fd = fd;
	err = lock_source(source, error);
	return err == -EBUSY ? lock_explain_holder(path_fd, error) : err;
}

/* /dev/shm and /dev/hugepages are file systems of their own, and are meant for files. */
static bool is_among_devices(const char *directory)
{
	char real[PATH_MAX];
	struct stat found, devices;

	return realpath(directory, real) != NULL &&
	       (strcmp(real, "/dev") == 0 || strncmp(real, "/dev/", strlen("/dev/")) == 0) &&
	       stat(real, &found) == 0 && stat("/dev", &devices) == 0 &&
	       found.st_dev == devices.st_dev;
}

static int check_may_create(const struct backend_settings *settings, struct error *error)
{
	char copy[PATH_MAX];

	text_copy(copy, sizeof(copy), settings->source);
	if (settings->is_read_only)
		return error_set(error, -ENOENT,
				 "it does not exist, and a read-only export creates nothing; check "
				 "the path, or leave out --read-only");
	if (is_among_devices(dirname(copy)))
		return error_set(error, -ENOENT,
				 "there is no such device, and no image is created in /dev, which "
				 "ends at the next boot; check the name with 'lsblk'");
	return 0;
}

static int explain_failed_creation(int err, struct error *error)
{
	return error_set(
		error, err,
		"it cannot be created: %s; check that its directory exists and is writable",
		strerror(-err));
}

/* Creating. A new file gets its name only once it is whole, so no failure leaves half of one. */

static int refuse_taken_name(struct error *error)
{
	return error_set(error, -EEXIST,
			 "it is a link to nothing, or has only just appeared; check it");
}

/* `temporary` is left empty, unless the file system has no files without a name. */
static int open_draft(struct source *source, char temporary[PATH_MAX], struct error *error)
{
	text_copy(temporary, PATH_MAX, source->name);
	source->fd = open(dirname(temporary), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
	temporary[0] = '\0';
	if (source->fd < 0 && errno == EOPNOTSUPP) {
		text_format(temporary, PATH_MAX, "%s.XXXXXX", source->name);
		source->fd = mkostemp(temporary, O_CLOEXEC);
	}
	return source->fd < 0 ? explain_failed_creation(-errno, error) : 0;
}

static int link_draft(const struct source *source, const char *temporary)
{
	char handle[64];

	text_format(handle, sizeof(handle), "/proc/self/fd/%d", source->fd);
	/* Some file systems have no links, and others no rename that spares an existing file. */
	return errno_unless(
		linkat(AT_FDCWD, handle, AT_FDCWD, source->name, AT_SYMLINK_FOLLOW) == 0 ||
		(temporary[0] != '\0' && errno != EEXIST &&
		 renameat2(AT_FDCWD, temporary, AT_FDCWD, source->name, RENAME_NOREPLACE) == 0));
}

static int name_draft(struct source *source, const char *temporary, struct error *error)
{
	int err = errno_unless(fsync(source->fd) == 0);

	if (err == 0)
		err = link_draft(source, temporary);
	if (err == -EEXIST)
		return refuse_taken_name(error);
	if (err < 0)
		return explain_failed_creation(err, error);
	source->backend.is_draft = false;
	source->had_name = true;
	source->backend.was_created = true;
	err = file_sync_directory(source->name);
	if (err < 0 && err != -EINVAL) /* some file systems cannot sync a directory */
		return error_set(error, err,
				 "the new file cannot be synced: %s; check its directory and disk",
				 strerror(-err));
	return 0;
}

int file_publish(struct backend *backend, struct error *error)
{
	return backend->is_draft ? name_draft(source_of(backend), "", error) : 0;
}

/* Through the draft's descriptor, the kernel would call the file deleted. */
static int open_by_name(struct source *source, struct error *error)
{
	fd_close(&source->fd);
	source->fd = open(source->name, O_RDWR | O_CLOEXEC);
	return source->fd < 0 ? explain_failed_creation(-errno, error) : 0;
}

static int create(struct source *source, const struct backend_settings *settings,
		  struct error *error)
{
	char temporary[PATH_MAX] = "";
	struct stat status;

	if (lstat(source->name, &status) == 0)
		return refuse_taken_name(error);

	int err = check_may_create(settings, error);

	if (err == 0)
		err = open_draft(source, temporary, error);
	if (err < 0)
		return err;
	if (ftruncate(source->fd, (off_t)settings->size) != 0)
		err = error_set(error, -errno,
				"it cannot be given a size of %s: %s; choose one that its file "
				"system allows (on hugetlbfs, whole huge pages)",
				size_text(settings->size).text, strerror(errno));
	source->backend.is_draft = settings->is_draft && temporary[0] == '\0';
	if (err == 0 && !source->backend.is_draft)
		err = name_draft(source, temporary, error);
	if (err == 0 && !source->backend.is_draft)
		err = open_by_name(source, error);
	if (temporary[0] != '\0')
		unlink(temporary);
	if (err == 0)
		err = lock_source(source, error);
	/* Another program has taken it already, so it is no longer ours to remove. */
	source->backend.was_created &= err != -EBUSY;
	if (err == 0 && !settings->is_draft)
		log_info("created %s, blank, of %s", source->name, size_text(settings->size).text);
	return err;
}

static int file_measure(const struct source *source, uint64_t *size)
{
	struct statx status;

	if (statx(source->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &status) != 0)
		return -errno;
	*size = status.stx_size;
	return 0;
}

static struct backend_space file_measure_space(const struct source *source)
{
	struct statfs file_system;
	struct stat status;

	if (fstat(source->fd, &status) != 0 || fstatfs(source->fd, &file_system) != 0)
		return (struct backend_space){0};
	return (struct backend_space){
		/* A file system with no size, such as ramfs, says that nothing is free. */
		.is_known = file_system.f_blocks > 0,
		.allocated_bytes = (uint64_t)status.st_blocks * S_BLKSIZE,
		.free_bytes = (uint64_t)file_system.f_bavail * (uint64_t)file_system.f_frsize,
	};
}

static int examine(struct source *source, struct error *error)
{
	struct statfs file_system = {0};
	uint64_t size = 0;
	int err = file_measure(source, &size);

	if (err == 0)
		err = errno_unless(fstatfs(source->fd, &file_system) == 0);
	if (err < 0)
		return error_set(error, err, "it cannot be examined: %s; check the kernel's log",
				 strerror(-err));
	source->backend.size = size;
	source->backend.limits.discard_granularity = (uint32_t)getpagesize();
	source->had_name = place_has_name(source);
	source->file_system = (uint32_t)file_system.f_type;
	if (source->file_system == TMPFS_MAGIC)
		source->kind = SOURCE_TMPFS;
	if (source->file_system == HUGETLBFS_MAGIC) {
		source->kind = SOURCE_HUGETLBFS;
		source->page_bytes = (size_t)file_system.f_bsize;
	}
	return 0;
}

static int file_open(struct source *source, const struct backend_settings *settings,
		     struct error *error)
{
	int path_fd = open(settings->source, O_PATH | O_CLOEXEC);
	int err;

	source->kind = SOURCE_FILE;
	if (path_fd >= 0)
		err = open_existing(source, path_fd, error);
	else if (errno == ENOENT && (settings->size > 0 || settings->is_draft) &&
		 !settings->must_exist)
		err = create(source, settings, error);
	else
		err = path_explain_lookup(-errno, error);
	fd_close(&path_fd);
	return err < 0 ? err : examine(source, error);
}

static int check_creation(const struct backend_settings *settings, struct error *error)
{
	char copy[PATH_MAX];

	if (check_may_create(settings, error) < 0)
		return -ENOENT;
	text_copy(copy, sizeof(copy), settings->source);
	if (faccessat(AT_FDCWD, dirname(copy), W_OK | X_OK, AT_EACCESS) != 0)
		return explain_failed_creation(-errno, error);
	return 0;
}

static int file_check(const struct backend_settings *settings, struct error *error)
{
	struct stat status;

	if (settings->size > 0 && stat(settings->source, &status) != 0 && errno == ENOENT)
		return check_creation(settings, error);
	return path_check(settings, error);
}

static int file_identify(struct source *source, const char *chosen_id, struct error *error)
{
	struct identity_facts facts = {0};
	struct stat status = {0};

	fstat(source->fd, &status);
	source->backend.is_rotational = sysfs_is_rotational(sysfs_directory_of(status.st_dev).path);
	identity_describe_file(source->fd, &facts);
	return identity_from_facts(source, &facts, chosen_id, error);
}

const struct source_type file_source_type = {
	.check = file_check,
	.open = file_open,
	.identify = file_identify,
	.measure = file_measure,
	.measure_space = file_measure_space,
};

/* memory:SIZE as a source. It is a tmpfs file with no name. */

static int parse_size(const struct backend_settings *settings, uint64_t *size, struct error *error)
{
	int err = size_parse(source_memory_size(settings->source), size, error);

	if (err == 0 && *size == 0)
		return error_set(error, -EINVAL, "it would be empty; give a size such as 1G");
	return err;
}

static int memory_check(const struct backend_settings *settings, struct error *error)
{
	uint64_t size;

	return parse_size(settings, &size, error);
}

static int memory_open(struct source *source, const struct backend_settings *settings,
		       struct error *error)
{
	uint64_t size;
	int err = parse_size(settings, &size, error);

	if (err < 0)
		return err;
	source->kind = SOURCE_MEMORY;
	source->backend.size = size;
	source->fd = memfd_create("rdma-nbd", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	/* With the seal, its mapping can never raise SIGBUS. */
	if (source->fd < 0 || fcntl(source->fd, F_ADD_SEALS, F_SEAL_SHRINK) != 0)
		return error_set(error, -errno, "%s; check 'ulimit -n' and the seccomp profile",
				 strerror(errno));
	return ram_allocate(source, size, error);
}

/* Its contents are new each time, so its identity is too, even with --id. */
static int memory_identify(struct source *source, const char *chosen_id, struct error *error)
{
	source->backend.id = id_random();
	source->backend.is_volatile = true;
	return 0;
}

const struct source_type memory_source_type = {
	.matches = source_is_memory,
	.check = memory_check,
	.open = memory_open,
	.identify = memory_identify,
	.measure = file_measure,
};
