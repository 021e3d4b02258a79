/* What RDMA depends on in this host: its interfaces, ports, iWARP port mapper and libraries. */
#pragma once

#include <net/if.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#include "common/base/error.h"
#include "common/base/util.h"

/* What the IP stack knows about an address, since that is what picks an RDMA device. */

struct interface {
	char name[IF_NAMESIZE];
	unsigned index;
};

bool interface_with_address(const struct sockaddr_storage *address, struct interface *interface);
/* The local address that routing would choose. Sends nothing. */
bool source_towards(const struct sockaddr_storage *peer, struct sockaddr_storage *source);

/* Copies an IPv4 or IPv6 address. Any other gives AF_UNSPEC. */
struct sockaddr_storage socket_copy(const struct sockaddr *address);
struct sockaddr_storage socket_with_port(const struct sockaddr_storage *address, uint16_t port);
bool socket_is_wildcard(const struct sockaddr_storage *address);
bool socket_is_loopback(const struct sockaddr_storage *address);

/* The state of a device's port. Firmware refuses a queue pair on a bad one with no reason given. */

/* Fails unless the port is active. */
int port_query(struct ibv_context *verbs, uint8_t number, struct ibv_port_attr *port,
	       struct error *error);
/* Fails unless the id's port is active and can carry its path. Gives the path's MTU. */
int port_check(const struct rdma_cm_id *id, uint32_t *mtu, struct error *error);

/* 0 for a code that is not known. */
uint32_t mtu_bytes(unsigned code);

/* iwpmd, which reserves a TCP port for each iWARP listener, and tells peers where that is. */

/* Before each connect, the kernel waits this long for the peer's iwpmd to answer ours. */
#define PORT_MAPPER_WAIT (10 * SECOND)
#define PORT_MAPPER_ADVICE "run iwpmd on both hosts or on neither, and open UDP port 3935"

/* Blocks. Whether it runs on this host. */
bool port_mapper_runs(void);

/* Which RDMA libraries we were built with, and which are loaded. */

#define MIXED_LIBRARIES_ADVICE                                                                     \
	"two RDMA stacks are mixed here, so keep either the vendor's OFED or the distribution's "  \
	"rdma-core, and rebuild against it"

struct verbs_libraries {
	char text[320];
	bool is_mixed;
};

struct verbs_libraries verbs_libraries(void);

/* Judges by the real paths of the two libraries, such as /usr/lib/libibverbs.so.1.14.44.0. */
struct verbs_libraries verbs_libraries_judge(const char *built_version, const char *verbs_path,
					     const char *cm_path);
