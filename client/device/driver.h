/* A kernel driver that makes a volume a block device of this host: NBD or ublk. */
#pragma once

#include "client/session/volume.h"

enum {
	SECTOR_BYTES = 512 /* the kernel's unit, whatever the device's logical block size */
};

struct device {
	const struct block_driver *driver;
	unsigned index;
};

/* What the kernel remembers of a device, even after its client has died. */
struct device_info {
	bool is_attached;
	bool is_incomplete;   /* it takes up its index but has no disk; remove() frees it */
	bool is_deleted;      /* it takes up its index until its last user closes it */
	uint64_t mark;        /* see device_mark() */
	unsigned queue_count; /* in the kernel */
	size_t pool_bytes;    /* that each of those needs; 0 if any will do */
};

/* A device as its client serves it. */
struct kernel_device {
	struct device device;
	struct loop *main_loop;
	struct volume *volume;
	uint64_t timeout;          /* how long I/O may wait for a client that has died */
	uint32_t sector_bytes;     /* the logical block size */
	bool is_taken_back;        /* the device exists already, from an earlier client */
	bool is_in_outage;         /* for the main loop: I/O waits for the server */
	unsigned connection_count; /* for NBD */
	/* Our ends of the NBD driver's sockets, which stay open across a restart. */
	unsigned socket_count;
	int socket_fds[VOLUME_QUEUES_MAX];
	struct task ended; /* posted to the main loop when the kernel removes the device */
	void *state;       /* the driver's own; NULL unless the device is bound */
};

struct block_driver {
	const char *node_prefix; /* in /dev and /sys/block */
	const char *module;
	bool needs_all_queues; /* each of the kernel's queues needs one of the volume's */
	/* What each queue of a new device should get. */
	size_t (*pool_bytes)(unsigned queue_count, unsigned queue_depth);

	/* These block, and work from any thread or process. */
	int (*probe)(struct error *error);
	struct device_info (*inspect)(unsigned index);
	/* Fails further I/O. May wait for the requests that a living client has taken. */
	int (*remove)(unsigned index, struct error *error);
	/* After remove(), with the device closed: clears what the next user would inherit. */
	void (*reset)(unsigned index);

	/* These run in the blocking pool. -EBUSY from bind() means that the index is taken. */
	int (*bind)(struct kernel_device *kdev, struct error *error);
	int (*grow)(struct kernel_device *kdev, uint64_t size, struct error *error);
	int (*update_timeout)(struct kernel_device *kdev,
			      struct error *error); /* to kdev->timeout */

	/* These run on the main loop, once bind() has set `state`. A failed bind() may set it. */
	void (*serve)(struct kernel_device *kdev);
	/* After remove(). Frees the state, and posts `done`. */
	void (*release)(struct kernel_device *kdev, struct task *done);
	/* Posts `done` once the program may be replaced without delaying I/O for long. */
	void (*suspend)(struct kernel_device *kdev, struct task *done);
};

extern const struct block_driver nbd_driver, ublk_driver;
