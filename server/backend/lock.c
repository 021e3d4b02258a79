#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "server/backend/source.h"

enum lock_byte {
	BYTE_READS = 100,
	BYTE_WRITES = 101,
	BYTE_RESIZES = 103,
	BYTE_FORBIDS_READS = 200,
	BYTE_FORBIDS_WRITES = 201,
	BYTE_FORBIDS_RESIZES = 203,
	/*
	 * Lock bytes of our own. They tell a running server from a killed one with writes still in
	 * flight.
	 */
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

/* Each list locks first and checks last, so that of two rivals at least one sees the other. */
static const struct lock_step writer_steps[STEP_COUNT] = {
	{BYTE_WRITES, TAKE},          {BYTE_RESIZES, TAKE}, {BYTE_FORBIDS_WRITES, TAKE},
	{BYTE_FORBIDS_RESIZES, TAKE}, {BYTE_READS, SHARE},  {BYTE_FORBIDS_READS, EXPECT_FREE},
};

static const struct lock_step reader_steps[STEP_COUNT] = {
	{BYTE_FORBIDS_WRITES, SHARE}, {BYTE_FORBIDS_RESIZES, SHARE},
	{BYTE_READS, SHARE},          {BYTE_WRITES, EXPECT_FREE},
	{BYTE_RESIZES, EXPECT_FREE},  {BYTE_FORBIDS_READS, EXPECT_FREE},
};

struct file_id {
	dev_t device;
	uint64_t inode;
};

static struct {
	pthread_mutex_t mutex;
	struct list sources;
} ours = {PTHREAD_MUTEX_INITIALIZER, {&ours.sources, &ours.sources}};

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

/*
 * Unlike the others, this lock is the process's own, and ends with it. A second descriptor would do
 * that too, but then no lease could tell whether another program has the file open.
 */
static int say_server_runs(const struct source *source)
{
	struct flock lock = {
		.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = BYTE_SERVER_RUNS, .l_len = 1};

	return errno_unless(fcntl(source->fd, F_SETLK, &lock) == 0);
}

static int mark_as_ours(struct source *source)
{
	pthread_mutex_lock(&ours.mutex);
	list_append(&ours.sources, &source->lock_node);
	pthread_mutex_unlock(&ours.mutex);

	int err = say_server_runs(source);

	return err < 0 ? err
		       : take_step(source->fd, &(struct lock_step){BYTE_SERVER_WRITES, SHARE});
}

static struct file_id file_id_of(int fd)
{
	struct statx status = {0};

	statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO, &status);
	return (struct file_id){makedev(status.stx_dev_major, status.stx_dev_minor),
				status.stx_ino};
}

/* Any close of a file ends the process's lock on it, also that of a refused second export. */
static void close_and_mark_again(int *fd)
{
	struct file_id closed = file_id_of(*fd);

	fd_close(fd);
	pthread_mutex_lock(&ours.mutex);
	list_for_each(source, &ours.sources, struct source, lock_node) {
		struct file_id other = file_id_of(source->fd);

		if (other.device == closed.device && other.inode == closed.inode)
			say_server_runs(source);
	}
	pthread_mutex_unlock(&ours.mutex);
}

void lock_close_source(struct source *source)
{
	pthread_mutex_lock(&ours.mutex);
	list_remove(&source->lock_node);
	pthread_mutex_unlock(&ours.mutex);
	close_and_mark_again(&source->fd);
}

int lock_explain_holder(int path_fd, struct error *error)
{
	int fd = fd_reopen(path_fd, O_RDONLY);
	bool is_dead =
		fd >= 0 &&
		take_step(fd, &(struct lock_step){BYTE_SERVER_WRITES, EXPECT_FREE}) == -EBUSY &&
		take_step(fd, &(struct lock_step){BYTE_SERVER_RUNS, EXPECT_FREE}) == 0;

	close_and_mark_again(&fd);
	if (!is_dead)
		return -EBUSY;
	return error_set(
		error, -EINPROGRESS,
		"a server that was killed still has I/O on its way to the disk; let that end");
}

int lock_source(struct source *source, struct error *error)
{
	const struct lock_step *steps = source->backend.is_read_only ? reader_steps : writer_steps;
	int err = 0;

	for (size_t i = 0; err == 0 && i < STEP_COUNT; i++)
		err = take_step(source->fd, &steps[i]);
	if (err == 0)
		err = mark_as_ours(source);
	if (err == -EBUSY)
		return error_set(error, err,
				 "it is in use, locked by another export, server or qemu; stop "
				 "that first ('fuser -v %s' names it)",
				 source->name);
	if (err < 0)
		return error_set(error, err,
				 "it cannot be locked: %s; move it to a file system that has locks",
				 strerror(-err));
	return 0;
}
