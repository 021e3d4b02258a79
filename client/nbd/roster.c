#include "client/nbd/roster.h"

#include <poll.h>

void nbd_roster_init(struct nbd_roster *roster)
{
	pthread_rwlockattr_t attributes;

	/* Busy workers must not keep a socket from joining or leaving. */
	pthread_rwlockattr_init(&attributes);
	pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
	pthread_rwlock_init(&roster->lock, &attributes);
	pthread_rwlockattr_destroy(&attributes);
	roster->count = 0;
}

void nbd_roster_destroy(struct nbd_roster *roster)
{
	pthread_rwlock_destroy(&roster->lock);
}

void nbd_roster_add(struct nbd_roster *roster, int fd)
{
	pthread_rwlock_wrlock(&roster->lock);
	assert(roster->count < NBD_CONNECTIONS_MAX);
	roster->fds[roster->count++] = fd;
	pthread_rwlock_unlock(&roster->lock);
}

void nbd_roster_remove(struct nbd_roster *roster, int fd)
{
	pthread_rwlock_wrlock(&roster->lock);
	unsigned last = --roster->count;

	for (unsigned i = 0; i < last; i++)
		if (roster->fds[i] == fd)
			roster->fds[i] = roster->fds[last];
	pthread_rwlock_unlock(&roster->lock);
}

bool nbd_roster_has_hang_up(struct nbd_roster *roster)
{
	struct pollfd polls[NBD_CONNECTIONS_MAX];
	int hung_up_count;

	if (roster->count < 2)
		return false;
	pthread_rwlock_rdlock(&roster->lock);
	unsigned count = roster->count;

	/* With no events asked for, only hang-ups and errors are reported. */
	for (unsigned i = 0; i < count; i++)
		polls[i] = (struct pollfd){.fd = roster->fds[i]};
	do
		hung_up_count = poll(polls, count, 0);
	while (hung_up_count < 0 && (errno == EINTR || errno == ENOMEM));
	pthread_rwlock_unlock(&roster->lock);
	return hung_up_count != 0;
}
