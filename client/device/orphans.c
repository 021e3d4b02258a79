#include "client/device/orphans.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/device/lockfile.h"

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
