#include "common/link/address.h"

#include <ctype.h>
#include <netdb.h>
#include <netinet/in.h>
#include <string.h>
#include <unistd.h>

#include "common/base/quantity.h"

static const char *const schemes[] = {[LINK_RDMA] = "rdma://", [LINK_TCP] = "tcp://"};

/* Each take_ function moves *text past what it has read. */

static int take_scheme(const char **text, enum link_kind *kind, struct error *error)
{
	for (size_t i = 0; i < ARRAY_LENGTH(schemes); i++) {
		if (strncasecmp(*text, schemes[i], strlen(schemes[i])) == 0) {
			*kind = (enum link_kind)i;
			*text += strlen(schemes[i]);
			return 0;
		}
	}
	*kind = LINK_RDMA;
	if (strncmp(*text + strcspn(*text, ":/"), "://", 3) == 0)
		return error_set(error, -EINVAL, "the scheme is unknown; use rdma:// or tcp://");
	return 0;
}

static int copy_host(struct address *address, const char *host, size_t length, struct error *error)
{
	if (length >= sizeof(address->host))
		return error_set(error, -EINVAL, "the host is too long; give at most %zu bytes",
				 sizeof(address->host) - 1);
	for (size_t i = 0; i < length; i++)
		if (!isgraph((unsigned char)host[i]) || strchr("[]/@,", host[i]) != NULL)
			return error_set(error, -EINVAL,
					 "the host has a stray character; give one name or one IP "
					 "address");
	text_copy(address->host, length + 1, host);
	return 0;
}

static int take_host(const char **text, struct address *address, struct error *error)
{
	const char *host = *text;

	if (host[0] == '[') {
		const char *end = strchr(host, ']');

		if (end == NULL || strchr(":/", end[1]) == NULL)
			return error_set(error, -EINVAL,
					 "the brackets are misplaced; write it like [fd00::1]:%d",
					 DEFAULT_PORT);
		*text = end + 1;
		return copy_host(address, host + 1, (size_t)(end - host - 1), error);
	}

	size_t length = strcspn(host, ":/");

	*text += length;
	if (host[length] == ':' && (*text)[1 + strcspn(*text + 1, ":/")] == ':')
		return error_set(error, -EINVAL,
				 "it has several colons; put IPv6 in brackets, like [fd00::1]");
	return copy_host(address, host, length, error);
}

static int take_port(const char **text, uint64_t lowest, uint16_t *port, struct error *error)
{
	char digits[32];
	uint64_t number;

	*port = DEFAULT_PORT;
	if (**text != ':')
		return 0;

	size_t length = strcspn(++*text, "/");

	text_copy(digits, min_u64(length + 1, sizeof(digits)), *text);
	if (length >= sizeof(digits) ||
	    number_parse(digits, lowest, UINT16_MAX, &number, error) < 0)
		return error_set(error, -EINVAL, "'%s' is not a port; give a number from %d to %d",
				 digits, (int)lowest, UINT16_MAX);
	*port = (uint16_t)number;
	*text += length;
	return 0;
}

/* Stops at a slash or at the end. */
static int take_address(const char **text, bool is_listener, struct address *address,
			struct error *error)
{
	*address = (struct address){0};
	int err = take_scheme(text, &address->kind, error);

	if (err == 0)
		err = take_host(text, address, error);
	if (err == 0)
		err = take_port(text, is_listener ? 0 : 1, &address->port, error);
	if (err == 0 && !is_listener && address->host[0] == '\0')
		return error_set(error, -EINVAL,
				 "the host is missing; give the server's name or IP address");
	return err;
}

static int parse_whole(const char *text, bool is_listener, struct address *address,
		       struct error *error)
{
	const char *rest = text;
	int err = take_address(&rest, is_listener, address, error);

	if (err == 0 && rest[0] != '\0' && strcmp(rest, "/") != 0)
		err = error_set(error, -EINVAL, "no export belongs here; leave out '%.64s'", rest);
	return err < 0 ? error_prefix(error, err, "'%.300s' is not an address", text) : 0;
}

int address_parse(const char *text, struct address *address, struct error *error)
{
	return parse_whole(text, false, address, error);
}

int address_parse_listen(const char *text, struct address *address, struct error *error)
{
	return parse_whole(text, true, address, error);
}

int target_parse(const char *text, struct target *target, struct error *error)
{
	const char *rest = text;
	int err = take_address(&rest, false, &target->address, error);
	const char *name = rest[0] == '/' ? rest + 1 : rest;

	if (err == 0 && strlen(name) >= sizeof(target->export_name))
		err = error_set(error, -EINVAL,
				"the export's name is too long; give at most %d bytes",
				EXPORT_NAME_BYTES - 1);
	if (err < 0)
		return error_prefix(error, err, "'%.300s' is not a target", text);
	text_copy(target->export_name, sizeof(target->export_name), name);
	return 0;
}

struct address_text address_text(const struct address *address)
{
	bool needs_scheme = address->kind != LINK_RDMA ||
			    (address->host[0] == '\0' && address->port == DEFAULT_PORT);
	bool needs_brackets = strchr(address->host, ':') != NULL;
	struct address_text result;

	text_format(result.text, sizeof(result.text), "%s%s%s%s",
		    needs_scheme ? schemes[address->kind] : "", needs_brackets ? "[" : "",
		    address->host, needs_brackets ? "]" : "");
	if (address->port != DEFAULT_PORT)
		text_append(result.text, sizeof(result.text), ":%u", address->port);
	return result;
}

socklen_t socket_address_size(const struct sockaddr_storage *socket)
{
	return socket->ss_family == AF_INET6 ? sizeof(struct sockaddr_in6)
					     : sizeof(struct sockaddr_in);
}

/* A dual-stack socket shows an IPv4 peer as ::ffff:a.b.c.d. */
static struct sockaddr_storage without_mapping(const struct sockaddr_storage *socket)
{
	const struct sockaddr_in6 *ipv6 = (const struct sockaddr_in6 *)socket;
	struct sockaddr_storage plain = {.ss_family = AF_INET};
	struct sockaddr_in *ipv4 = (struct sockaddr_in *)&plain;

	if (socket->ss_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&ipv6->sin6_addr))
		return *socket;
	ipv4->sin_port = ipv6->sin6_port;
	ipv4->sin_addr.s_addr = ipv6->sin6_addr.s6_addr32[3];
	return plain;
}

bool socket_same_host(const struct sockaddr_storage *a, const struct sockaddr_storage *b)
{
	struct sockaddr_storage plain_a = without_mapping(a), plain_b = without_mapping(b);

	if (plain_a.ss_family != plain_b.ss_family)
		return false;
	if (plain_a.ss_family == AF_INET6)
		return IN6_ARE_ADDR_EQUAL(&((struct sockaddr_in6 *)&plain_a)->sin6_addr,
					  &((struct sockaddr_in6 *)&plain_b)->sin6_addr);
	return ((struct sockaddr_in *)&plain_a)->sin_addr.s_addr ==
	       ((struct sockaddr_in *)&plain_b)->sin_addr.s_addr;
}

/* Both families keep it in the same place. */
static in_port_t *port_of(struct sockaddr_storage *socket)
{
	static_assert(offsetof(struct sockaddr_in, sin_port) ==
			      offsetof(struct sockaddr_in6, sin6_port),
		      "the port has moved");
	return &((struct sockaddr_in *)socket)->sin_port;
}

struct address address_of_socket(enum link_kind kind, const struct sockaddr_storage *socket)
{
	struct sockaddr_storage plain = without_mapping(socket);
	struct address address = {.kind = kind, .port = ntohs(*port_of(&plain))};

	if (getnameinfo((const struct sockaddr *)&plain, socket_address_size(&plain), address.host,
			sizeof(address.host), NULL, 0, NI_NUMERICHOST) != 0)
		text_copy(address.host, sizeof(address.host), "unknown");
	return address;
}

static sa_family_t widest_family(void)
{
	int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return errno == EAFNOSUPPORT ? AF_INET : AF_INET6;
	close(fd);
	return AF_INET6;
}

static void add_family(struct resolved *resolved, const struct addrinfo *each, int family)
{
	for (; each != NULL && resolved->count < RESOLVED_MAX; each = each->ai_next)
		if (each->ai_family == family)
			memcpy(&resolved->sockets[resolved->count++], each->ai_addr,
			       each->ai_addrlen);
}

static int look_up(const char *host, struct resolved *resolved, struct error *error)
{
	bool is_ipv6 = strchr(host, ':') != NULL;
	struct addrinfo hints = {
		.ai_socktype = SOCK_STREAM,
		.ai_flags = is_ipv6 ? AI_NUMERICHOST : 0,
	};
	struct addrinfo *found;
	int status = getaddrinfo(host, NULL, &hints, &found);

	if (status != 0)
		return error_set(error, -EADDRNOTAVAIL, "cannot resolve '%s': %s; %s", host,
				 status == EAI_SYSTEM ? strerror(errno) : gai_strerror(status),
				 is_ipv6 ? "check the address, and the interface after any %"
					 : "check the name, or give an IP address");

	add_family(resolved, found, AF_INET);
	add_family(resolved, found, AF_INET6);
	freeaddrinfo(found);
	return 0;
}

static bool lacks_scope(const struct sockaddr_storage *socket)
{
	const struct sockaddr_in6 *ipv6 = (const struct sockaddr_in6 *)socket;

	return socket->ss_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&ipv6->sin6_addr) &&
	       ipv6->sin6_scope_id == 0;
}

int address_resolve_all(const struct address *address, struct resolved *resolved,
			struct error *error)
{
	*resolved = (struct resolved){0};
	if (address->host[0] == '\0') {
		resolved->sockets[resolved->count++].ss_family = widest_family();
	} else {
		int err = look_up(address->host, resolved, error);

		if (err < 0)
			return err;
	}
	if (lacks_scope(&resolved->sockets[0]))
		return error_set(error, -EINVAL,
				 "%s is a link-local address; name its interface, like [%s%%eth0]",
				 address->host, address->host);
	for (unsigned i = 0; i < resolved->count; i++)
		*port_of(&resolved->sockets[i]) = htons(address->port);
	return 0;
}

int address_resolve(const struct address *address, struct sockaddr_storage *socket,
		    struct error *error)
{
	struct resolved resolved;
	int err = address_resolve_all(address, &resolved, error);

	*socket = resolved.sockets[0];
	return err;
}
