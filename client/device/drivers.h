/* The kernel drivers that `attach` can use. These calls may block. */
#pragma once

#include "client/device/device.h"

/* Takes /dev/nbdN, /dev/ublkbN, or a link to one. The device need not exist. */
int device_parse(const char *path, struct device *device, struct error *error);

/* Checks for privilege, and loads the driver if it is missing. Call it before any thread starts. */
int block_driver_prepare(const struct block_driver *driver, struct error *error);

/*
 * What `--frontend auto` means: ublk if its devices can grow and be quiesced here, and
 * otherwise NBD, with the reason in the log. Blocks, and may load ublk's module.
 */
const struct block_driver *block_driver_choose(void);
