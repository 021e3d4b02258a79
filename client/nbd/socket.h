/* The listening NBD socket. */
#pragma once

#include "common/base/unix_socket.h"

struct nbd_socket_settings {
	const char *path;
	mode_t mode;
	gid_t group; /* (gid_t)-1 leaves it */
};

/* Checks that nbd_socket_open() would work, without creating anything at the socket's path. */
int nbd_socket_check(const struct nbd_socket_settings *settings, struct error *error);

/* As unix_socket_open(), with the mode and group that were asked for. */
int nbd_socket_open(struct unix_socket *listening, const struct nbd_socket_settings *settings,
		    struct error *error);

/*
 * Takes the listening socket of socket activation, as by systemd or libnbd. If there is none,
 * succeeds with `fd` set to -1. Call it before any thread starts.
 */
int nbd_socket_take_activated(struct unix_socket *listening, struct error *error);
/* Whether closing the socket would remove its name: it has one, which still leads to it. */
bool nbd_socket_owns_name(const struct unix_socket *listening);
/* For a socket that a predecessor has passed on. */
struct unix_socket nbd_socket_inherit(int fd, bool owns_name);
/* The address that the socket is bound to, with an empty path if it has none in the file system. */
struct sockaddr_un nbd_socket_address(int fd);

/* Enlarges a connection's send buffer, which is all that limits a Unix stream. */
void nbd_socket_enlarge(int fd);
