/* Accepts NBD connections and runs their handshakes, on the main loop. */
#pragma once

#include "client/nbd/protocol.h"
#include "client/nbd/socket.h"
#include "common/loop/accept.h"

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

/* With NULL settings there is no socket, and nothing is accepted. */
int nbd_acceptor_open(struct nbd_acceptor *acceptor, const struct nbd_socket_settings *settings,
		      struct error *error);
void nbd_acceptor_close(struct nbd_acceptor *acceptor);
