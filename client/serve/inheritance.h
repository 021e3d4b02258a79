/* What `serve` passes to its successor in a restart. */
#pragma once

#include "client/nbd/peers.h"
#include "client/process.h"
#include "common/base/host.h"

struct serve_inheritance {
	int listening_fd;
	bool owns_socket_name; /* the last client removes it */
	struct nbd_peer_list connections;
	/* The connections may go on only if the successor resumes this very session. */
	struct id export;
	uint64_t epoch, size;
};

void serve_inheritance_pack(const struct serve_inheritance *inheritance, struct handover *handover);
int serve_inheritance_unpack(const struct handover *handover, struct serve_inheritance *inheritance,
			     struct error *error);
