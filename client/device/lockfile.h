/*
 * A device's lock file in /run. It names the export and the lease that the device shows, so that a
 * later client can take the device back. The client holds the lock until it exits, also across a
 * restart. Beside the file is a link to that client's control socket.
 */
#pragma once

#include <sys/types.h>

#include "client/device/names.h"

/* Programs of different releases share the file, so only ever add fields at the end. */
struct device_lockfile {
	struct id export;
	uint8_t reserved[776];
	uint64_t epoch; /* of the writer's lease; 0 for a reader */
};

static_assert(offsetof(struct device_lockfile, epoch) == 792, "this is a released format");

/* Checks that lock files can be created. */
int lockfile_check_directory(struct error *error);
/* Fails with -EBUSY if the device has a client. `fd` is -1, or was inherited in a restart. */
int lockfile_lock(struct device device, int *fd, struct error *error);
/* All zeroes if the file was never written. */
struct device_lockfile lockfile_read(int fd);
int lockfile_write(int fd, const struct device_lockfile *lockfile, struct error *error);

/* For the lock's holder. `socket` is its control socket, or empty if it has none. */
int lockfile_link_control(struct device device, const char *socket, struct error *error);
/* The link's path. A link outlives its client, so check which process answers there. */
struct device_text lockfile_control(struct device device);

/* The device's client must not call these: closing any descriptor of the file drops its lock. */

/* The client's process, or 0 if there is none, or -1 if it is in another PID namespace. */
pid_t lockfile_holder(struct device device);

/*
 * Whether the process `client` answers on the device's control socket, and takes the requests
 * "restart" and "force-detach" there. If not, only signals reach it: it may have no control
 * socket, or hang.
 */
bool device_client_takes_requests(struct device device, pid_t client, uint64_t timeout);

/* Fails as control_ask_at() does. */
int device_client_ask(struct device device, const char *request, uint64_t timeout,
		      struct error *error);

/* Attached devices whose client has died. Only root can find them. */

struct orphan {
	struct device device;
	struct device_name name;
	struct id export;
	bool is_writer;
	uint64_t size;
	struct error advice;
};

/* Blocks until each client that has been killed is gone, for a few seconds at most. */
void orphans_await_killed_clients(void);
/* Blocks. Returns their number, and an array to be freed. A device's client must not call it. */
size_t orphans_find(struct orphan **orphans);
