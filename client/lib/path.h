/*
 * A path is one target. It holds one connection at a time, and dials again when that has gone.
 * The connection reports to the session, which passes on what concerns the path.
 */
#pragma once

#include "client/lib/conn.h"

enum path_state {
	PATH_STOPPED,
	PATH_BACKING_OFF, /* it has no connection, and will dial */
	PATH_CONNECTING,
	PATH_UP,
	PATH_CLOSING,  /* its connection is; then it dials again */
	PATH_STOPPING, /* its connection is closing, and is the last */
};

struct path {
	enum path_state state;
	bool is_removed; /* it is no longer one of the session's targets */
	struct destination destination;
	char export_name[EXPORT_NAME_BYTES];
	struct client_conn_setup conn_setup;
	struct client_conn *conn; /* NULL while stopped or backing off */
	struct heartbeat heartbeat;

	struct timer retry;
	uint64_t dialled;
	unsigned failure_count; /* since it was last up for a while */
	uint64_t connect_time;  /* what a connect is expected to take */
	bool has_been_up;
	uint64_t since; /* it last came up or went down */
	bool has_failed;
	struct error last_error;
	struct error notice; /* the server's, as last logged */
};

struct path_status {
	struct address_text address;
	const char *export_name; /* empty if the target names none and has never been reached */
	bool is_up;
	uint64_t since;
	const char *last_error;
	struct client_conn_info conn; /* all zeroes unless it is up */
};

struct path_failure {
	bool was_up;
	bool has_been_up;
	bool is_news;       /* it differs from the path's last failure */
	struct error error; /* with the path's name */
};

/* Fills in the destination and export name of `conn_setup`. */
void path_start(struct path *path, const struct destination *destination, const char *export_name,
		const struct client_conn_setup *conn_setup);
/* Closes its connection, if any, and dials again. */
void path_hang_up(struct path *path);
/* Closes its connection, if any, and dials no more. */
void path_stop(struct path *path);
/* Stops it, and frees its place once it has stopped. */
void path_remove(struct path *path);
/* For this connection and all later ones. */
void path_set_heartbeat(struct path *path, struct heartbeat heartbeat);

bool path_is_up(const struct path *path);
bool path_is_stopped(const struct path *path);
bool path_is_removed(const struct path *path);
/* A target that names no export matches any. */
bool path_leads_to(const struct path *path, const struct target *target);
/* NULL if it has none. */
struct client_conn *path_conn(const struct path *path);
/* Its latest failure, or NULL if there has been none since it was last forgotten. */
const struct error *path_last_failure(const struct path *path);
void path_forget_failure(struct path *path);
struct path_status path_status(const struct path *path);

/* For the events of its connection. */

void path_note_found(struct path *path, const char *export_name);
void path_note_up(struct path *path);
struct path_failure path_note_failure(struct path *path, int code, const struct error *cause);
/* Returns the connection, which is the caller's from now on. */
struct client_conn *path_note_closed(struct path *path);
