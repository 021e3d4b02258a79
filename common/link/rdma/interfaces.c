#include "common/link/rdma/interfaces.h"

#include <ifaddrs.h>
#include <netinet/in.h>
#include <string.h>

#include "common/base/util.h"

static in_addr_t ipv4_of(const struct sockaddr_storage *address)
{
	return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr);
}

static const struct sockaddr_in6 *as_ipv6(const struct sockaddr_storage *address)
{
	return (const struct sockaddr_in6 *)address;
}

struct sockaddr_storage socket_copy(const struct sockaddr *address)
{
	struct sockaddr_storage copy = {0};

	if (address != NULL && address->sa_family == AF_INET)
		memcpy(&copy, address, sizeof(struct sockaddr_in));
	else if (address != NULL && address->sa_family == AF_INET6)
		memcpy(&copy, address, sizeof(struct sockaddr_in6));
	return copy;
}

struct sockaddr_storage socket_with_port(const struct sockaddr_storage *address, uint16_t port)
{
	struct sockaddr_storage copy = *address;

	/* Both families keep the port in the same place. */
	((struct sockaddr_in *)&copy)->sin_port = htons(port);
	return copy;
}

bool socket_is_wildcard(const struct sockaddr_storage *address)
{
	if (address->ss_family == AF_INET)
		return ipv4_of(address) == INADDR_ANY;
	return IN6_IS_ADDR_UNSPECIFIED(&as_ipv6(address)->sin6_addr);
}

bool socket_is_loopback(const struct sockaddr_storage *address)
{
	if (address->ss_family == AF_INET)
		return ipv4_of(address) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
	return IN6_IS_ADDR_LOOPBACK(&as_ipv6(address)->sin6_addr);
}

static bool is_same_host(const struct sockaddr_storage *a, const struct sockaddr_storage *b)
{
	if (a->ss_family != b->ss_family)
		return false;
	if (a->ss_family == AF_INET)
		return ipv4_of(a) == ipv4_of(b);
	return IN6_ARE_ADDR_EQUAL(&as_ipv6(a)->sin6_addr, &as_ipv6(b)->sin6_addr) &&
	       as_ipv6(a)->sin6_scope_id == as_ipv6(b)->sin6_scope_id;
}

bool interface_with_address(const struct sockaddr_storage *address, struct interface *interface)
{
	struct ifaddrs *all;
	bool is_found = false;

	if (getifaddrs(&all) != 0)
		return false;
	for (struct ifaddrs *entry = all; entry != NULL && !is_found; entry = entry->ifa_next) {
		struct sockaddr_storage candidate = socket_copy(entry->ifa_addr);

		is_found = is_same_host(address, &candidate);
		if (is_found) {
			text_copy(interface->name, sizeof(interface->name), entry->ifa_name);
			interface->index = if_nametoindex(entry->ifa_name);
		}
	}
	freeifaddrs(all);
	return is_found;
}

bool source_towards(const struct sockaddr_storage *peer, struct sockaddr_storage *source)
{
	socklen_t size = sizeof(*source);
	int fd = socket(peer->ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	bool is_routed = fd >= 0 &&
			 connect(fd, (const struct sockaddr *)peer, sizeof(*peer)) == 0 &&
			 getsockname(fd, (struct sockaddr *)source, &size) == 0;

	fd_close(&fd);
	return is_routed;
}
