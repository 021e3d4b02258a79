/* `serve`: the session on a local NBD socket. */
#include <ctype.h>
#include <grp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cmd/commands.h"
#include "client/daemon/config.h"
#include "client/nbd/serve.h"
#include "common/base/quantity.h"

#define MODE_DEFAULT ((mode_t)-1)
#define GROUP_DEFAULT ((gid_t)-1)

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

#define FIELD(name) .offset = offsetof(struct nbd_socket_settings, name)

static const struct option_spec socket_options[] = {
	{"socket", "PATH", "the NBD socket to create", option_text, FIELD(path), .is_path = true},
	{"socket-mode", "MODE", "its permissions (default: 600, or 660 with a group)", parse_mode,
	 FIELD(mode)},
	{"socket-group", "GROUP", "its group", parse_group, FIELD(group)},
	{0},
};

static const struct option_spec serve_options[] = {
	{"background", NULL, "return once the socket serves, and log to syslog", option_switch,
	 .offset = offsetof(struct serve, is_background)},
	{"fresh", NULL, "do not resume what a killed or failed client left on the socket",
	 option_switch, .offset = offsetof(struct serve, is_fresh)},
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
	int err = nbd_socket_take_activated(&serve->listening, error);

	if (serve->listening.fd >= 0 &&
	    (serve->is_background || serve->socket.mode != MODE_DEFAULT ||
	     serve->socket.group != GROUP_DEFAULT))
		return error_set(
			error, -EINVAL,
			"--background, --socket-mode and --socket-group do not apply to an "
			"activated socket; drop them, and use SocketMode= and SocketGroup=");
	return err;
}

/* Takes a socket that is open already: a predecessor's, or without --socket an activated one. */
static int take_socket(struct serve *serve, struct error *error)
{
	static struct sockaddr_un address;
	int err = 0;

	if (serve->client.is_successor)
		err = serve_inherit(serve, error);
	else if (serve->socket.path == NULL)
		err = take_activated_socket(serve, error);
	if (serve->listening.fd >= 0) {
		address = nbd_socket_address(serve->listening.fd);
		serve->socket.path = address.sun_path;
	}
	return err;
}

static int check_usage(const struct serve *serve, struct error *error)
{
	bool has_command = serve->client.settings.service.run != NULL;

	/* A file that is only checked may be meant for socket activation. */
	if (serve->socket.path == NULL && !has_command && !serve->client.settings.only_checks)
		return error_set(error, -EINVAL, "there is no socket to serve; give --socket PATH");
	if (serve->is_background && has_command)
		return error_set(error, -EINVAL,
				 "a client with --run waits for its command; drop --background");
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
		serve->is_private = true;
	} else if (serve->is_background) {
		if (!client->is_successor)
			process_leave_directory(&client->settings, &serve->socket.path);
		err = process_fork(&client->process, client->is_successor, &error);
	}
	if (err < 0)
		return command_failed(&error);
	process_protect_from_oom(&client->process);

	int status = client_run(client);

	if (serve->is_private)
		rmdir(private.directory);
	return status;
}

static int run_serve(const struct command *command, int argc, char **argv)
{
	static struct serve serve = {
		.client.front_end = &serve_front_end,
		.client.pool_bytes = CLIENT_POOL_BYTES_DEFAULT,
		.listening.fd = -1,
		.socket = {.mode = MODE_DEFAULT, .group = GROUP_DEFAULT},
	};
	struct client_settings *settings = &serve.client.settings;
	const struct option_group groups[] = {
		{client_config_options, settings}, {socket_options, &serve.socket},
		{serve_options, &serve},           {sector_size_options, settings},
		CLIENT_OPTION_GROUPS(settings),    {0}};
	int status = client_parse(&serve.client, command, argc, argv, groups);
	struct error error;

	if (status != EXIT_OK)
		return status;
	if (take_socket(&serve, &error) < 0 || check_usage(&serve, &error) < 0)
		return command_misused(command, &error);
	return settings->only_checks ? client_check(settings) : launch(&serve);
}

const struct command serve_command = {
	.name = "serve",
	.operands = "TARGET... --socket PATH",
	.summary = "Serve an export on a local NBD socket",
	.examples = "rdma-nbd-client serve storage1 --socket /run/disk.sock --background\n"
		    "rdma-nbd-client serve 192.0.2.1/vm 198.51.100.1/vm --socket /run/vm.sock\n"
		    "rdma-nbd-client serve tcp://127.0.0.1 --run 'nbdinfo \"$uri\"'\n",
	.run = run_serve,
};
