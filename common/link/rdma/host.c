#include "common/link/rdma/host.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <limits.h>
#include <link.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/link/rdma/strerror.h"

/* What the IP stack knows about an address, since that is what picks an RDMA device. */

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

/* The state of a device's port. Firmware refuses a queue pair on a bad one with no reason given. */

uint32_t mtu_bytes(unsigned code)
{
	return code >= IBV_MTU_256 && code <= IBV_MTU_4096 ? 128U << code : 0;
}

int port_query(struct ibv_context *verbs, uint8_t number, struct ibv_port_attr *port,
	       struct error *error)
{
	*port = (struct ibv_port_attr){0};

	int err = ibv_query_port(verbs, number, port);
	bool is_ethernet = port->link_layer == IBV_LINK_LAYER_ETHERNET;

	if (err != 0)
		return strerror_call(-abs(err), "query the RDMA port", error);
	if (port->state != IBV_PORT_ACTIVE && port->state != IBV_PORT_ACTIVE_DEFER)
		return error_set(error, -ENETDOWN,
				 "port %u of %s is not active (%s); check the cable and %s", number,
				 verbs->device->name, ibv_port_state_str(port->state),
				 is_ethernet ? "'ip link'" : "the subnet manager");
	return 0;
}

int port_check(const struct rdma_cm_id *id, uint32_t *mtu, struct error *error)
{
	struct ibv_port_attr port;
	int err = port_query(id->verbs, id->port_num, &port, error);

	if (err < 0)
		return err;
	*mtu = mtu_bytes(id->route.num_paths > 0 ? id->route.path_rec->mtu : port.active_mtu);
	/* On RoCE the client alone picks the path's MTU, and larger packets would just vanish. */
	if (*mtu > mtu_bytes(port.active_mtu))
		return error_set(error, -EMSGSIZE,
				 "the client's RDMA MTU is %u, but that of %s is %u; set the same "
				 "MTU on both hosts",
				 *mtu, id->verbs->device->name, mtu_bytes(port.active_mtu));
	return 0;
}

/* iwpmd, which reserves a TCP port for each iWARP listener, and tells peers where that is. */

enum {
	PORT_MAPPER_PORT = 3935,
	SOCKET_LINE_BYTES = 128, /* the kernel pads each to this */
};

/* A line begins "SLOT: ADDRESS:PORT", in hex. */
static bool is_mappers_socket(const char *line)
{
	const char *slot_end = strchr(line, ':');
	const char *port = slot_end != NULL ? strchr(slot_end + 1, ':') : NULL;

	return port != NULL && strtoul(port + 1, NULL, 16) == PORT_MAPPER_PORT;
}

/* Its socket shows even where its process does not, as in a container. */
bool port_mapper_runs(void)
{
	int sockets = open("/proc/net/udp", O_RDONLY | O_CLOEXEC);
	char line[SOCKET_LINE_BYTES + 1] = "";
	bool is_found = false;

	if (sockets < 0)
		return false;
	while (!is_found && read(sockets, line, SOCKET_LINE_BYTES) == SOCKET_LINE_BYTES)
		is_found = is_mappers_socket(line);
	close(sockets);
	return is_found;
}

/* Which RDMA libraries we were built with, and which are loaded. */

struct loaded {
	char verbs[PATH_MAX];
	char cm[PATH_MAX];
};

static int note_library(struct dl_phdr_info *library, size_t size, void *context)
{
	struct loaded *loaded = context;
	char *path = NULL;

	if (strstr(library->dlpi_name, "/libibverbs.so") != NULL)
		path = loaded->verbs;
	else if (strstr(library->dlpi_name, "/librdmacm.so") != NULL)
		path = loaded->cm;
	if (path != NULL && realpath(library->dlpi_name, path) == NULL)
		text_copy(path, PATH_MAX, library->dlpi_name);
	return 0;
}

/* rdma-core numbers its libraries 1.ABI.RELEASE.PATCH. Gives 0 for any other scheme. */
static unsigned long release_of_version(const char *version)
{
	for (int i = 0; i < 2 && version != NULL; i++) {
		version = strchr(version, '.');
		version = version != NULL ? version + 1 : NULL;
	}
	return version != NULL ? strtoul(version, NULL, 10) : 0;
}

static unsigned long release_of_path(const char *path)
{
	const char *suffix = strstr(path, ".so.");

	return suffix != NULL ? release_of_version(suffix + strlen(".so.")) : 0;
}

static bool share_directory(const char *a, const char *b)
{
	const char *slash = strrchr(a, '/');
	size_t length = slash != NULL ? (size_t)(slash - a) + 1 : 0;

	return strncmp(a, b, length) == 0 && strchr(b + length, '/') == NULL;
}

struct verbs_libraries verbs_libraries_judge(const char *built_version, const char *verbs_path,
					     const char *cm_path)
{
	unsigned long release = release_of_path(verbs_path);
	/* A newer rdma-core runs older programs; the reverse is not promised. */
	struct verbs_libraries libraries = {
		.is_mixed = release != release_of_path(cm_path) ||
			    release < release_of_version(built_version) ||
			    !share_directory(verbs_path, cm_path),
	};

	text_format(libraries.text, sizeof(libraries.text),
		    "built with libibverbs %s, running on %s and %s", built_version, verbs_path,
		    cm_path);
	return libraries;
}

struct verbs_libraries verbs_libraries(void)
{
	struct loaded loaded = {0};

	dl_iterate_phdr(note_library, &loaded);
	if (loaded.verbs[0] == '\0' || loaded.cm[0] == '\0')
		return (struct verbs_libraries){.text = "linked with libibverbs " VERBS_VERSION};
	return verbs_libraries_judge(VERBS_VERSION, loaded.verbs, loaded.cm);
}
