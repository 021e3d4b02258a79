/* The listening Unix socket and its name in the file system. */
#pragma once

#include <sys/un.h>

#include "client/nbd/listener.h"

struct nbd_socket {
	int fd;
	struct sockaddr_un address;
	dev_t device;
	ino_t inode;
};

/* Replaces nothing but a socket that nobody listens on. On failure `fd` is -1. */
int nbd_socket_open(struct nbd_socket *listening, const struct nbd_socket_settings *settings,
		    struct error *error);
/* Removes the name too, unless it is somebody else's by now. Harmless if `fd` is -1. */
void nbd_socket_close(struct nbd_socket *listening);

/* Lets a connected socket's sender run well ahead of its receiver. */
void nbd_socket_enlarge(int fd);
