/* The front end of `serve --vhost-user`. */
#pragma once

#include "client/daemon/socket.h"
#include "client/vhost/backend.h"

/* The command allocates it zeroed, and sets `socket`. */
struct vhost_front_end {
	struct served_socket *socket;
	struct client *client;
	struct vhost_backend backend;
	uint32_t sector_bytes;
	bool had_vmm; /* when it was suspended */
};

extern const struct front_end vhost_front_end;
