/* The front end of `attach`: a block device of this host, through either kernel driver. */
#pragma once

#include "client/daemon/client.h"
#include "client/device/lockfile.h"
#include "client/device/names.h"

struct attachment {
	/* Set by the command, as are kdev's device and connections. */
	struct client client;
	const char *name; /* NULL for the export's */
	bool has_index;   /* otherwise any free device will do */

	/* The steps change these. Once published, the index and the name are final. */
	struct kernel_device kdev;
	struct device_lockfile lockfile;
	struct device_name linked_name;
	int lockfile_fd, claim_fd;
};

extern const struct front_end attachment_front_end;

/*
 * Blocks, and may ask the server. If this command repeats that of a client that has died, chooses
 * that client's device, to take it back. Fails if a new device would cost that one its lease.
 */
int attachment_find_orphan(struct attachment *attachment, struct error *error);
