#include "common/cli/doctor/host_checks.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "common/base/host.h"
#include "common/base/quantity.h"
#include "common/loop/driver.h"

/* Below this limit, buffers must shrink, or only a few clients fit. */
#define MEMLOCK_AMPLE (256 * MIB)

void check_memlock(struct findings *findings)
{
	uint64_t limit = host_memlock_limit();

	if (limit == UINT64_MAX)
		finding(findings, SEVERITY_OK, "memlock", "no limit");
	else if (limit >= MEMLOCK_AMPLE)
		finding(findings, SEVERITY_OK, "memlock",
			"%s, which buffers and one-sided exports share", size_text(limit).text);
	else
		finding(findings, SEVERITY_WARNING, "memlock",
			"the limit of %s leaves room only for small buffers and few "
			"connections; " MEMLOCK_ADVICE,
			size_text(limit).text);
}

void check_io_uring(struct findings *findings)
{
	struct loop *loop;
	int err = uring_loop_create(&loop);

	if (err < 0) {
		finding(findings, SEVERITY_WARNING, "io_uring",
			"not available (%s), so the slower epoll and threads are used; check for "
			"Linux 5.18 or later, kernel.io_uring_disabled and the seccomp profile",
			strerror(-err));
		return;
	}
	loop_destroy(loop);
	finding(findings, SEVERITY_OK, "io_uring", "available");
}

static bool module_is_installed(const char *module)
{
	char path[PATH_MAX], file_name[64];
	struct utsname system;
	bool is_listed = false;
	char *line = NULL;
	size_t size = 0;

	uname(&system);
	text_format(path, sizeof(path), "/lib/modules/%s/modules.dep", system.release);
	text_format(file_name, sizeof(file_name), "/%s.ko", module);

	FILE *list = fopen(path, "re");

	if (list == NULL)
		return false;
	while (!is_listed && getline(&line, &size, list) > 0)
		is_listed = strstr(line, file_name) != NULL;
	free(line);
	fclose(list);
	return is_listed;
}

static void check_driver(struct findings *findings, const char *topic, const char *module,
			 const char *sysfs_path)
{
	if (access(sysfs_path, F_OK) == 0)
		finding(findings, SEVERITY_OK, topic, "the driver is loaded");
	else if (module_is_installed(module))
		finding(findings, SEVERITY_NOTE, topic,
			"the driver is not loaded; for a block device, run 'modprobe %s'", module);
	else
		finding(findings, SEVERITY_NOTE, topic,
			"no module %s is installed for this kernel, so it cannot make a block "
			"device this way; 'serve' works without it",
			module);
}

void check_block_drivers(struct findings *findings)
{
	check_driver(findings, "nbd", "nbd", "/sys/module/nbd");
	check_driver(findings, "ublk", "ublk_drv", "/sys/class/misc/ublk-control");
}
