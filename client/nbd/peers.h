/* The open connections of a listener. Any thread may use the table. */
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include "client/nbd/hangup_fence.h"
#include "client/nbd/protocol.h"

struct nbd_peer {
	int fd;
	struct nbd_negotiated negotiated;
	pid_t pid; /* of the process that connected, even if that has ended; 0 if unknown */
};

struct nbd_peer_list {
	unsigned count;
	struct nbd_peer peers[NBD_CONNS_MAX];
};

struct nbd_peer_table {
	pthread_mutex_t lock;
	struct nbd_peer_list list;
};

void nbd_peer_table_init(struct nbd_peer_table *table);
void nbd_peer_table_destroy(struct nbd_peer_table *table);

/* The table does not own the descriptors. Remove one before closing it. */
void nbd_peer_table_add(struct nbd_peer_table *table, int fd,
			const struct nbd_negotiated *negotiated);
void nbd_peer_table_remove(struct nbd_peer_table *table, int fd);
void nbd_peer_table_copy(struct nbd_peer_table *table, struct nbd_peer_list *copy);
