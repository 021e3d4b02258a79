/* Finds devices by path or by stable name, and chooses their driver. These calls may block. */
#pragma once

#include "client/device/device.h"

/* The kernel drivers that `attach` can use. These calls may block. */

/* Takes /dev/nbdN, /dev/ublkbN, or a link to one. The device need not exist. */
int device_parse(const char *path, struct device *device, struct error *error);

/* Checks for privilege, and loads the driver if it is missing. Call it before any thread starts. */
int block_driver_prepare(const struct block_driver *driver, struct error *error);

/*
 * What `--frontend auto` means: ublk if its devices can grow and be quiesced here, and
 * otherwise NBD, with the reason in the log. Blocks, and may load ublk's module.
 */
const struct block_driver *block_driver_choose(void);

/*
 * Stable names for attached devices: the links /dev/disk/by-id/rdma-nbd-NAME. The client makes them
 * itself, so they need no udev rule. These calls may block.
 */

struct device_name {
	char text[EXPORT_NAME_BYTES];
};

/* Takes a path or a name. Prepares the device's driver, and fails unless the device is ours. */
int device_find(const char *path_or_name, struct device *device, struct error *error);
/* Whether one of our devices has the name. */
bool device_of_name(const char *name, struct device *device);

/* Fails if one of our devices other than `own` has the name. `own` may be NULL. */
int device_name_check(const char *name, const struct device *own, struct error *error);
/* Fails with -EEXIST if the name is taken. */
int device_name_add(struct device device, const char *name, struct error *error);
/* Tells udev of the device, and of its name. */
void device_announce(struct device device, bool is_new);
/* Empty if the device has no name. */
struct device_name device_name(struct device device);
void device_name_remove(struct device device);
