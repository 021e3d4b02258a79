#include "client/device/drivers.h"

#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/daemon/process.h"
#include "client/device/ublk/control.h"
#include "common/base/log.h"
#include "common/base/quantity.h"

enum {
	INDEX_MAX = 1 << 20
};

static bool parse_node(const char *path, struct device *device)
{
	static const struct block_driver *const drivers[] = {&nbd_driver, &ublk_driver};
	struct error ignored;
	uint64_t index;

	for (size_t i = 0; i < ARRAY_LENGTH(drivers); i++) {
		size_t length = strlen("/dev/") + strlen(drivers[i]->node_prefix);

		if (strlen(path) <= length ||
		    number_parse(path + length, 0, INDEX_MAX, &index, &ignored) < 0)
			continue;
		*device = (struct device){drivers[i], (unsigned)index};
		if (strcmp(path, device_path(*device).text) == 0)
			return true;
	}
	return false;
}

int device_parse(const char *path, struct device *device, struct error *error)
{
	char resolved[PATH_MAX];

	if (parse_node(realpath(path, resolved) != NULL ? resolved : path, device))
		return 0;
	return error_set(
		error, -EINVAL,
		"'%s' is not an NBD or ublk device; give a path like /dev/nbd0 or /dev/ublkb0",
		path);
}

int block_driver_prepare(const struct block_driver *driver, struct error *error)
{
	if (geteuid() != 0)
		return error_set(error, -EPERM,
				 "only root may manage block devices; use sudo, or 'serve' for an "
				 "NBD socket");
	if (driver->probe(error) == 0)
		return 0;
	process_run_program((const char *[]){"/sbin/modprobe", "-q", driver->module, NULL});
	return driver->probe(error);
}

/* A container's /dev is often a copy of the host's, in which a new device gets no node. */
static bool has_devtmpfs(void)
{
	FILE *mounts = setmntent("/proc/self/mounts", "re");
	bool is_devtmpfs = false;

	if (mounts == NULL)
		return false;
	for (const struct mntent *mount; (mount = getmntent(mounts)) != NULL;)
		if (strcmp(mount->mnt_dir, "/dev") == 0)
			is_devtmpfs = strcmp(mount->mnt_type, "devtmpfs") == 0;
	endmntent(mounts);
	return is_devtmpfs;
}

/* NULL if nothing speaks against ublk. */
static const char *reason_against_ublk(void)
{
	const uint64_t needed = UBLK_F_UPDATE_SIZE | UBLK_F_QUIESCE;
	struct error ignored;

	/* Some kernels refuse to start a device for a process in a PID namespace. */
	if (!has_devtmpfs() || !device_shares_pids_with_kernel())
		return "ublk may not work in a container";
	if (block_driver_prepare(&ublk_driver, &ignored) < 0)
		return "ublk is not available; '--frontend ublk' says why";
	if ((ublk_features() & needed) != needed)
		return "a ublk device cannot grow before Linux 6.16; if that does not matter, "
		       "'--frontend ublk' is faster";
	return NULL;
}

const struct block_driver *block_driver_choose(void)
{
	const char *reason = reason_against_ublk();

	if (reason == NULL)
		return &ublk_driver;
	/* Any other user is about to be refused. */
	if (geteuid() == 0)
		log_info("using NBD, since %s", reason);
	return &nbd_driver;
}
