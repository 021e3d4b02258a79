#include "common/link/rdma/reachable.h"

#include <ifaddrs.h>
#include <rdma/rdma_cma.h>

#include "common/link/rdma/interfaces.h"

static bool has_device(struct sockaddr_storage *address)
{
	struct rdma_cm_id *id;

	if (rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) != 0)
		return false;

	bool is_bound = rdma_bind_addr(id, (struct sockaddr *)address) == 0 && id->verbs != NULL;

	rdma_destroy_id(id);
	return is_bound;
}

static bool find_in_family(const struct ifaddrs *each, int family, struct sockaddr_storage *found)
{
	for (; each != NULL; each = each->ifa_next) {
		if (each->ifa_addr == NULL || each->ifa_addr->sa_family != family ||
		    !(each->ifa_flags & IFF_UP) || (each->ifa_flags & IFF_LOOPBACK))
			continue;

		struct sockaddr_storage address = socket_copy(each->ifa_addr);

		if (has_device(&address)) {
			*found = address;
			return true;
		}
	}
	return false;
}

bool rdma_reachable_address(struct sockaddr_storage *address)
{
	struct ifaddrs *all;

	if (getifaddrs(&all) != 0)
		return false;

	bool is_found =
		find_in_family(all, AF_INET, address) || find_in_family(all, AF_INET6, address);

	freeifaddrs(all);
	return is_found;
}
