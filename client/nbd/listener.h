/* The NBD front end: serves a volume on a Unix socket. All calls are made on the main loop. */
#pragma once

#include "client/nbd/hangup_fence.h"
#include "client/nbd/protocol.h"
#include "client/session/volume.h"
#include "common/base/unix_socket.h"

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

struct nbd_peer nbd_peer_of(int fd, const struct nbd_negotiated *negotiated, bool is_adopted);

struct nbd_listener;

/*
 * Takes over the listening socket. With NULL there is none, and connections come from
 * nbd_listener_adopt() alone.
 */
struct nbd_listener *nbd_listener_start(struct loop *main_loop, struct volume *volume,
					const struct unix_socket *listening);

/* Takes over a socket that is past its handshake. */
void nbd_listener_adopt(struct nbd_listener *listener, int fd,
			const struct nbd_negotiated *negotiated, unsigned queue_index);
/* From any thread. The descriptors in the list stay the listener's, and may close at any time. */
void nbd_listener_list_peers(struct nbd_listener *listener, struct nbd_peer_list *list);

/*
 * Call it before the loop's next turn. `task` is then posted to the main loop whenever a peer has
 * sent its first request. By then a kernel's device can be found in sysfs.
 */
void nbd_listener_report_new_peers(struct nbd_listener *listener, struct task *task);
/* False if there is none left. */
bool nbd_listener_take_new_peer(struct nbd_listener *listener, struct nbd_peer *peer);
/* Sets `is_kernel` for a peer that was taken in this turn. */
void nbd_listener_note_kernel(struct nbd_listener *listener, const struct nbd_peer *peer);
/* Ends every connection that the process made. */
void nbd_listener_hang_up(struct nbd_listener *listener, pid_t pid);

/* Includes closed connections whose operations have not ended yet. */
unsigned nbd_listener_conn_count(const struct nbd_listener *listener);

/*
 * Removes the socket, finishes and answers the requests in flight, closes every connection, frees
 * the listener, and posts `stopped` to the main loop. A peer that does not read is not waited for.
 */
void nbd_listener_stop(struct nbd_listener *listener, struct task *stopped);

/*
 * The same, but takes no further request, and leaves each socket between two requests, so that
 * another listener can go on with it. The listening socket goes back to the caller, still open.
 *
 * With `handed`, the list receives the connections, and peers that hang are dropped. With NULL, the
 * caller holds duplicates of the sockets, and no peer is dropped.
 */
void nbd_listener_hand_over(struct nbd_listener *listener, struct nbd_peer_list *handed,
			    struct task *stopped);
