/* The kernel's NBD devices that nbd-client has connected to our socket. */
#pragma once

#include "client/device/device.h"
#include "client/nbd/peers.h"

struct served_devices {
	unsigned count;
	struct device devices[NBD_CONNS_MAX];
};

/* Reads only sysfs attributes that never wait. Leaves a device out if it is in any doubt. */
void served_devices_find(const struct nbd_peer_list *peers, struct served_devices *found);

/* These block, and log what they do. */

/* Grows the devices that have the export's old size. */
void served_devices_grow(const struct served_devices *found, uint64_t old_size, uint64_t size);
/* Says what a stop will cost each device. */
void served_devices_warn_of_stop(const struct served_devices *found);
