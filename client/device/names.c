#include "client/device/names.h"

#include <glob.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/device/drivers.h"
#include "common/base/log.h"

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
