/* The server: listeners, pending connections and exports. It starts no threads, and runs on the
 * main loop. */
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

enum {
	SERVER_LISTENERS_MAX = 16,
	SERVER_CLIENTS_DEFAULT = 256,
};

struct server_listener {
	struct server *server;
	const struct transport *transport;
	struct link_listener *listener;
};

struct server {
	struct server_env env;
	struct list exports; /* of struct export_entry */
	struct negotiator negotiator;
	struct server_listener listeners[SERVER_LISTENERS_MAX];
	unsigned listener_count;

	struct wait_group destroying; /* rejected links, and listeners */
	struct task review;
	struct task *stopped; /* set once stopping */
};

/* It needs no clean-up once it has stopped. */
void server_init(struct server *server, const struct server_world *world,
		 const struct server_settings *settings);

/* From outside the main loop, which it may turn while it waits. */
int server_listen(struct server *server, const struct transport *transport,
		  const struct sockaddr_storage *socket, struct error *error);

/*
 * Dismisses every client that `keyring` or its export's present rules refuse. From then on it
 * borrows `keyring`, which is NULL with --no-auth, in place of the old one; it may be the same.
 */
void server_recheck_clients(struct server *server, const struct keyring *keyring);

/* Closes every link, and defers `stopped` once the owner has retired every export too. */
void server_stop(struct server *server, struct task *stopped);

static inline bool server_is_stopping(const struct server *server)
{
	return server->stopped != NULL;
}
