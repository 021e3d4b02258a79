#include "client/nbd/hangup_fence.h"

#include <poll.h>

void nbd_hangup_fence_init(struct nbd_hangup_fence *fence)
{
	pthread_rwlockattr_t attributes;

	/* Busy workers must not keep a socket from joining or leaving. */
	pthread_rwlockattr_init(&attributes);
	pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
	pthread_rwlock_init(&fence->lock, &attributes);
	pthread_rwlockattr_destroy(&attributes);
	fence->count = 0;
}

void nbd_hangup_fence_destroy(struct nbd_hangup_fence *fence)
{
	pthread_rwlock_destroy(&fence->lock);
}

void nbd_hangup_fence_add(struct nbd_hangup_fence *fence, int fd)
{
	pthread_rwlock_wrlock(&fence->lock);
	assert(fence->count < NBD_CONNS_MAX);
	fence->fds[fence->count++] = fd;
	pthread_rwlock_unlock(&fence->lock);
}

void nbd_hangup_fence_remove(struct nbd_hangup_fence *fence, int fd)
{
	pthread_rwlock_wrlock(&fence->lock);
	unsigned last = --fence->count;

	for (unsigned i = 0; i < last; i++)
		if (fence->fds[i] == fd)
			fence->fds[i] = fence->fds[last];
	pthread_rwlock_unlock(&fence->lock);
}

bool nbd_hangup_fence_is_up(struct nbd_hangup_fence *fence)
{
	struct pollfd polls[NBD_CONNS_MAX];
	int hung_up_count;

	if (fence->count < 2)
		return false;
	pthread_rwlock_rdlock(&fence->lock);
	unsigned count = fence->count;

	/* With no events asked for, only hang-ups and errors are reported. */
	for (unsigned i = 0; i < count; i++)
		polls[i] = (struct pollfd){.fd = fence->fds[i]};
	do
		hung_up_count = poll(polls, count, 0);
	while (hung_up_count < 0 && (errno == EINTR || errno == ENOMEM));
	pthread_rwlock_unlock(&fence->lock);
	return hung_up_count != 0;
}
