/*
 * An NBD disk outlives its connection, and keeps what was written to its queue's attributes in
 * sysfs. So we save them before a device is connected, and restore them once it is gone. The values
 * are kept in /run, since another process may do the restoring. These calls block, and log
 * failures.
 */
#pragma once

#include "client/device/device.h"

void nbd_tuning_save(struct device device);
/* Whether values were saved and have not been restored yet. */
bool nbd_tuning_is_saved(struct device device);
void nbd_tuning_restore(struct device device);

/* For a device that has just been connected: sets the attributes that the export decides. */
void nbd_tuning_apply(struct device device, const struct volume *volume);
/* For a device whose requests can time out: limits each discard to 256 MiB. */
void nbd_tuning_shorten_discards(struct device device);
