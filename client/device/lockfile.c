#include "client/device/lockfile.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/device/names.h"
#include "common/cli/control_client.h"
#include "common/json/report.h"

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

static struct device_lockfile lockfile_of(struct device device)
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

/* The devices that have had a lock file since boot: their number, and an array to be freed. */
static size_t lockfile_list(struct device **devices)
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

	control_ask_at(lockfile_control(device).text, request_create("status"), timeout, &status,
		       &ignored);

	bool is_capable =
		report_has(status, "ready") && report_number(status, "pid") == (uint64_t)client;

	json_object_put(status);
	return is_capable;
}

int device_client_ask(struct device device, const char *request, uint64_t timeout,
		      struct error *error)
{
	return control_ask_at(lockfile_control(device).text, request_create(request), timeout, NULL,
			      error);
}

/* Attached devices whose client has died. Only root can find them. */

#define EXIT_TIMEOUT (10 * SECOND)
#define PENDING_SIGNALS "ShdPnd:"

enum {
	PAUSE_US = 20 * 1000
};

static bool is_being_killed(pid_t process)
{
	char path[48], status[4096] = "";

	text_format(path, sizeof(path), "/proc/%d/status", process);
	host_read_text(path, status, sizeof(status));

	const char *line = strstr(status, PENDING_SIGNALS);

	return line != NULL &&
	       (strtoull(line + strlen(PENDING_SIGNALS), NULL, 16) & BIT(SIGKILL - 1));
}

void orphans_await_killed_clients(void)
{
	uint64_t deadline = clock_now() + EXIT_TIMEOUT;
	struct device *devices;
	size_t count = lockfile_list(&devices);

	for (size_t i = 0; i < count; i++)
		while (is_being_killed(lockfile_holder(devices[i])) && clock_now() < deadline)
			usleep(PAUSE_US);
	free(devices);
}

/* Checks the lock twice, so that a client that is starting or exiting is not reported as dead. */
static bool is_orphan(struct device device, struct id *export)
{
	if (lockfile_holder(device) != 0)
		return false;
	*export = lockfile_of(device).export;

	struct device_info info = device.driver->inspect(device.index);

	return info.is_attached && info.mark == device_mark(export) && lockfile_holder(device) == 0;
}

static void describe(struct orphan *orphan)
{
	struct device_text path = device_path(orphan->device);

	orphan->name = device_name(orphan->device);
	orphan->is_writer = lockfile_of(orphan->device).epoch != 0;
	orphan->size = device_size(orphan->device);
	error_set(&orphan->advice, -ESRCH,
		  "%s has lost its client, so its I/O waits or fails; start its unit again or run "
		  "'rdma-nbd-client attach TARGET --device %s', or give it up with "
		  "'rdma-nbd-client detach --force %s' and unmount it",
		  path.text, path.text, path.text);
}

size_t orphans_find(struct orphan **orphans)
{
	struct device *devices;
	size_t device_count = lockfile_list(&devices), count = 0;

	*orphans = allocate((device_count + 1) * sizeof(**orphans));
	for (size_t i = 0; i < device_count; i++) {
		struct orphan *orphan = &(*orphans)[count];

		orphan->device = devices[i];
		if (is_orphan(orphan->device, &orphan->export)) {
			describe(orphan);
			count++;
		}
	}
	free(devices);
	return count;
}
