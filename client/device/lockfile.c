#include "client/device/lockfile.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/device/drivers.h"
#include "common/cli/control/caller.h"
#include "common/report.h"

static int open_lockfile(struct device device, int flags)
{
	return open(device_run_path(device, "").text, flags | O_CLOEXEC, 0600);
}

static int cannot_write(int err, struct error *error)
{
	return error_set(error, err,
			 "cannot write in " DEVICE_RUN_DIRECTORY
			 ": %s; make that directory writable",
			 strerror(-err));
}

int lockfile_check_directory(struct error *error)
{
	int err = host_make_directory(DEVICE_RUN_DIRECTORY, error);

	if (err == 0 && eaccess(DEVICE_RUN_DIRECTORY, W_OK | X_OK) < 0)
		err = cannot_write(-errno, error);
	return err;
}

int lockfile_lock(struct device device, int *fd, struct error *error)
{
	struct flock lock = {.l_type = F_WRLCK};

	if (*fd < 0)
		*fd = open_lockfile(device, O_RDWR | O_CREAT);
	if (*fd < 0)
		return cannot_write(-errno, error);
	if (fcntl(*fd, F_SETLK, &lock) == 0)
		return 0;
	fd_close(fd);
	return error_set(error, -EBUSY,
			 "%s has a running client, process %d; detach it, or pick another device",
			 device_path(device).text, (int)lockfile_holder(device));
}

struct device_lockfile lockfile_read(int fd)
{
	struct device_lockfile lockfile = {0};

	if (pread(fd, &lockfile, sizeof(lockfile), 0) < 0)
		return (struct device_lockfile){0};
	return lockfile;
}

int lockfile_write(int fd, const struct device_lockfile *lockfile, struct error *error)
{
	ssize_t count = pwrite(fd, lockfile, sizeof(*lockfile), 0);

	return count == sizeof(*lockfile) ? 0 : cannot_write(count < 0 ? -errno : -ENOSPC, error);
}

struct device_text lockfile_control(struct device device)
{
	return device_run_path(device, ".control");
}

int lockfile_link_control(struct device device, const char *socket, struct error *error)
{
	struct device_text link = lockfile_control(device);
	char target[PATH_MAX];

	unlink(link.text);
	if (realpath(socket, target) != NULL && symlink(target, link.text) < 0)
		return cannot_write(-errno, error);
	return 0;
}

struct device_lockfile lockfile_of(struct device device)
{
	int fd = open_lockfile(device, O_RDONLY);
	struct device_lockfile lockfile = fd >= 0 ? lockfile_read(fd) : (struct device_lockfile){0};

	fd_close(&fd);
	return lockfile;
}

pid_t lockfile_holder(struct device device)
{
	struct flock lock = {.l_type = F_WRLCK};
	int fd = open_lockfile(device, O_RDONLY);
	bool is_held = fd >= 0 && fcntl(fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;

	fd_close(&fd);
	if (!is_held)
		return 0;
	return lock.l_pid > 0 ? lock.l_pid : -1;
}

size_t lockfile_list(struct device **devices)
{
	size_t count = 0;
	glob_t lockfiles;

	*devices = NULL;
	if (glob(DEVICE_RUN_DIRECTORY "/*", 0, NULL, &lockfiles) != 0)
		return 0;
	*devices = allocate(lockfiles.gl_pathc * sizeof(**devices));
	for (size_t i = 0; i < lockfiles.gl_pathc; i++) {
		struct device_text node;
		struct error ignored;

		text_format(node.text, sizeof(node.text), "/dev/%s",
			    basename(lockfiles.gl_pathv[i]));
		count += device_parse(node.text, &(*devices)[count], &ignored) == 0;
	}
	globfree(&lockfiles);
	return count;
}

bool device_client_takes_requests(struct device device, pid_t client, uint64_t timeout)
{
	json_object *status;
	struct error ignored;

	caller_ask_at(lockfile_control(device).text, request_create("status"), timeout, &status,
		      &ignored);

	bool is_capable =
		report_has(status, "ready") && report_number(status, "pid") == (uint64_t)client;

	json_object_put(status);
	return is_capable;
}

int device_client_ask(struct device device, const char *request, uint64_t timeout,
		      struct error *error)
{
	return caller_ask_at(lockfile_control(device).text, request_create(request), timeout, NULL,
			     error);
}
