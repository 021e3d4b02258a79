/* Accepts connections on a listening socket, and backs off while descriptors or memory run out. */
#pragma once

#include <sys/socket.h>

#include "common/loop/loop.h"

/* The owner sets the first two fields, and zeroes the rest. */
struct accept_watch {
	/* Takes over `fd`, which is non-blocking. May stop the watch, but not free it. */
	void (*accepted)(struct accept_watch *watch, int fd, const struct sockaddr_storage *peer);
	const char *what; /* for the log, such as "an NBD client" */
	struct watch socket;
	struct timer resume;
};

/* While the watch is stopped, connections wait in the kernel's backlog. */
void accept_watch_start(struct accept_watch *watch, struct loop *loop, int listening_fd);
void accept_watch_stop(struct accept_watch *watch);
