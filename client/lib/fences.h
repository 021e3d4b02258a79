/*
 * The closed connections whose requests the server may still be working on. Those requests are
 * sent again only once the server has confirmed a fence, or an old write could land after a new
 * one.
 */
#pragma once

#include "client/lib/conn.h"

struct fences {
	struct list waiting;
};

void fences_init(struct fences *fences);
/* Takes over a closed connection. */
void fences_add(struct fences *fences, struct client_conn *closed);
/* For a connection that is up. Each asks once for each fence, and the first answer counts. */
void fences_ask(struct fences *fences, unsigned path, struct client_conn *asker);
void fences_confirm(struct fences *fences, uint64_t generation);
/* For a session that will send nothing more, and so needs no fence. */
void fences_drop(struct fences *fences);
