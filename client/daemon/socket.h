/*
 * What `serve` has for either protocol: a listening socket, and a state file that names the session
 * behind it. A socket's users, such as qemu, reconnect to whichever client serves it next, with
 * their caches intact. So that client must resume the session, or refuse.
 */
#pragma once

#include "client/daemon/client.h"
#include "common/base/unix_socket.h"

struct served_socket {
	/* Set by the command. */
	const char *path;
	const char *flag; /* that gave the path */
	mode_t mode;
	gid_t group;                  /* (gid_t)-1 leaves it */
	struct unix_socket listening; /* `fd` is -1 unless it is activated or inherited */
	bool is_fresh;
	bool is_private; /* no later client will have this path */

	bool is_new;              /* this client creates it */
	char real_path[PATH_MAX]; /* once it is open */

	/* The rest is private. */
	struct state_file *file;
	struct state_directory beside_socket;
	char key[PATH_MAX]; /* the path by which the state file is found */
	struct id boot;
	bool is_wanted; /* the file names a session */
};

/* Before any thread starts. These set `listening` and `path`. */

/* For socket activation, as by systemd or libnbd. Does nothing if there is none. */
int served_socket_take_activated(struct served_socket *socket, struct error *error);
int served_socket_inherit(struct served_socket *socket, const struct handover *handover,
			  struct error *error);

/* For a front end's hooks. These block. */

/* Plans to resume a session that has not ended, unless `is_fresh`. */
int served_socket_prepare(struct served_socket *socket, struct client *client,
			  struct client_session_settings *settings, struct error *error);
int served_socket_open(struct served_socket *socket, const struct client *client,
		       struct error *error);
/* After a change of the session. */
int served_socket_save(struct served_socket *socket, const struct client *client,
		       struct error *error);
/* The front end may add further sockets. */
void served_socket_hand_over(const struct served_socket *socket, const struct client *client,
			     struct handover *handover);
void served_socket_close(struct served_socket *socket, const struct client *client, bool has_ended);
