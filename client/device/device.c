#include "client/device/device.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/log.h"

#define MARK_PREFIX 0x726eULL
#define PROC_PID_INIT_INO 0xeffffffcU

enum {
	MARK_ID_BYTES = 6
};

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

struct device_text device_run_path(struct device device, const char *suffix)
{
	struct device_text path;

	text_format(path.text, sizeof(path.text), DEVICE_RUN_DIRECTORY "/%s%u%s",
		    device.driver->node_prefix, device.index, suffix);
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

/*
 * The kernel gives a device with one queue the mq-deadline scheduler, which costs a tenth of the
 * CPU time. It has little to sort, since requests go straight on to the server, whose disk has its
 * own. Any other scheduler is somebody's choice.
 */
void device_drop_default_scheduler(struct device device)
{
	struct device_text path = device_sysfs_path(device, "queue/scheduler");
	char schedulers[128] = "";

	host_read_text(path.text, schedulers, sizeof(schedulers));

	int err = strstr(schedulers, "[mq-deadline]") ? host_write_text(path.text, "none") : 0;

	if (err < 0)
		log_warning("cannot set %s to 'none': %s; check that /sys is writable", path.text,
			    strerror(-err));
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

bool device_shares_pids_with_kernel(void)
{
	struct stat status;

	return stat("/proc/self/ns/pid", &status) == 0 && status.st_ino == PROC_PID_INIT_INO;
}
