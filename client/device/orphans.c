#include "client/device/orphans.h"

#include <stdlib.h>

#include "client/device/lockfile.h"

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
