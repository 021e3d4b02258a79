/* `serve`: the session on a local socket, for NBD or vhost-user-blk. */
#include <ctype.h>
#include <grp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cmd/commands.h"
#include "client/daemon/config.h"
#include "client/nbd/serve.h"
#include "client/vhost/serve.h"
#include "common/base/quantity.h"

#define MODE_DEFAULT ((mode_t)-1)
#define GROUP_DEFAULT ((gid_t)-1)

struct serve {
	struct client client;
	struct served_socket socket;
	const char *vhost_path;
	bool is_background;
	union {
		struct nbd_front_end nbd;
		struct vhost_front_end vhost;
	};
};

/* For --run without --socket. */
struct private_socket {
	char directory[64];
	char path[96];
};

static int parse_mode(const struct option_spec *spec, const char *text, void *field,
		      struct error *error)
{
	char *end;
	unsigned long mode = strtoul(text, &end, 8);

	if (!isdigit((unsigned char)text[0]) || *end != '\0' || mode > 0777)
		return error_set(error, -EINVAL,
				 "'%s' is not a mode; give one in octal, such as 660", text);
	*(mode_t *)field = (mode_t)mode;
	return 0;
}

static int parse_group(const struct option_spec *spec, const char *text, void *field,
		       struct error *error)
{
	const struct group *group = getgrnam(text);
	uint64_t number;

	if (group == NULL && number_parse(text, 0, GROUP_DEFAULT - 1, &number, error) < 0)
		return error_set(error, -EINVAL, "there is no group '%s'; see 'getent group'",
				 text);
	*(gid_t *)field = group != NULL ? group->gr_gid : (gid_t)number;
	return 0;
}

#define FIELD(name) .offset = offsetof(struct serve, name)

static const struct option_spec serve_options[] = {
	{"socket", "PATH", "the NBD socket to create", option_text, FIELD(socket.path),
	 .is_path = true},
	{"vhost-user", "PATH", "create a vhost-user-blk socket instead, for a virtual machine",
	 option_text, FIELD(vhost_path), .is_path = true},
	{"socket-mode", "MODE", "its permissions (default: 600, or 660 with a group)", parse_mode,
	 FIELD(socket.mode)},
	{"socket-group", "GROUP", "its group", parse_group, FIELD(socket.group)},
	{"background", NULL, "return once the socket serves, and log to syslog", option_switch,
	 FIELD(is_background)},
	{"fresh", NULL, "do not resume what a killed or failed client left on the socket",
	 option_switch, FIELD(socket.is_fresh)},
	{"incoming", "TIME",
	 "for a live migration: take the export from its writer if the guest arrives within this",
	 option_duration, FIELD(client.settings.incoming_time)},
	{0},
};

static int choose_private_socket(struct private_socket *socket, struct error *error)
{
	text_copy(socket->directory, sizeof(socket->directory), "/tmp/rdma-nbd-XXXXXX");
	if (mkdtemp(socket->directory) == NULL)
		return error_set(error, -errno,
				 "cannot create a directory in /tmp: %s; give --socket",
				 strerror(errno));
	text_format(socket->path, sizeof(socket->path), "%s/nbd.sock", socket->directory);
	return 0;
}

static int take_activated_socket(struct serve *serve, struct error *error)
{
	struct served_socket *socket = &serve->socket;
	int err = served_socket_take_activated(socket, error);

	if (socket->listening.fd < 0)
		return err;
	if (serve->is_background || socket->mode != MODE_DEFAULT || socket->group != GROUP_DEFAULT)
		return error_set(
			error, -EINVAL,
			"--background, --socket-mode and --socket-group do not apply to an "
			"activated socket; drop them, and use SocketMode= and SocketGroup=");
	if (serve->vhost_path != NULL && strcmp(serve->vhost_path, socket->path) != 0)
		return error_set(error, -EINVAL,
				 "the activated socket is %s; give --vhost-user that path",
				 socket->path);
	return 0;
}

/* Takes a socket that is open already: a predecessor's, or without --socket an activated one. */
static int choose_socket(struct serve *serve, struct error *error)
{
	struct served_socket *socket = &serve->socket;
	struct client *client = &serve->client;
	bool has_nbd_path = socket->path != NULL;

	if (serve->vhost_path == NULL) {
		socket->flag = "--socket";
		serve->nbd.socket = socket;
		client->front_end = &nbd_front_end;
		client->front_end_state = &serve->nbd;
	} else if (has_nbd_path) {
		return error_set(error, -EINVAL,
				 "a client serves one socket; drop --socket or --vhost-user");
	} else {
		socket->flag = "--vhost-user";
		socket->path = serve->vhost_path;
		serve->vhost.socket = socket;
		client->front_end = &vhost_front_end;
		client->front_end_state = &serve->vhost;
	}
	if (client->is_successor)
		return served_socket_inherit(socket, &client->handover, error);
	return has_nbd_path ? 0 : take_activated_socket(serve, error);
}

static int check_usage(const struct serve *serve, struct error *error)
{
	const struct client_settings *settings = &serve->client.settings;
	bool has_command = settings->service.run != NULL;

	/* A file that is only checked may be meant for socket activation. */
	if (serve->socket.path == NULL && !has_command && !settings->only_checks)
		return error_set(error, -EINVAL, "there is no socket to serve; give --socket PATH");
	if (serve->is_background && has_command)
		return error_set(error, -EINVAL,
				 "a client with --run waits for its command; drop --background");
	if (settings->incoming_time > 0 && (settings->is_takeover || settings->is_read_only))
		return error_set(error, -EINVAL,
				 "--incoming takes the lease later; drop it, or --takeover and "
				 "--read-only");
	return 0;
}

static int launch(struct serve *serve)
{
	static struct private_socket private;
	struct client *client = &serve->client;
	struct error error;
	int err = 0;

	if (serve->socket.mode == MODE_DEFAULT)
		serve->socket.mode = serve->socket.group == GROUP_DEFAULT ? 0600 : 0660;
	if (serve->socket.path == NULL) {
		err = choose_private_socket(&private, &error);
		serve->socket.path = private.path;
		serve->socket.is_private = true;
	} else if (serve->is_background) {
		if (!client->is_successor)
			process_leave_directory(&client->settings,
						serve->socket.flag + strlen("--"),
						&serve->socket.path);
		err = process_fork(&client->process, client->is_successor, &error);
	}
	if (err < 0)
		return command_failed(&error);
	process_protect_from_oom(&client->process);

	int status = client_run(client);

	if (serve->socket.is_private)
		rmdir(private.directory);
	return status;
}

static int run_serve(const struct command *command, int argc, char **argv)
{
	static struct serve serve = {
		.client.pool_bytes = CLIENT_POOL_BYTES_DEFAULT,
		.socket = {.listening.fd = -1, .mode = MODE_DEFAULT, .group = GROUP_DEFAULT},
	};
	struct client_settings *settings = &serve.client.settings;
	const struct option_group groups[] = {{client_config_options, settings},
					      {serve_options, &serve},
					      {sector_size_options, settings},
					      CLIENT_OPTION_GROUPS(settings),
					      {0}};
	int status = client_parse(&serve.client, command, argc, argv, groups);
	struct error error;

	if (status != EXIT_OK)
		return status;
	if (choose_socket(&serve, &error) < 0 || check_usage(&serve, &error) < 0)
		return command_misused(command, &error);
	return settings->only_checks ? client_check(settings) : launch(&serve);
}

const struct command serve_command = {
	.name = "serve",
	.operands = "TARGET... --socket PATH",
	.summary = "Serve an export on a local socket: NBD, or vhost-user-blk",
	.examples = "rdma-nbd-client serve storage1 --socket /run/disk.sock --background\n"
		    "rdma-nbd-client serve 192.0.2.1/vm 198.51.100.1/vm --vhost-user /run/vm.sock\n"
		    "rdma-nbd-client serve tcp://127.0.0.1 --run 'nbdinfo \"$uri\"'\n",
	.run = run_serve,
};
