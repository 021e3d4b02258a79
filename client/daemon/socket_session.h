/*
 * The state file that names the session behind a socket. A socket's users, such as qemu, reconnect
 * to whichever client serves it next, with their caches intact. So that client must resume the
 * session, or refuse. These calls block.
 */
#pragma once

#include "client/daemon/client.h"

/* Starts zeroed. Without socket_session_open(), the other calls do nothing. */
struct socket_session {
	struct state_file *file;
	struct state_directory beside_socket;
	char path[PATH_MAX]; /* the socket's */
	struct id boot;
	bool is_wanted; /* the file names a session */
};

/* For prepare(). Plans to resume a session that has not ended, unless `is_fresh`. */
int socket_session_open(struct socket_session *saved, struct client *client, const char *socket,
			bool is_fresh, struct client_session_settings *settings,
			struct error *error);
/* For open(), and for the steps that follow a change. */
int socket_session_save(struct socket_session *saved, const struct client *client,
			struct error *error);
/* For finish(). */
void socket_session_close(struct socket_session *saved, const struct client *client,
			  bool has_ended);
