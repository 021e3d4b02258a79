#include "client/device/drivers.h"

#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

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
