#pragma once

#include <stdbool.h>
#include <sys/socket.h>

/* One of this host's addresses that has an RDMA device behind it: IPv4, if there is such. */
bool rdma_reachable_address(struct sockaddr_storage *address);
