/* A block device of this host, and what sysfs says about it. These calls may block. */
#pragma once

#include "client/device/driver.h"

/* Not a service's runtime directory, which is removed when the service stops. */
#define DEVICE_RUN_DIRECTORY "/run/rdma-nbd-devices"

struct device_text {
	char text[80];
};

static inline bool device_equal(struct device a, struct device b)
{
	return a.driver == b.driver && a.index == b.index;
}

struct device_text device_path(struct device device);
struct device_text device_sysfs_path(struct device device, const char *attribute);
/* The path of one of the device's files in DEVICE_RUN_DIRECTORY. */
struct device_text device_run_path(struct device device, const char *suffix);

/* A number in sysfs, or 0 if the attribute is missing. */
uint64_t device_attribute(struct device device, const char *attribute);
uint64_t device_size(struct device device);
bool device_has_partitions(struct device device);
/* Changes mq-deadline to none, or logs why not. Waits for the device's requests in flight. */
void device_drop_default_scheduler(struct device device);

/* A number that the kernel stores with a device. It says that we made it, and for which export. */
uint64_t device_mark(const struct id *export_id);
bool device_is_ours(struct device device);

/* Whether this process is in the initial PID namespace, whose ids the drivers use. */
bool device_shares_pids_with_kernel(void);
