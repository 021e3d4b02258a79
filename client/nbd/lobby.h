/* Accepts connections, and sees each through its handshake. Lives on the main loop. */
#pragma once

#include "client/nbd/protocol.h"
#include "client/nbd/socket.h"

struct nbd_lobby {
	/* Set by the owner. admit() takes over the descriptor. */
	struct loop *loop;
	const struct volume *volume;
	bool (*is_full)(struct nbd_lobby *lobby);
	void (*admit)(struct nbd_lobby *lobby, int fd, const struct nbd_terms *terms);

	struct unix_socket socket;
	struct watch watch;
	struct timer accept_timer;
	struct list guests; /* oldest first */
	unsigned guest_count;
};

/* With NULL settings nobody ever comes. */
int nbd_lobby_open(struct nbd_lobby *lobby, const struct nbd_socket_settings *settings,
		   struct error *error);
void nbd_lobby_close(struct nbd_lobby *lobby);
