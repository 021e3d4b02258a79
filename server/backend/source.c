/* A source's place in the host: its path, its device and its identity. */
#include "server/backend/source.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/log.h"

/* Opening a source by its path, with a message for each way in which that can fail. */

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

/* A block device's attributes in sysfs. */

struct sysfs_directory sysfs_directory_of(dev_t device)
{
	struct sysfs_directory directory;

	text_format(directory.path, sizeof(directory.path), "/sys/dev/block/%u:%u", major(device),
		    minor(device));
	return directory;
}

bool sysfs_read(const char *directory, const char *name, char *value, size_t size)
{
	char path[PATH_MAX];

	text_format(path, sizeof(path), "%s/%s", directory, name);
	return host_read_text(path, value, size) == 0 && value[strspn(value, " ")] != '\0';
}

static bool read_queue(const char *directory, const char *name, char *value, size_t size)
{
	static const char *const queues[] = {"queue", "../queue"};
	char attribute[64];

	for (size_t i = 0; i < ARRAY_LENGTH(queues); i++) {
		text_format(attribute, sizeof(attribute), "%s/%s", queues[i], name);
		if (sysfs_read(directory, attribute, value, size))
			return true;
	}
	return false;
}

uint32_t sysfs_queue_number(const char *directory, const char *name)
{
	char value[16];

	if (!read_queue(directory, name, value, sizeof(value)))
		return 0;
	return (uint32_t)strtoul(value, NULL, 10);
}

bool sysfs_is_write_through(const char *directory)
{
	char value[32];

	return read_queue(directory, "write_cache", value, sizeof(value)) &&
	       strcmp(value, "write through") == 0;
}

/* Tells one source from another by facts that outlast a reboot, which device numbers do not. */

void identity_describe_file(int fd, struct identity_facts *facts)
{
	struct statfs file_system = {0};
	struct statx status = {0};
	long generation = 0;

	fstatfs(fd, &file_system);
	statx(fd, "", AT_EMPTY_PATH, STATX_INO | STATX_BTIME, &status);

	/* Inode numbers are reused at once; the generation and the time of birth are not. */
	bool has_generation = ioctl(fd, FS_IOC_GETVERSION, &generation) == 0;
	bool has_birth = status.stx_mask & STATX_BTIME;
	uint32_t type = (uint32_t)file_system.f_type;
	bool is_volatile = type == TMPFS_MAGIC || type == HUGETLBFS_MAGIC || type == RAMFS_MAGIC;

	text_append(facts->text, sizeof(facts->text), "inode %llu generation %ld ",
		    (unsigned long long)status.stx_ino, generation);
	if (has_birth)
		text_append(facts->text, sizeof(facts->text), "born %lld.%09u ",
			    (long long)status.stx_btime.tv_sec, status.stx_btime.tv_nsec);
	facts->is_stable = has_generation || has_birth || is_volatile;
	facts->is_volatile |= is_volatile;
}

/* `name` is --id, or the path of a source with no stable facts; or NULL. */
static struct id hash_facts(const char *facts, const char *name, const struct id *boot_id)
{
	struct identity_facts all;

	text_copy(all.text, sizeof(all.text), facts);
	if (name != NULL) {
		/* Hashed first, so that no length cuts it short. */
		struct id hash = id_of_text(name);

		text_append(all.text, sizeof(all.text), "name %s ", id_text(&hash).text);
	}
	text_append(all.text, sizeof(all.text), "boot %s", id_text(boot_id).text);
	return id_of_text(all.text);
}

struct id backend_hash_id(const char *text)
{
	return hash_facts("", text, &(struct id){0});
}

int identity_from_facts(struct source *source, const struct identity_facts *facts,
			const char *chosen_id, struct error *error)
{
	struct backend *backend = &source->backend;
	struct id boot_id = {0};
	int err = facts->is_volatile ? host_boot_id(&boot_id, error) : 0;

	backend->is_volatile = facts->is_volatile;
	backend->is_known_by_path = !facts->is_stable;
	backend->source_id =
		hash_facts(facts->text, facts->is_stable ? NULL : source->name, &boot_id);
	backend->id = chosen_id != NULL ? hash_facts(facts->is_volatile ? facts->text : "",
						     chosen_id, &boot_id)
					: backend->source_id;
	if (chosen_id == NULL && !facts->is_stable)
		log_info(
			"%s has no uuid, serial number or the like, so clients know it by its path "
			"and its contents; with an --id, the path may change",
			source->name);
	return err;
}

/* Checks that an open source's path still leads to it, and saves one that has been deleted. */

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
