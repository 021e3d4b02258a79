/* Addresses, [rdma://|tcp://]HOST[:PORT], and targets, ADDRESS[/EXPORT]. */
#pragma once

#include <sys/socket.h>

#include "common/base/error.h"

enum {
	DEFAULT_PORT = 10810,
	RESOLVED_MAX = 16,
	EXPORT_NAME_BYTES = 256, /* with the terminator */
};

enum link_kind {
	LINK_RDMA,
	LINK_TCP,
};

struct address {
	enum link_kind kind;
	char host[256]; /* without brackets; to a listener, empty means every address */
	uint16_t port;
};

struct target {
	struct address address;
	char export_name[EXPORT_NAME_BYTES]; /* empty if left out */
};

int address_parse(const char *text, struct address *address, struct error *error);
/* Also takes an empty host ("tcp://", ":10811"), and port 0 for any free one. */
int address_parse_listen(const char *text, struct address *address, struct error *error);
int target_parse(const char *text, struct target *target, struct error *error);

struct address_text {
	char text[288];
};

/* The shortest form that parses to the same address. */
struct address_text address_text(const struct address *address);
/* The numeric address of an IPv4 or IPv6 socket. */
struct address address_of_socket(enum link_kind kind, const struct sockaddr_storage *socket);

struct resolved {
	unsigned count; /* at least 1 */
	struct sockaddr_storage sockets[RESOLVED_MAX];
};

/*
 * Blocks. An empty host gives the IPv6 wildcard, to be bound dual-stack, or the IPv4 one where the
 * kernel has no IPv6. A name gives its IPv4 addresses first, so that a listener and a connector
 * agree. Fails with -EADDRNOTAVAIL if the name or the interface is not known.
 */
int address_resolve_all(const struct address *address, struct resolved *resolved,
			struct error *error);
/* The first of those. */
int address_resolve(const struct address *address, struct sockaddr_storage *socket,
		    struct error *error);

/* The length that bind() and connect() want. */
socklen_t socket_address_size(const struct sockaddr_storage *socket);
/* Whether two IPv4 or IPv6 sockets differ at most in their ports. */
bool socket_same_host(const struct sockaddr_storage *a, const struct sockaddr_storage *b);
