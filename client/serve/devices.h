/* The kernel's NBD devices that nbd-client has connected to our socket. */
#pragma once

#include "client/device/device.h"
#include "client/nbd/listener.h"

struct served_devices {
	unsigned count;
	struct device devices[NBD_CONNS_MAX];
};

/* Reads only sysfs attributes that never wait. Leaves a device out if it is in any doubt. */
void served_devices_find(const struct nbd_peer_list *peers, struct served_devices *found);
/*
 * The same for the peers that have just sent their first request. Tells the listener which are the
 * kernel, and adds to `untuned` the devices that nbd-client has connected since we started.
 */
void served_devices_welcome(struct nbd_listener *listener, struct served_devices *untuned);

/* These block, and log what they do. */

/* Gives them the I/O scheduler that `attach` sets. */
void served_devices_tune(const struct served_devices *found);
/* Grows the devices that have the export's old size. */
void served_devices_grow(const struct served_devices *found, uint64_t old_size, uint64_t size);
/* Says what a stop will cost each device. */
void served_devices_warn_of_stop(const struct served_devices *found);
