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
	NBD_CONNS_MAX = 64
};

struct nbd_hangup_fence {
	pthread_rwlock_t lock;
	atomic_uint count;
	int fds[NBD_CONNS_MAX];
};

void nbd_hangup_fence_init(struct nbd_hangup_fence *fence);
void nbd_hangup_fence_destroy(struct nbd_hangup_fence *fence);

void nbd_hangup_fence_add(struct nbd_hangup_fence *fence, int fd);
void nbd_hangup_fence_remove(struct nbd_hangup_fence *fence, int fd);

/* One system call, or none while there is a single socket. */
bool nbd_hangup_fence_is_up(struct nbd_hangup_fence *fence);
