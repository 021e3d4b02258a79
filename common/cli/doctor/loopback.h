/* Proves a device's data path with no server: connects to itself, and runs the self-test. */
#pragma once

#include <sys/socket.h>

#include "common/findings.h"

/* `address` is one of this host's, with an RDMA device behind it. */
void check_loopback(struct findings *findings, const struct sockaddr_storage *address);
