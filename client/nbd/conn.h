/*
 * NBD connections in their transmission phase, on the loop of one of the volume's queues. Calls go
 * down this list:
 *
 *   conn.c     watches the socket, runs the two halves, and ends the connection
 *   input.c    receives requests, and runs all but reads and block status
 *   output.c   runs reads and block status, and sends all replies
 *   lender.c   gives large reads to the kernel's driver without a copy
 *   request.c  a request's states, and its operations on the disk
 *   pool.c     the buffers, which the connections of one queue share
 *
 * An event only records what happened and defers the connection's task. So one turn of the loop
 * makes one read for many requests, and one write for many replies.
 */
#pragma once

#include "client/nbd/hangup_fence.h"
#include "client/nbd/pool.h"
#include "client/nbd/protocol.h"

/* The connections of one queue. Unless noted, calls are made on that queue's loop. */
struct nbd_worker {
	/*
	 * Set by the owner. conn_closed() takes over the descriptor, which has left the fence. If
	 * it is handed over, its stream stands between two requests. conn_ended() follows when the
	 * connection has been freed. conn_spoke(), which may be NULL, tells of its first bytes.
	 */
	void (*conn_closed)(struct nbd_worker *worker, int fd, bool is_handed_over);
	void (*conn_ended)(struct nbd_worker *worker);
	void (*conn_spoke)(struct nbd_worker *worker, int fd);

	const struct volume *volume;
	struct nbd_hangup_fence *fence;
	struct nbd_pool pool;
	struct list conns;
};

/* From any thread. */
void nbd_worker_init(struct nbd_worker *worker, const struct volume *volume,
		     const struct volume_queue *queue, struct nbd_hangup_fence *fence);
bool nbd_worker_has_conns(const struct nbd_worker *worker);
/* Once it has no connections. */
void nbd_worker_destroy(struct nbd_worker *worker);

/* From any thread. Takes over the descriptor, and adds it to the fence. */
void nbd_conn_start(struct nbd_worker *worker, int fd, const struct nbd_negotiated *negotiated);

/* As if `is_kernel` had been set from the start. Harmless for another worker's connection. */
void nbd_worker_note_kernel(struct nbd_worker *worker, int fd);
/* Wakes the connections whose modifications wait at the fence. */
void nbd_worker_recheck_fence(struct nbd_worker *worker);
/* Each connection answers what its peer has sent so far and closes, or drops a peer that hangs. */
void nbd_worker_stop(struct nbd_worker *worker);
/*
 * Each answers the requests that it has begun to read, and is then handed over. A peer that holds
 * this up and makes no progress for `timeout`, which may be FOREVER, is dropped.
 */
void nbd_worker_hand_over(struct nbd_worker *worker, uint64_t timeout);

/* Enlarges a connection's send buffer, which is all that limits a Unix stream. */
void nbd_socket_enlarge(int fd);
