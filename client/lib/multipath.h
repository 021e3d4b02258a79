/* All the paths of a session: questions and orders that concern every one of them. */
#pragma once

#include "client/lib/fences.h"
#include "client/lib/path.h"
#include "client/lib/session_settings.h"

struct multipath {
	struct client_conn_setup conn_setup;
	struct destination origin; /* its key and route serve for the targets that are added */
	struct path paths[WIRE_PATHS_MAX];
	unsigned count; /* of the places that have ever been used */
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
/* Whether every path has failed. A failure whose verdict has its bit in `passing` does not count.
 */
bool multipath_is_hopeless(const struct multipath *multipath, unsigned passing);
/* A path whose connection has been opened and is not yet closed, or NULL. */
const struct path *multipath_find_opened(const struct multipath *multipath);

/* Sets each path's heartbeat, and asks for the fences on those that are up. */
void multipath_maintain(struct multipath *multipath, struct fences *fences, uint64_t lease_time);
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
