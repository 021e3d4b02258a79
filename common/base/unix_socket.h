/* A listening Unix socket and its name in the file system. */
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include "common/base/error.h"

struct unix_socket {
	int fd;
	struct sockaddr_un address;
	dev_t device;
	ino_t inode;
};

/* In these, `flag` is the option that chose the path, for the error's advice. */

/* Whether a socket could be created there. */
int unix_socket_check(const char *path, const char *flag, struct error *error);
/*
 * Creates a non-blocking socket with mode 600. It replaces a socket that nobody listens on, and
 * fails with -EADDRINUSE if somebody does. It replaces no other file. On failure `fd` is -1.
 */
int unix_socket_open(struct unix_socket *listening, const char *path, const char *flag,
		     struct error *error);
/* Also unlinks the path, unless another socket has replaced ours. Does nothing if `fd` is -1. */
void unix_socket_close(struct unix_socket *listening);

/* Removes the socket if a dead program left it behind. Returns true if it may still be in use. */
bool unix_socket_sweep(const char *path);

int unix_socket_address(const char *path, struct sockaddr_un *address, struct error *error);
