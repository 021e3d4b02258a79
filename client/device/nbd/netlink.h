/* The kernel's NBD driver, through generic netlink. Each call blocks. */
#pragma once

#include "common/base/util.h"

struct nbd_netlink_device {
	unsigned index;
	char backend[64]; /* shown in sysfs, and needed for any change */
	uint64_t size;
	uint32_t block_bytes;
	uint16_t flags;
	uint64_t dead_seconds; /* how long I/O waits for a new socket; 0 leaves that as it is */
};

int nbd_netlink_probe(void);
/* Fails with -EBUSY if the device is taken. */
int nbd_netlink_connect(const struct nbd_netlink_device *device, const int *fds, unsigned count);
/* Replaces a dead socket. If there is none, the kernel drops `fd` and reports success. */
int nbd_netlink_reconnect(const struct nbd_netlink_device *device, int fd);
int nbd_netlink_resize(const struct nbd_netlink_device *device);
int nbd_netlink_set_dead_timeout(const struct nbd_netlink_device *device);
/* For each request. 0 means none with one socket, and 30 s with several. */
int nbd_netlink_set_timeout(const struct nbd_netlink_device *device, uint64_t seconds);
int nbd_netlink_disconnect(unsigned index);
