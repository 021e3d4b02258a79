#include "server/daemon/banner.h"

#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"

static struct address bound_address(const struct daemon *daemon, unsigned index)
{
	return address_of_socket(daemon->settings.listen.addresses[index].kind,
				 &daemon->server.listeners[index].listener->bound);
}

static bool is_wildcard(const struct address *address)
{
	return strcmp(address->host, "::") == 0 || strcmp(address->host, "0.0.0.0") == 0;
}

/* The host's name seldom resolves to its RDMA port, so it is used only if no address is known. */
static struct address reachable_address(const struct daemon *daemon)
{
	struct address address = bound_address(daemon, 0);
	const struct sockaddr_storage *socket = &daemon->server.listeners[0].listener->reachable;

	if (!is_wildcard(&address))
		return address;
	if (socket->ss_family != AF_UNSPEC)
		text_copy(address.host, sizeof(address.host),
			  address_of_socket(LINK_RDMA, socket).host);
	else
		gethostname(address.host, sizeof(address.host) - 1);
	return address;
}

void banner_target(const struct daemon *daemon, const struct export *export, char *target,
		   size_t size)
{
	struct address address = reachable_address(daemon);

	text_format(target, size, "%s%s%s", address_text(&address).text, export != NULL ? "/" : "",
		    export != NULL ? export_name(export) : "");
}

static bool always_encrypts(const struct daemon *daemon)
{
	const struct security_settings *security = &daemon->settings.security;

	if (security->no_auth || security->encrypt != TOGGLE_DEFAULT)
		return security->encrypt == TOGGLE_ON;
	return !daemon_settings_use_rdma(&daemon->settings);
}

/* A clause, which is empty if the export can be pinned or was asked not to be. */
static const char *explain_staging(const struct daemon *daemon, const struct export *export)
{
	const struct pins *pins = export_info(export)->view.pins;

	if (pins_are_offered(pins) && always_encrypts(daemon))
		return "encryption rules out the one-sided path";
	return pins_why_staged(pins);
}

static void log_facts(const struct daemon *daemon, const struct export *export)
{
	const struct backend *backend = export_backend(export);
	const char *why_staged = explain_staging(daemon, export);
	bool is_one_sided = backend->pinning.mode != PIN_NOTHING && why_staged[0] == '\0';

	log_info("%s: %s, %s, data path: %s%s%s%s%s", export_name(export),
		 size_text(backend->size).text, backend->is_read_only ? "read-only" : "read-write",
		 wire_data_path_name(is_one_sided,
				     backend->pinning.is_writable || backend->is_read_only),
		 is_one_sided ? "" : " (the server moves the data)",
		 backend->is_direct ? ", O_DIRECT" : "", why_staged[0] != '\0' ? ", since " : "",
		 why_staged);
}

/* A file with several keys is for the server alone. */
static const char *client_key_path(const struct keyring *keyring)
{
	bool has_one_key = keyring_key(keyring, 0) != NULL && keyring_key(keyring, 1) == NULL;

	return has_one_key ? keyring_path(keyring) : "CLIENT.psk";
}

void banner_log(const struct daemon *daemon, const struct export *export)
{
	const struct keyring *keyring = daemon->manager.keyring;
	bool is_plain = daemon->settings.security.encrypt == TOGGLE_OFF ||
			(export_info(export)->settings.data_path == DATA_PATH_ONE_SIDED &&
			 always_encrypts(daemon));
	char target[1024], arguments[2 * sizeof(struct shell_word) + 32];

	log_facts(daemon, export);
	banner_target(daemon, export, target, sizeof(target));
	text_format(arguments, sizeof(arguments), "%s %s%s%s", shell_word(target).text,
		    keyring != NULL ? "--key " : "--no-auth",
		    keyring != NULL ? shell_word(client_key_path(keyring)).text : "",
		    is_plain ? " --encrypt=off" : "");
	log_info("for a block device, run as root on the client: rdma-nbd-client attach %s",
		 arguments);
	log_info("or for an NBD socket: rdma-nbd-client serve %s --socket disk.sock", arguments);
}

void banner_log_listeners(const struct daemon *daemon)
{
	for (unsigned i = 0; i < daemon->server.listener_count; i++) {
		struct address address = bound_address(daemon, i);

		log_info("listening on %s (%s, port %u%s)", address_text(&address).text,
			 address.kind == LINK_RDMA ? "RDMA" : "TCP", address.port,
			 is_wildcard(&address) ? ", every address of this host" : "");
	}
}
