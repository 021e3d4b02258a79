/* The open connections of a listener. Any thread may use the table. */
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include "client/nbd/hangup_fence.h"
#include "client/nbd/protocol.h"

struct nbd_peer {
	int fd;
	struct nbd_negotiated negotiated;
	pid_t pid;       /* of the process that connected, even if that has ended; 0 if unknown */
	bool is_adopted; /* it did not connect to this listener */
	bool is_new;     /* it has sent its first request, and nobody has taken note yet */
};

struct nbd_peer_list {
	unsigned count;
	struct nbd_peer peers[NBD_CONNS_MAX];
};

struct nbd_peer_table {
	pthread_mutex_t lock;
	struct nbd_peer_list list;
};

struct nbd_peer nbd_peer_of(int fd, const struct nbd_negotiated *negotiated, bool is_adopted);

void nbd_peer_table_init(struct nbd_peer_table *table);
void nbd_peer_table_destroy(struct nbd_peer_table *table);

/* The table does not own the descriptors. Remove one before closing it. */
void nbd_peer_table_add(struct nbd_peer_table *table, int fd,
			const struct nbd_negotiated *negotiated, bool is_adopted);
void nbd_peer_table_remove(struct nbd_peer_table *table, int fd);
void nbd_peer_table_mark_new(struct nbd_peer_table *table, int fd);
/* Harmless if it has been removed. */
void nbd_peer_table_mark_kernel(struct nbd_peer_table *table, int fd);
/* Shuts down every connection that the process made. */
void nbd_peer_table_hang_up(struct nbd_peer_table *table, pid_t pid);
/* Copies a peer that is new, which it then no longer is. False if there is none. */
bool nbd_peer_table_take_new(struct nbd_peer_table *table, struct nbd_peer *peer);
void nbd_peer_table_copy(struct nbd_peer_table *table, struct nbd_peer_list *copy);
