/*
 * A session's paths. Each is one target: it holds one connection at a time, and dials again when
 * that has gone. The connection reports to the session, which passes on what concerns the path.
 */
#pragma once

#include "client/session/conn.h"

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

/* Closes its connection, if any, and dials again. */
void path_hang_up(struct path *path);
/* Closes its connection, if any, and dials no more. */
void path_stop(struct path *path);

struct path_status path_status(const struct path *path);

/* For the events of its connection. */

void path_note_found(struct path *path, const char *export_name);
void path_note_up(struct path *path);
struct path_failure path_note_failure(struct path *path, int code, const struct error *cause);

/* All the paths of a session: questions and orders that concern every one of them. */

struct client_session_settings;

struct multipath {
	struct client_conn_setup conn_setup;
	struct destination origin; /* its key and route serve for the targets that are added */
	struct path paths[WIRE_PATHS_MAX];
	unsigned count; /* of the places that have ever been used */
	/*
	 * The closed connections whose requests the server may still be working on. Those are sent
	 * again only once it has confirmed a fence, or an old write could land after a new one.
	 */
	struct list fences;
};

void multipath_start(struct multipath *multipath, const struct client_session_settings *settings,
		     const struct client_conn_setup *conn_setup);
/* Starts a path in the first free place, unless one leads there already. */
int multipath_add(struct multipath *multipath, const struct target *target,
		  const struct transport *transport, struct error *error);
int multipath_remove(struct multipath *multipath, const struct target *target, struct error *error);
/* These two pass over the paths that have been removed. */
unsigned multipath_target_count(const struct multipath *multipath);
void multipath_status(const struct multipath *multipath, struct path_status *statuses);

unsigned multipath_up_count(const struct multipath *multipath);
bool multipath_is_stopped(const struct multipath *multipath);
/* Whether every path has failed, other than with a class that has its bit in `passing`. */
bool multipath_is_hopeless(const struct multipath *multipath, unsigned passing);
/* A path whose connection has been opened and is not yet closed, or NULL. */
const struct path *multipath_find_opened(const struct multipath *multipath);

/* Sets each path's heartbeat, and asks for the fences on those that are up. */
void multipath_maintain(struct multipath *multipath, uint64_t lease_time);
/* For when a path's connection has closed. */
void multipath_note_closed(struct multipath *multipath, unsigned index);
void multipath_confirm_fence(struct multipath *multipath, uint64_t generation);
/* For a session that will send nothing more, and so needs no fence. */
void multipath_drop_fences(struct multipath *multipath);
/* As client_conn_update_buffers(), for every connection. */
int multipath_update_buffers(struct multipath *multipath, struct error *error);
/* Logs why each path is down, unless that is `reported`, which may be NULL. */
void multipath_log_failures(const struct multipath *multipath, const struct error *reported);

/* Tells the server on every path that is up. One answer is enough, as is having no path left. */
void multipath_announce_restart(struct multipath *multipath);
bool multipath_is_restart_announced(const struct multipath *multipath);

/* Stops the paths that are not up, and asks on one of the others to free the lease. */
void multipath_free_lease(struct multipath *multipath);
void multipath_stop(struct multipath *multipath);
