/* The listening NBD socket. */
#pragma once

#include "client/nbd/listener.h"
#include "common/base/unix_socket.h"

/* As unix_socket_open(), with the mode and group that were asked for. */
int nbd_socket_open(struct unix_socket *listening, const struct nbd_socket_settings *settings,
		    struct error *error);

/* Lets a connected socket's sender run well ahead of its receiver. */
void nbd_socket_enlarge(int fd);
