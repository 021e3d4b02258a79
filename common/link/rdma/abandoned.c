#include "common/link/rdma/abandoned.h"

#include <pthread.h>

#include "common/link/address.h"

enum {
	BACKOFF_DOUBLINGS_MAX = 5
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list connects = {&connects, &connects}; /* oldest first */

void abandoned_add(struct abandoned *connect, const struct sockaddr_storage *peer, uint64_t now)
{
	connect->peer = peer;
	connect->since = now;
	pthread_mutex_lock(&lock);
	list_append(&connects, &connect->node);
	pthread_mutex_unlock(&lock);
}

void abandoned_remove(struct abandoned *connect)
{
	pthread_mutex_lock(&lock);
	list_remove(&connect->node);
	pthread_mutex_unlock(&lock);
}

bool abandoned_connects_exist(void)
{
	pthread_mutex_lock(&lock);

	bool exist = !list_is_empty(&connects);

	pthread_mutex_unlock(&lock);
	return exist;
}

/* Those that are left keep retransmitting, and end when the host is back, which ends the wait. */
uint64_t abandoned_backoff(const struct sockaddr_storage *peer, uint64_t now)
{
	uint64_t count = 0, latest = 0;

	pthread_mutex_lock(&lock);
	list_for_each(connect, &connects, struct abandoned, node) {
		if (socket_same_host(connect->peer, peer)) {
			count++;
			latest = connect->since;
		}
	}
	pthread_mutex_unlock(&lock);
	if (count < 2)
		return 0;

	uint64_t due = latest + (SECOND << min_u64(count - 1, BACKOFF_DOUBLINGS_MAX));

	return due - min_u64(due, now);
}
