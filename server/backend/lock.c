/*
 * Keeps other users off a source, by the convention that qemu and its tools follow: a lock on one
 * byte announces a use, and a lock on another forbids that use to everybody else. An OFD lock lasts
 * as long as any I/O on its descriptor, even after the process was killed.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/mounts.h"
#include "server/backend/file_backend.h"

enum lock_byte {
	BYTE_READS = 100,
	BYTE_WRITES = 101,
	BYTE_RESIZES = 103,
	BYTE_FORBIDS_READS = 200,
	BYTE_FORBIDS_WRITES = 201,
	BYTE_FORBIDS_RESIZES = 203,
	/* Our own, to tell a server that runs from one that lives on only in its writes. */
	BYTE_SERVER_WRITES = 300,
	BYTE_SERVER_RUNS = 301,
};

struct lock_step {
	enum lock_byte byte;
	enum {
		SHARE,
		TAKE,
		EXPECT_FREE
	} action;
};

enum {
	STEP_COUNT = 6
};

/* Looking comes after locking, so that of two rivals at least one sees the other. */
static const struct lock_step writer_steps[STEP_COUNT] = {
	{BYTE_WRITES, TAKE},          {BYTE_RESIZES, TAKE}, {BYTE_FORBIDS_WRITES, TAKE},
	{BYTE_FORBIDS_RESIZES, TAKE}, {BYTE_READS, SHARE},  {BYTE_FORBIDS_READS, EXPECT_FREE},
};

static const struct lock_step reader_steps[STEP_COUNT] = {
	{BYTE_FORBIDS_WRITES, SHARE}, {BYTE_FORBIDS_RESIZES, SHARE},
	{BYTE_READS, SHARE},          {BYTE_WRITES, EXPECT_FREE},
	{BYTE_RESIZES, EXPECT_FREE},  {BYTE_FORBIDS_READS, EXPECT_FREE},
};

static int take_step(int fd, const struct lock_step *step)
{
	struct flock lock = {
		.l_type = step->action == SHARE ? F_RDLCK : F_WRLCK,
		.l_whence = SEEK_SET,
		.l_start = step->byte,
		.l_len = 1,
	};

	if (fcntl(fd, step->action == EXPECT_FREE ? F_OFD_GETLK : F_OFD_SETLK, &lock) != 0)
		return errno == EAGAIN || errno == EACCES ? -EBUSY : -errno;
	return step->action == EXPECT_FREE && lock.l_type != F_UNLCK ? -EBUSY : 0;
}

/* The second lock is on a descriptor that does no I/O, so it ends with the process. */
static int mark_as_ours(struct file_backend *file)
{
	file->pulse_fd = source_reopen(file->fd, O_RDONLY);
	if (file->pulse_fd < 0)
		return file->pulse_fd;

	int err = take_step(file->pulse_fd, &(struct lock_step){BYTE_SERVER_RUNS, SHARE});

	return err < 0 ? err : take_step(file->fd, &(struct lock_step){BYTE_SERVER_WRITES, SHARE});
}

int source_explain_holder(int path_fd, struct error *error)
{
	int fd = source_reopen(path_fd, O_RDONLY);
	bool is_dead =
		fd >= 0 &&
		take_step(fd, &(struct lock_step){BYTE_SERVER_WRITES, EXPECT_FREE}) == -EBUSY &&
		take_step(fd, &(struct lock_step){BYTE_SERVER_RUNS, EXPECT_FREE}) == 0;

	fd_close(&fd);
	if (!is_dead)
		return -EBUSY;
	return error_set(
		error, -EINPROGRESS,
		"a server that was killed still has I/O on its way to the disk; let that end");
}

int source_lock(struct file_backend *file, struct error *error)
{
	const struct lock_step *steps = file->backend.is_read_only ? reader_steps : writer_steps;
	int err = 0;

	for (size_t i = 0; err == 0 && i < STEP_COUNT; i++)
		err = take_step(file->fd, &steps[i]);
	if (err == 0)
		err = mark_as_ours(file);
	if (err == -EBUSY)
		return error_set(error, err,
				 "it is in use, locked by another export, server or qemu; stop "
				 "that first ('fuser -v %s' names it)",
				 file->name);
	if (err < 0)
		return error_set(error, err,
				 "it cannot be locked: %s; move it to a file system that has locks",
				 strerror(-err));
	return 0;
}

static bool is_mount_of(const struct mount_entry *mount, const void *device)
{
	return mount->device == *(const dev_t *)device;
}

int device_explain_busy(const char *name, dev_t device, struct error *error)
{
	struct mount_entry mount;

	if (mount_find(is_mount_of, &device, &mount))
		return error_set(error, -EBUSY, "it is mounted on %s; unmount it first",
				 mount.directory);
	return error_set(error, -EBUSY,
			 "it is in use: a partition of it is mounted, or another export, LVM, RAID "
			 "or swap holds it; release it first (see 'lsblk %s')",
			 name);
}
