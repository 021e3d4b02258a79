/* What the IP stack knows about an address, since that is what picks an RDMA device. */
#pragma once

#include <net/if.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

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
