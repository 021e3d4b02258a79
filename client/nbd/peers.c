#include "client/nbd/peers.h"

#include <sys/socket.h>

void nbd_peer_table_init(struct nbd_peer_table *table)
{
	pthread_mutex_init(&table->lock, NULL);
	table->list.count = 0;
}

void nbd_peer_table_destroy(struct nbd_peer_table *table)
{
	pthread_mutex_destroy(&table->lock);
}

void nbd_peer_table_add(struct nbd_peer_table *table, int fd,
			const struct nbd_negotiated *negotiated)
{
	struct ucred credentials = {0};
	socklen_t size = sizeof(credentials);

	getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size);
	pthread_mutex_lock(&table->lock);
	assert(table->list.count < NBD_CONNS_MAX);
	table->list.peers[table->list.count++] =
		(struct nbd_peer){fd, *negotiated, credentials.pid};
	pthread_mutex_unlock(&table->lock);
}

void nbd_peer_table_remove(struct nbd_peer_table *table, int fd)
{
	struct nbd_peer *peers = table->list.peers;

	pthread_mutex_lock(&table->lock);
	unsigned last = --table->list.count;

	for (unsigned i = 0; i < last; i++)
		if (peers[i].fd == fd)
			peers[i] = peers[last];
	pthread_mutex_unlock(&table->lock);
}

void nbd_peer_table_copy(struct nbd_peer_table *table, struct nbd_peer_list *copy)
{
	pthread_mutex_lock(&table->lock);
	*copy = table->list;
	pthread_mutex_unlock(&table->lock);
}
