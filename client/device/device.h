/* Block devices from the outside: their paths, names and users. These may block. */
#pragma once

#include "client/device/driver.h"

struct device_text {
	char text[64];
};

struct device_name {
	char text[EXPORT_NAME_BYTES];
};

static inline bool device_equal(struct device a, struct device b)
{
	return a.driver == b.driver && a.index == b.index;
}

/* Takes /dev/nbdN, /dev/ublkbN, or a link to one. The device need not exist. */
int device_parse(const char *path, struct device *device, struct error *error);
struct device_text device_path(struct device device);
struct device_text device_sysfs_path(struct device device, const char *attribute);
/* A number in sysfs; 0 if it is missing. */
uint64_t device_attribute(struct device device, const char *attribute);
uint64_t device_size(struct device device);
bool device_has_partitions(struct device device);

/* Checks for privilege and for the driver, which it loads if need be. Call it before threads. */
int block_driver_prepare(const struct block_driver *driver, struct error *error);

/* A number that the kernel keeps with a device, to tell that it is ours, and of which export. */
uint64_t device_mark(const struct id *export_id);
bool device_is_ours(struct device device);
/* Takes a path or a name. Prepares the driver, and fails unless the device is ours. */
int device_find(const char *path, struct device *device, struct error *error);

/*
 * Opens the device exclusively, if nothing else uses it. Otherwise fails with -EBUSY, and `error`
 * names the user, without a next step.
 */
int device_claim(struct device device, int *fd, struct error *error);
bool device_is_open_in_udev(struct device device);

/* Starts zeroed. */
struct user_wait {
	uint64_t start, last_udev_time;
	bool has_told;
};

/*
 * For a device that was found busy: pauses, and returns whether to try again. That is for a second,
 * and then for as long as udev looks into the device, up to a minute.
 */
bool device_wait_for_user(struct device device, struct user_wait *wait);

/*
 * Waits until the page cache holds nothing unwritten of a claimed device and its partitions. A
 * writer that is still inside close() no longer shows as a user, so a claim alone proves nothing.
 */
int device_write_back(struct device device, int fd);

/* The links /dev/disk/by-id/rdma-nbd-NAME. A name is free unless another of our devices has it. */
bool device_of_link(const char *name, struct device *device); /* ours or not */
bool device_of_name(const char *name, struct device *device);
int device_name_check(const char *name, const struct device *own, struct error *error);
int device_name_add(struct device device, const char *name, struct error *error);
struct device_name device_name(struct device device); /* empty if it has none */
void device_name_remove(struct device device);
