#include "common/state/store.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/host.h"

enum {
	LOCK_TRIES = 50,
	LOCK_PAUSE_US = 20000,
};

struct disk_state_file {
	struct state_file base;
	const struct state_directory *directory;
	int fd; /* holds the lock */
	char path[PATH_MAX];
	char text[STATE_FILE_BYTES_MAX + 1];
};

static int explain(const struct disk_state_file *file, int code, const char *verb,
		   struct error *error)
{
	return error_set(error, code,
			 "cannot %s the state file %s: %s; fix that, or choose another %s", verb,
			 file->path, strerror(-code), file->directory->setting_name);
}

/* The new file is locked before it takes the name, so the name is never unlocked. */
static int save_file(struct state_file *base, const char *text, struct error *error)
{
	struct disk_state_file *file = container_of(base, struct disk_state_file, base);
	struct file_draft draft = {.path = file->path, .mode = 0600};
	int err = file_draft_write(&draft, text, strlen(text));

	if (err == 0 && (write(draft.fd, "\n", 1) < 0 || flock(draft.fd, LOCK_EX | LOCK_NB) < 0))
		err = -errno;
	err = file_draft_commit(&draft, err);
	if (err < 0) {
		fd_close(&draft.fd);
		return explain(file, err, "write", error);
	}
	close(file->fd);
	file->fd = draft.fd;
	err = file_sync_directory(file->path);
	return err < 0 ? explain(file, err, "sync", error) : 0;
}

static void close_file(struct state_file *base, bool should_remove)
{
	struct disk_state_file *file = container_of(base, struct disk_state_file, base);

	if (should_remove)
		unlink(file->path);
	/* A forked child may have the descriptor too, and must not keep the lock. */
	flock(file->fd, LOCK_UN);
	fd_close(&file->fd);
	free(file);
}

static bool has_its_name(const struct disk_state_file *file)
{
	struct stat locked, named;

	return fstat(file->fd, &locked) == 0 && stat(file->path, &named) == 0 &&
	       locked.st_ino == named.st_ino;
}

static bool looks_sound(struct state_file *base)
{
	const struct disk_state_file *file = container_of(base, struct disk_state_file, base);

	return has_its_name(file) && file_check_room(file->directory->path) == 0;
}

static int try_lock(struct disk_state_file *file, bool may_create)
{
	file->fd = open(file->path, O_RDWR | O_NOFOLLOW | O_CLOEXEC | (may_create ? O_CREAT : 0),
			0600);
	if (file->fd < 0)
		return -errno;

	int err = flock(file->fd, LOCK_EX | LOCK_NB) == 0 ? 0 : -errno;

	/* The holder may have replaced or removed the file since we opened it. */
	if (err == 0 && !has_its_name(file))
		err = -EWOULDBLOCK;
	if (err < 0)
		fd_close(&file->fd);
	return err == -EWOULDBLOCK ? -EBUSY : err;
}

static int lock_and_read(struct disk_state_file *file, unsigned flags)
{
	unsigned tries_left = flags & STATE_FILE_NO_WAIT ? 1 : LOCK_TRIES;
	int err = try_lock(file, flags & STATE_FILE_CREATE);

	while (err == -EBUSY && --tries_left > 0) {
		usleep(LOCK_PAUSE_US);
		err = try_lock(file, flags & STATE_FILE_CREATE);
	}
	if (err < 0)
		return err;

	ssize_t size = read(file->fd, file->text, sizeof(file->text));

	if (size < 0)
		return -errno;
	return size > STATE_FILE_BYTES_MAX ? -EFBIG : 0;
}

static int open_file(const struct state_store *state_store, const char *name, unsigned flags,
		     struct state_file **opened, struct error *error)
{
	const struct state_directory *directory =
		container_of(state_store, struct state_directory, state_store);
	int err = flags & STATE_FILE_CREATE ? host_make_directory(directory->path, error) : 0;

	if (err < 0)
		return error_prefix(error, err, "%s", directory->setting_name);

	struct disk_state_file *file = allocate(sizeof(*file));

	file->base =
		(struct state_file){save_file, close_file, file->path, file->text, looks_sound};
	file->directory = directory;
	text_format(file->path, sizeof(file->path), "%s/%s.json", directory->path, name);
	err = lock_and_read(file, flags);
	if (err < 0) {
		explain(file, err, "open", error);
		close_file(&file->base, false);
		return err;
	}
	*opened = &file->base;
	return 0;
}

int state_directory_init(struct state_directory *directory, const char *path, struct error *error)
{
	const char *state_home = getenv("XDG_STATE_HOME");
	const char *home = getenv("HOME");
	struct file_path given;
	int err = path != NULL ? file_absolute_path(path, &given, error) : 0;

	directory->state_store.open = open_file;
	directory->setting_name = "state directory";
	if (err < 0)
		return err;
	if (path != NULL)
		text_copy(directory->path, sizeof(directory->path), given.text);
	else if (geteuid() == 0)
		text_copy(directory->path, sizeof(directory->path), "/var/lib/rdma-nbd");
	else if (state_home != NULL && state_home[0] == '/')
		text_format(directory->path, sizeof(directory->path), "%s/rdma-nbd", state_home);
	else if (home != NULL && home[0] == '/')
		text_format(directory->path, sizeof(directory->path), "%s/.local/state/rdma-nbd",
			    home);
	else
		return error_set(
			error, -ENOENT,
			"HOME is not set, so there is no default state directory; name one");
	return 0;
}
