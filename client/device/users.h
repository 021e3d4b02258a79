/* Who uses a device or one of its partitions, and what they have left unwritten. These block. */
#pragma once

#include "client/daemon/client.h"
#include "client/device/device.h"

/* Looks for a mount, a holder or a process, and names it in `user`. */
bool device_find_user(struct device device, struct error *user);
/*
 * Opens the device exclusively, if nothing else uses it. Otherwise fails with -EBUSY, and `error`
 * names the user, without a next step.
 */
int device_claim(struct device device, int *fd, struct error *error);
/*
 * The same, after removing from the device what `cause` allows, as far as that is idle. Fails with
 * -EAGAIN while udev has it open.
 */
int device_claim_for_stop(struct device device, enum stop_cause cause, int *fd,
			  struct error *error);

/* Starts zeroed. */
struct user_wait {
	uint64_t start, last_udev_time;
	bool is_logged;
};

/*
 * For a device that was found busy: sleeps briefly, and returns whether to try again. It allows one
 * second for any user, and up to a minute while udev has the device open.
 */
bool device_wait_for_user(struct device device, struct user_wait *wait);

/*
 * After the removal of a claimed device. An NBD device stays until its last close, and udev may
 * have opened it since the claim. Meanwhile it would pass for one that has lost its client. Warns
 * of a user that keeps it.
 */
void device_await_removal(struct device device, uint64_t mark);

/*
 * Waits until the page cache holds nothing unwritten of a claimed device and its partitions. A
 * writer that is still inside close() no longer shows as a user, so the claim does not ensure that.
 */
int device_write_back(struct device device, int fd);
