#include "client/device/choice.h"

#include <mntent.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "client/device/device.h"
#include "client/device/drivers.h"
#include "client/device/ublk/control.h"
#include "common/base/log.h"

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
