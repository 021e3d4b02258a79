#include "client/device/device.h"

#include <glob.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/quantity.h"

#define MARK_PREFIX 0x726eULL

enum {
	MARK_ID_BYTES = 6,
	INDEX_MAX = 1 << 20,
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
	return error_set(error, -EINVAL,
			 "'%s' is no NBD or ublk device; give a path like /dev/nbd0 or /dev/ublkb0",
			 path);
}

struct device_text device_path(struct device device)
{
	struct device_text path;

	text_format(path.text, sizeof(path.text), "/dev/%s%u", device.driver->node_prefix,
		    device.index);
	return path;
}

struct device_text device_sysfs_path(struct device device, const char *attribute)
{
	struct device_text path;

	text_format(path.text, sizeof(path.text), "/sys/block/%s%u/%s", device.driver->node_prefix,
		    device.index, attribute);
	return path;
}

uint64_t device_attribute(struct device device, const char *attribute)
{
	char text[32] = "";

	host_read_text(device_sysfs_path(device, attribute).text, text, sizeof(text));
	return strtoull(text, NULL, 10);
}

uint64_t device_size(struct device device)
{
	return device_attribute(device, "size") * SECTOR_BYTES;
}

bool device_has_partitions(struct device device)
{
	glob_t partitions;

	if (glob(device_sysfs_path(device, "*/partition").text, GLOB_NOSORT, NULL, &partitions) !=
	    0)
		return false;
	globfree(&partitions);
	return true;
}

static void load_module(const char *module)
{
	const char *const arguments[] = {"/sbin/modprobe", "-q", module, NULL};
	pid_t child;

	if (posix_spawn(&child, arguments[0], NULL, NULL, (char *const *)arguments, environ) == 0)
		waitpid(child, NULL, 0);
}

int block_driver_prepare(const struct block_driver *driver, struct error *error)
{
	if (geteuid() != 0)
		return error_set(error, -EPERM,
				 "only root may manage block devices; use sudo, or 'serve' for an "
				 "NBD socket");
	if (driver->probe(error) == 0)
		return 0;
	load_module(driver->module);
	return driver->probe(error);
}

uint64_t device_mark(const struct id *export_id)
{
	struct id hash = id_of_text(id_text(export_id).text);
	uint64_t mark = MARK_PREFIX;

	for (int i = 0; i < MARK_ID_BYTES; i++)
		mark = mark << 8 | hash.bytes[i];
	return mark;
}

bool device_is_ours(struct device device)
{
	struct device_info info = device.driver->inspect(device.index);

	return (info.is_attached || info.is_incomplete) &&
	       info.mark >> 8 * MARK_ID_BYTES == MARK_PREFIX;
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

int device_find(const char *path, struct device *device, struct error *error)
{
	int err = parse_path_or_name(path, device, error);

	if (err == 0)
		err = block_driver_prepare(device->driver, error);
	if (err == 0 && !device_is_ours(*device))
		err = error_set(error, -ENODEV,
				"%s was not set up by 'rdma-nbd-client attach'; those that were "
				"are listed as /dev/disk/by-id/rdma-nbd-*",
				path);
	return err;
}
