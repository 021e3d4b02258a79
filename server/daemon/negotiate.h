/* Pending connections: control links that have not opened an export. It bounds their number. */
#pragma once

#include "server/export/export.h"

enum {
	PENDING_CONNS_MAX = 256,
	PENDING_CONNS_OF_HOST_MAX = 128, /* so that one host cannot lock out the others */
};

/* The server sets the first two, and initializes the list. */
struct negotiator {
	struct server_env *env;
	const struct list *exports;
	struct list pending;
};

/* Others may read `conn`. */
struct pending_conn {
	struct conn *conn;
	struct list node;
	struct negotiator *negotiator;
	bool pins_memory;
	/* The export of the last LOOKUP, by name and instance, since it may be gone by OPEN. */
	char chosen_name[EXPORT_NAME_BYTES];
	struct id chosen_instance;
};

#define negotiator_for_each(item, negotiator)                                                      \
	list_for_each(item, &(negotiator)->pending, struct pending_conn, node)

/* Takes a new control link, unless it fails. */
int negotiator_accept(struct negotiator *negotiator, struct link *link, bool pins_memory,
		      struct error *error);
