/* Accepts NBD connections and runs their handshakes, on the main loop. */
#pragma once

#include "client/nbd/protocol.h"
#include "client/session/volume.h"
#include "common/base/unix_socket.h"
#include "common/loop/loop.h"

struct nbd_acceptor {
	/* Set by the owner. admit() takes over the descriptor. */
	struct loop *loop;
	const struct volume *volume;
	bool (*is_full)(struct nbd_acceptor *acceptor);
	void (*admit)(struct nbd_acceptor *acceptor, int fd,
		      const struct nbd_negotiated *negotiated);

	struct unix_socket socket;
	struct accept_watch watch;
	struct list pending_conns; /* oldest first */
	unsigned pending_count;
};

/* Takes over the listening socket. With NULL, nothing is accepted. */
void nbd_acceptor_open(struct nbd_acceptor *acceptor, const struct unix_socket *listening);
/* Accepts no more, and gives the listening socket up. Handshakes under way go on. */
void nbd_acceptor_give_up_socket(struct nbd_acceptor *acceptor);
bool nbd_acceptor_is_idle(const struct nbd_acceptor *acceptor);
void nbd_acceptor_close(struct nbd_acceptor *acceptor);
