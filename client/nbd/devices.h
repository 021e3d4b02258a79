/* The kernel's NBD devices that nbd-client has connected to our socket. */
#pragma once

#include "client/daemon/sectors.h"
#include "client/device/users.h"
#include "client/nbd/listener.h"

enum {
	ENDLESS_TIMEOUT_SECONDS = 2000000 /* about the most that the kernel can count */
};

struct served_device {
	struct device device;
	pid_t pid; /* of the nbd-client that connected it */
	unsigned connection_count;
	bool is_adopted; /* from a predecessor */
	int claim_fd;    /* -1 unless it is claimed */
};

struct served_devices {
	unsigned count;
	struct served_device devices[NBD_CONNS_MAX];
	bool may_lack_one; /* another peer may be a device, which could not be identified */
	bool has_program;  /* there is any other peer */
	pid_t program_pid; /* of one of those; 0 if unknown */
};

/* Reads only sysfs attributes that never wait. */
void served_devices_find(const struct nbd_peer_list *peers, struct served_devices *found);
/*
 * For the peers that have just sent their first request. Tells the listener which are the kernel,
 * and hangs up on a device whose sectors would misplace the partitions, adding it to `refused`.
 * Returns whether any is new.
 */
bool served_devices_welcome(struct nbd_listener *listener, const struct sector_choice *sectors,
			    struct served_devices *refused);

/* The rest blocks, and logs what it does. */

/* Lifts the kernel's time-out, and sets the I/O scheduler, except for those that are `tuned`. */
void served_devices_tune(const struct served_devices *found, const struct served_devices *tuned);
/* Grows the devices that have the export's old size. */
void served_devices_grow(const struct served_devices *found, uint64_t old_size, uint64_t size);

/* As a front end's claim(). On failure it empties `found`. */
int served_devices_claim(struct served_devices *found, enum stop_cause cause, struct error *error);
void served_devices_release(struct served_devices *claimed);
int served_devices_write_back(const struct served_devices *claimed, struct error *error);
void served_devices_disconnect(const struct served_devices *claimed);
/* Says what a stop will cost each device. */
void served_devices_warn_of_stop(const struct served_devices *found,
				 const struct served_devices *claimed);
