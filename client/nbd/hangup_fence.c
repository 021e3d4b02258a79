#include "client/nbd/hangup_fence.h"

#include <poll.h>

void nbd_hangup_fence_init(struct nbd_hangup_fence *fence)
{
	fence->count = 0;
	for (unsigned i = 0; i < NBD_CONNS_MAX; i++)
		fence->fds[i] = -1;
}

/* A socket keeps its index in the array, so a check that runs meanwhile cannot miss it. */
static void replace(struct nbd_hangup_fence *fence, int old_fd, int new_fd)
{
	for (unsigned i = 0;; i++) {
		int expected = old_fd;

		assert(i < NBD_CONNS_MAX);
		if (atomic_compare_exchange_strong(&fence->fds[i], &expected, new_fd))
			return;
	}
}

void nbd_hangup_fence_add(struct nbd_hangup_fence *fence, int fd)
{
	replace(fence, -1, fd);
	fence->count++;
}

void nbd_hangup_fence_remove(struct nbd_hangup_fence *fence, int fd)
{
	fence->count--;
	replace(fence, fd, -1);
}

bool nbd_hangup_fence_is_up(struct nbd_hangup_fence *fence)
{
	struct pollfd polls[NBD_CONNS_MAX];
	unsigned count = 0;
	int hung_up_count;

	if (fence->count < 2)
		return false;
	/* With no events asked for, only hang-ups and errors are reported. */
	for (unsigned i = 0; i < NBD_CONNS_MAX; i++) {
		polls[count] = (struct pollfd){.fd = fence->fds[i]};
		count += polls[count].fd >= 0;
	}
	do
		hung_up_count = poll(polls, count, 0);
	while (hung_up_count < 0 && (errno == EINTR || errno == ENOMEM));
	return hung_up_count != 0;
}
