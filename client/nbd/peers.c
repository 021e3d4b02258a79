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

struct nbd_peer nbd_peer_of(int fd, const struct nbd_negotiated *negotiated, bool is_adopted)
{
	struct ucred credentials = {0};
	socklen_t size = sizeof(credentials);

	getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size);
	return (struct nbd_peer){fd, *negotiated, credentials.pid, .is_adopted = is_adopted};
}

void nbd_peer_table_add(struct nbd_peer_table *table, int fd,
			const struct nbd_negotiated *negotiated, bool is_adopted)
{
	struct nbd_peer peer = nbd_peer_of(fd, negotiated, is_adopted);

	pthread_mutex_lock(&table->lock);
	assert(table->list.count < NBD_CONNS_MAX);
	table->list.peers[table->list.count++] = peer;
	pthread_mutex_unlock(&table->lock);
}

void nbd_peer_table_hang_up(struct nbd_peer_table *table, pid_t pid)
{
	pthread_mutex_lock(&table->lock);
	for (unsigned i = 0; i < table->list.count; i++)
		if (table->list.peers[i].pid == pid)
			shutdown(table->list.peers[i].fd, SHUT_RDWR);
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

void nbd_peer_table_mark_new(struct nbd_peer_table *table, int fd)
{
	pthread_mutex_lock(&table->lock);
	for (unsigned i = 0; i < table->list.count; i++)
		table->list.peers[i].is_new |= table->list.peers[i].fd == fd;
	pthread_mutex_unlock(&table->lock);
}

void nbd_peer_table_mark_kernel(struct nbd_peer_table *table, int fd)
{
	pthread_mutex_lock(&table->lock);
	for (unsigned i = 0; i < table->list.count; i++)
		table->list.peers[i].negotiated.is_kernel |= table->list.peers[i].fd == fd;
	pthread_mutex_unlock(&table->lock);
}

bool nbd_peer_table_take_new(struct nbd_peer_table *table, struct nbd_peer *peer)
{
	bool is_found = false;

	pthread_mutex_lock(&table->lock);
	for (unsigned i = 0; i < table->list.count && !is_found; i++) {
		*peer = table->list.peers[i];
		is_found = peer->is_new;
		table->list.peers[i].is_new = false;
	}
	pthread_mutex_unlock(&table->lock);
	return is_found;
}

void nbd_peer_table_copy(struct nbd_peer_table *table, struct nbd_peer_list *copy)
{
	pthread_mutex_lock(&table->lock);
	*copy = table->list;
	pthread_mutex_unlock(&table->lock);
}
