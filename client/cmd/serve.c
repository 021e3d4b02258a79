/* `serve`: the session on a local NBD socket. */
#include <ctype.h>
#include <grp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/admin/admin.h"
#include "client/client.h"
#include "client/cmd/commands.h"
#include "client/config.h"
#include "client/environment.h"
#include "client/nbd/listener.h"
#include "client/nbd/socket.h"
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/report.h"

#define MODE_DEFAULT ((mode_t)-1)
#define GROUP_DEFAULT ((gid_t)-1)

struct serve {
	struct client client;
	struct nbd_socket_settings socket;
	struct unix_socket listening; /* `fd` is -1 until it is open */
	bool is_background;
	struct process process;
	struct client_config config;
	struct nbd_listener *listener;
	char real_socket[PATH_MAX]; /* empty until it exists */
	char private_directory[64]; /* for --run without --socket */
	char private_socket[96];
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
	{0},
};

static void format_uri(char *uri, size_t size, const char *path)
{
	text_copy(uri, size, "nbd+unix:///?socket=");
	for (const unsigned char *next = (const unsigned char *)path; *next != '\0'; next++)
		text_append(uri, size, isalnum(*next) || strchr("/-._~", *next) ? "%c" : "%%%02X",
			    *next);
}

/*
 * With one connection and no time-out the kernel waits through any outage. With several it gives a
 * connection up after -t, so that must be longer than we wait ourselves.
 */
static void log_nbd_client_lines(const struct serve *serve, const char *path)
{
	struct client_session *session = serve->client.session;
	uint64_t seconds =
		min_u64(client_session_status(session).reconnect_timeout / SECOND + 60, 2000000);
	uint32_t sector_bytes = serve->client.settings.sector_bytes ?: SECTOR_SIZE_DEFAULT;
	char block_size[16] = "";

	if (sector_bytes != SECTOR_SIZE_DEFAULT)
		text_format(block_size, sizeof(block_size), " -b %u", sector_bytes);
	sector_size_check(client_session_volume(session), sector_bytes);
	log_info("attach it with: nbd-client -u %s /dev/nbd0%s", shell_word(path).text, block_size);
	if (client_session_volume(session)->queue_count > 1)
		log_info("or, to use every queue: nbd-client -u %s /dev/nbd0%s -C %u -t %u",
			 shell_word(path).text, block_size,
			 client_session_volume(session)->queue_count, (unsigned)seconds);
}

/* Empty for an activated socket that has no name in the file system. */
static const char *socket_path(const struct serve *serve)
{
	return serve->real_socket[0] != '\0' ? serve->real_socket : serve->socket.path;
}

/* The socket is created only once it can serve. By then, --takeover has ended another's lease. */
static int prepare(struct client *client, struct client_session_settings *settings,
		   struct error *error)
{
	struct serve *serve = container_of(client, struct serve, client);

	return serve->listening.fd >= 0 ? 0 : nbd_socket_check(&serve->socket, error);
}

static int start_serving(struct client *client, struct error *error)
{
	struct serve *serve = container_of(client, struct serve, client);
	bool is_activated = serve->listening.fd >= 0;
	char uri[512];
	int err = is_activated ? 0 : nbd_socket_open(&serve->listening, &serve->socket, error);

	if (err < 0)
		return err;
	serve->listener =
		nbd_listener_start(client->service.main_loop,
				   client_session_volume(client->session), &serve->listening);
	if (realpath(serve->socket.path, serve->real_socket) == NULL)
		serve->real_socket[0] = '\0';
	format_uri(uri, sizeof(uri), socket_path(serve));
	log_info("serving %s",
		 socket_path(serve)[0] != '\0' ? uri : "the socket that was passed in");
	if (!is_activated)
		log_nbd_client_lines(serve, socket_path(serve));
	client_ready(client, "uri", uri);
	if (serve->is_background && !client->is_stopping)
		process_enter_background(&serve->process);
	return 0;
}

static void stop_serving(struct client *client, struct task *stopped)
{
	nbd_listener_stop(container_of(client, struct serve, client)->listener, stopped);
}

static void describe(struct client *client, json_object *report)
{
	report_put_text(report, "socket", socket_path(container_of(client, struct serve, client)));
}

static int choose_private_socket(struct serve *serve, struct error *error)
{
	text_copy(serve->private_directory, sizeof(serve->private_directory),
		  "/tmp/rdma-nbd-XXXXXX");
	if (mkdtemp(serve->private_directory) == NULL)
		return error_set(error, -errno,
				 "cannot create a directory in /tmp: %s; give --socket",
				 strerror(errno));
	text_format(serve->private_socket, sizeof(serve->private_socket), "%s/nbd.sock",
		    serve->private_directory);
	serve->socket.path = serve->private_socket;
	return 0;
}

/* --socket wins, so that a stray LISTEN_FDS changes nothing for a command line that has it. */
static int take_activated_socket(struct serve *serve, struct error *error)
{
	static struct sockaddr_un address;
	int err = serve->socket.path == NULL ? nbd_socket_take_activated(&serve->listening, error)
					     : 0;

	if (err < 0 || serve->listening.fd < 0)
		return err;
	address = nbd_socket_address(serve->listening.fd);
	serve->socket.path = address.sun_path;
	if (serve->is_background || serve->socket.mode != MODE_DEFAULT ||
	    serve->socket.group != GROUP_DEFAULT)
		return error_set(
			error, -EINVAL,
			"--background, --socket-mode and --socket-group do not apply to an "
			"activated socket; drop them, and use SocketMode= and SocketGroup=");
	return 0;
}

static int check_usage(const struct serve *serve, struct error *error)
{
	bool has_command = serve->client.settings.service.run != NULL;

	/* A file that is only checked may be meant for socket activation. */
	if (serve->socket.path == NULL && !has_command && !serve->config.only_checks)
		return error_set(error, -EINVAL, "there is no socket to serve; give --socket PATH");
	if (serve->is_background && has_command)
		return error_set(error, -EINVAL,
				 "a client with --run waits for its command; drop --background");
	return 0;
}

static int prepare_process(struct serve *serve, struct error *error)
{
	if (serve->socket.path == NULL)
		return choose_private_socket(serve, error);
	if (!serve->is_background)
		return 0;
	environment_check_control_group("rdma-nbd-serve@.socket");
	environment_leave_directory(&serve->client.settings, &serve->socket.path, &serve->process,
				    &serve->config.files);
	return process_fork(&serve->process, error);
}

static int run_serve(const struct command *command, int argc, char **argv)
{
	static const struct front_end front_end = {
		.pool_bytes = CLIENT_POOL_BYTES_DEFAULT,
		.prepare = prepare,
		.start = start_serving,
		.describe = describe,
		.stop = stop_serving,
	};
	static struct serve serve = {
		.client.front_end = &front_end,
		.client.handlers = client_handlers,
		.listening.fd = -1,
		.socket = {.mode = MODE_DEFAULT, .group = GROUP_DEFAULT},
	};
	struct client_settings *settings = &serve.client.settings;
	const struct option_group groups[] = {{client_config_options, &serve.config},
					      {socket_options, &serve.socket},
					      {serve_options, &serve},
					      {sector_size_options, &settings->sector_bytes},
					      CLIENT_OPTION_GROUPS(settings),
					      {0}};
	struct error error;

	client_settings_init(settings);
	config_files_init(&serve.config.files);
	if (client_config_expand(&serve.config.files, groups + 1, &argc, &argv, &error) < 0)
		return command_failed(&error);
	process_init(&serve.process, argc, argv);

	struct operands targets = command_parse(command, argc, argv, groups, 1, WIRE_PATHS_MAX);

	if (client_settings_finish(settings, targets, &error) < 0 ||
	    take_activated_socket(&serve, &error) < 0 || check_usage(&serve, &error) < 0)
		return command_misused(command, &error);
	if (serve.config.only_checks)
		return client_config_check(&serve.config, settings);
	if (serve.socket.mode == MODE_DEFAULT)
		serve.socket.mode = serve.socket.group == GROUP_DEFAULT ? 0600 : 0660;
	if (prepare_process(&serve, &error) < 0)
		return command_failed(&error);

	int status = client_run(&serve.client);

	if (serve.private_directory[0] != '\0')
		rmdir(serve.private_directory);
	return status;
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
