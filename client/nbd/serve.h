/* The front end of `serve --socket`. */
#pragma once

#include "client/daemon/sectors.h"
#include "client/daemon/socket.h"
#include "client/nbd/devices.h"

/* The command allocates it zeroed, and sets `socket`. */
struct nbd_front_end {
	struct served_socket *socket;
	struct client *client;
	struct nbd_listener *listener;
	struct nbd_peer_list handed; /* from the predecessor, and later for the successor */
	struct task new_peers;
	struct sector_choice sectors;
	struct served_devices tuned, claimed;
	struct served_devices refused; /* from the main loop, for tune() to disconnect */
	pthread_mutex_t refused_lock;
	bool is_stopped_by_command;
};

extern const struct front_end nbd_front_end;
