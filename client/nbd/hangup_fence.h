/*
 * Keeps a write from a dead connection from landing after newer ones. Shared by all workers.
 *
 * When a request times out, the kernel hangs up its socket and sends the request again on another,
 * while the original may still be unread or in flight. If the original landed late, it would undo
 * newer writes. So the fence holds every socket from which a modification (write, trim or zero) may
 * still reach the disk, and is up while any of them is hung up. A modification starts only after
 * the fence was found down, at some time after the modification was read.
 *
 * The sockets are polled directly, since the worker that owns one may not have noticed yet.
 */
#pragma once

#include <stdatomic.h>

#include "common/base/util.h"

enum {
	NBD_CONNS_MAX = 64
};

struct nbd_hangup_fence {
	atomic_uint count;
	atomic_int fds[NBD_CONNS_MAX]; /* -1 for a free place */
};

void nbd_hangup_fence_init(struct nbd_hangup_fence *fence);

void nbd_hangup_fence_add(struct nbd_hangup_fence *fence, int fd);
void nbd_hangup_fence_remove(struct nbd_hangup_fence *fence, int fd);

/*
 * One system call, or none while there is a single socket. It writes nothing that workers share, so
 * a socket that is leaving may still count as hung up: ask again after each one has left.
 */
bool nbd_hangup_fence_is_up(struct nbd_hangup_fence *fence);
