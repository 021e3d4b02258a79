/* The server: listeners, exports and conns. It starts no threads; all calls are on the main loop.
 */
#pragma once

#include "common/cli/options.h"
#include "server/export/export.h"
#include "server/session/mem_quota.h"

enum {
	SERVER_LISTENERS_MAX = 16,
	/* Control links that have not opened an export, authenticated or not. */
	SERVER_PENDING_CONNS_MAX = 256,
	SERVER_PENDING_CONNS_OF_HOST_MAX = 128, /* so that one host cannot lock out the others */
	SERVER_CLIENTS_DEFAULT = 256,
};

/* What the server runs on: the real thing, or a simulation. */
struct server_world {
	struct loop *main_loop;
	struct loop *const *workers;
	unsigned worker_count;
	const struct state_store *state_store;
	struct id boot;
};

struct server_settings {
	const struct keyring *keyring; /* NULL for --no-auth */
	enum toggle encrypt;
	unsigned max_clients;
	struct mem_quota_limits limits;
};

struct server_listener {
	struct server *server;
	const struct transport *transport;
	struct link_listener *listener;
};

/* A configured export that cannot be opened yet. */
struct absent_export {
	struct list node;
	struct export_settings settings;
	int code;
	struct error reason;
	uint64_t since;
};

struct server {
	struct server_world world;
	struct server_settings settings;
	struct mem_quota mem_quota;
	struct server_listener listeners[SERVER_LISTENERS_MAX];
	unsigned listener_count;
	struct list exports;
	unsigned closing_export_count; /* these have left the list */
	struct list absent_exports;    /* the owner's, who empties it before a stop */
	struct list conns;
	unsigned next_worker;

	unsigned hold_count;          /* changes under way, which a stop waits for */
	struct wait_group destroying; /* rejected links, and listeners */
	struct task review;
	struct task *stopped; /* set once stopping */
	int stop_result;      /* negative if an export could not be closed cleanly */
};

/* It needs no clean-up once it has stopped. */
void server_init(struct server *server, const struct server_world *world,
		 const struct server_settings *settings);

/* From outside the main loop, which it may turn while it waits. */
int server_listen(struct server *server, const struct transport *transport,
		  const struct sockaddr_storage *socket, struct error *error);

/* Includes one that is being retired, until its backend is being closed. */
struct export *server_find_export(struct server *server, const char *name);

struct absent_export *server_find_absent(struct server *server, const char *name);

/* Retires every export, closes every link, and then defers `stopped`. */
void server_stop(struct server *server, struct task *stopped);

/* For a conn or an export that has gone. */
void server_review(struct server *server);
