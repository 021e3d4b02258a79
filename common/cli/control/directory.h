/* The user's runtime directory, which holds a server-*.sock or client-*.sock for each program. */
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

/* Lists the sockets of running programs, sorted by name. Removes those that dead programs left. */
int control_directory_list(const char *role, struct socket_paths *list, struct error *error);
