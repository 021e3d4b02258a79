/* The user's runtime directory, with a socket ROLE-*.sock for each program: "server" or "client".
 */
#pragma once

#include "common/base/error.h"

struct socket_path {
	char text[256];
};

struct socket_paths {
	struct socket_path *paths; /* to be freed */
	unsigned count;
};

/* Creates the directory if need be, and names a socket for this process. */
int control_directory_reserve(const char *role, struct socket_path *path, struct error *error);

/* The sockets that are listened on, in order. Removes those that dead programs left. */
int control_directory_list(const char *role, struct socket_paths *list, struct error *error);
