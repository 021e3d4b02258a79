/*
 * The sockets from which a modification may still reach the disk. Shared by all workers.
 *
 * When a request times out, the kernel hangs up its socket and sends it again on another, while
 * the original may be unread or in flight. Were that to land late, it would undo newer writes. So
 * a modification starts only if, at some time after it was read, nobody here was hung up. The
 * sockets themselves are asked, since the worker that owns one may not have noticed yet.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/base/util.h"

enum {
	NBD_CONNECTIONS_MAX = 64
};

struct nbd_roster {
	pthread_rwlock_t lock;
	atomic_uint count;
	int fds[NBD_CONNECTIONS_MAX];
};

void nbd_roster_init(struct nbd_roster *roster);
void nbd_roster_destroy(struct nbd_roster *roster);

void nbd_roster_add(struct nbd_roster *roster, int fd);
void nbd_roster_remove(struct nbd_roster *roster, int fd);

/* One system call, or none while there is a single socket. */
bool nbd_roster_has_hang_up(struct nbd_roster *roster);
