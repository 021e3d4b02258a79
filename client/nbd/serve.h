/* The front end of `serve`: a listening NBD socket. */
#pragma once

#include "client/daemon/sectors.h"
#include "client/daemon/socket_session.h"
#include "client/nbd/devices.h"
#include "client/nbd/socket.h"

struct serve {
	/* Set by the command. */
	struct client client;
	struct nbd_socket_settings socket;
	struct unix_socket listening; /* `fd` is -1 unless it is activated or inherited */
	bool is_background;
	bool is_fresh;
	bool is_private; /* no later client will have this socket's path */

	/* The rest is private to serve.c. */
	struct socket_session saved;
	struct nbd_listener *listener;
	struct nbd_peer_list handed; /* from the predecessor, and later for the successor */
	struct task new_peers;
	bool is_new_socket;
	char real_socket[PATH_MAX]; /* empty until it is published */
	struct sector_choice sectors;
	struct served_devices tuned, claimed;
	bool is_stopped_by_command;
};

extern const struct front_end serve_front_end;

/* For a successor: takes the listening socket and the connections from the handover. */
int serve_inherit(struct serve *serve, struct error *error);
