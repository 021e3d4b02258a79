#include "client/device/names.h"

#include <glob.h>
#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/daemon/process.h"
#include "client/device/ublk/control.h"
#include "common/base/log.h"
#include "common/base/quantity.h"

/* The kernel drivers that `attach` can use. These calls may block. */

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
	/* Without root, attach fails soon anyway, so give no reason here. */
	if (geteuid() == 0)
		log_info("using NBD, since %s", reason);
	return &nbd_driver;
}

#define NAME_DIRECTORY "/dev/disk/by-id"
#define NAME_PREFIX NAME_DIRECTORY "/rdma-nbd-"
#define TO_DEV "../../"

struct name_path {
	char text[sizeof(NAME_DIRECTORY) + NAME_MAX + 1];
};

/* As udev does, turns what would be awkward in a path into underscores. */
static struct name_path path_of_name(const char *name)
{
	struct name_path path;

	text_format(path.text, sizeof(path.text), NAME_PREFIX "%s", name);
	for (char *c = path.text + strlen(NAME_PREFIX); *c != '\0'; c++)
		if (*c == '/' || (unsigned char)*c <= ' ')
			*c = '_';
	return path;
}

/* Also works on a dangling link. */
static bool read_link(const char *path, struct device *device)
{
	char target[32] = "", node[48];
	struct error ignored;

	if (readlink(path, target, sizeof(target) - 1) <= (ssize_t)strlen(TO_DEV))
		return false;
	text_format(node, sizeof(node), "/dev/%s", target + strlen(TO_DEV));
	return device_parse(node, device, &ignored) == 0;
}

static bool device_of_link(const char *name, struct device *device)
{
	return read_link(path_of_name(name).text, device);
}

bool device_of_name(const char *name, struct device *device)
{
	return device_of_link(name, device) && device_is_ours(*device);
}

static int parse_path_or_name(const char *text, struct device *device, struct error *error)
{
	int err = device_parse(text, device, error);

	if (err == 0 || text[0] == '/')
		return err;
	if (device_of_link(text, device))
		return 0;
	return error_set(error, err,
			 "no attached device is named '%s'; give a path like /dev/nbd0, or a name "
			 "that 'rdma-nbd-client status' shows",
			 text);
}

int device_find(const char *path_or_name, struct device *device, struct error *error)
{
	int err = parse_path_or_name(path_or_name, device, error);

	if (err == 0)
		err = block_driver_prepare(device->driver, error);
	if (err == 0 && !device_is_ours(*device))
		err = error_set(error, -ENODEV,
				"%s was not set up by 'rdma-nbd-client attach'; those that were "
				"are listed as /dev/disk/by-id/rdma-nbd-*",
				path_or_name);
	return err;
}

/*
 * Triggers our udev rule, which tells systemd of the name and makes the partitions' links. An NBD
 * disk was added while it was empty, and rules such as LVM's look only at a disk that is added.
 */
void device_announce(struct device device, bool is_new)
{
	bool is_added = is_new && device.driver == &nbd_driver;
	int err = host_write_text(device_sysfs_path(device, "uevent").text,
				  is_added ? "add" : "change");
	glob_t partitions;

	if (err < 0)
		log_warning("cannot tell udev the name of %s: %s; run 'udevadm trigger' for it",
			    device_path(device).text, strerror(-err));
	if (glob(device_sysfs_path(device, "*p[0-9]*/uevent").text, 0, NULL, &partitions) != 0)
		return;
	/* A write fails only if the partition has gone, and then it needs no name. */
	for (size_t i = 0; i < partitions.gl_pathc; i++)
		host_write_text(partitions.gl_pathv[i], "change");
	globfree(&partitions);
}

int device_name_check(const char *name, const struct device *own, struct error *error)
{
	struct name_path path = path_of_name(name);
	struct device owner;

	/* udev's link to a partition of another disk. */
	if (!device_of_link(name, &owner) && access(path.text, F_OK) == 0)
		return error_set(error, -EEXIST, "%s is taken; give --name another name",
				 path.text);
	if (!device_of_name(name, &owner) || (own != NULL && device_equal(owner, *own)))
		return 0;
	return error_set(error, -EEXIST, "%s already names %s; give --name another name", path.text,
			 device_path(owner).text);
}

/* Overrides the umask. If this fails, creating the link reports it. */
static void make_public_directory(const char *path)
{
	if (mkdir(path, 0755) == 0)
		chmod(path, 0755);
}

int device_name_add(struct device device, const char *name, struct error *error)
{
	struct name_path path = path_of_name(name);
	char target[32];

	text_format(target, sizeof(target), TO_DEV "%s%u", device.driver->node_prefix,
		    device.index);
	make_public_directory("/dev/disk");
	make_public_directory(NAME_DIRECTORY);
	/* Of two clients that want one name, only one gets it. */
	if (symlink(target, path.text) == 0)
		return 0;

	int err = device_name_check(name, &device, error);

	if (err < 0)
		return err;
	unlink(path.text);
	if (symlink(target, path.text) < 0)
		return error_set(error, -errno, "cannot create %s: %s; use %s instead", path.text,
				 strerror(errno), device_path(device).text);
	return 0;
}

struct device_name device_name(struct device device)
{
	struct device_name name = {""};
	struct device owner;
	glob_t links;

	if (glob(NAME_PREFIX "*", 0, NULL, &links) != 0)
		return name;
	for (size_t i = 0; i < links.gl_pathc; i++)
		if (read_link(links.gl_pathv[i], &owner) && device_equal(owner, device))
			text_copy(name.text, sizeof(name.text),
				  links.gl_pathv[i] + strlen(NAME_PREFIX));
	globfree(&links);
	return name;
}

void device_name_remove(struct device device)
{
	struct device_name name;

	do
		name = device_name(device);
	while (name.text[0] != '\0' && unlink(path_of_name(name.text).text) == 0);
}
