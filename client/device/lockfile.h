/*
 * A device's nameplate: a file in /run that says which session the device shows. Its client keeps
 * it locked until it ends, also through a restart, and that is how other commands find the client.
 */
#pragma once

#include <signal.h>
#include <sys/types.h>

#include "client/device/device.h"

#define SIGNAL_RESTART SIGUSR1
#define SIGNAL_FORCE_DETACH SIGUSR2

/* Programs of different versions share it: only ever add fields at the end. */
struct device_lockfile {
	struct id export;
	uint64_t answer_count; /* rises when the client has come up, or has refused a restart */
	char refusal[768];     /* empty if it has come up */
	uint64_t epoch;        /* of the lease under which it is written; 0 for a reader */
};

static_assert(offsetof(struct device_lockfile, epoch) == 792,
	      "a client of an older release may write it");

/* Fails with -EBUSY if the device has a client. `fd` is -1, or one that a restart carried over. */
int lockfile_lock(struct device device, int *fd, struct error *error);
/* All zeroes if it was never written. */
struct device_lockfile lockfile_read(int fd);
int lockfile_write(int fd, const struct device_lockfile *lockfile, struct error *error);

/* Not for the device's own client, since closing any descriptor of the file would unlock it. */

struct device_lockfile lockfile_of(struct device device);
/* The client's process, or 0 if there is none, or -1 if it is in another PID namespace. */
pid_t lockfile_holder(struct device device);
/* Every device that has had a plate since boot. Returns how many, in a list to be freed. */
size_t lockfile_list(struct device **devices);
