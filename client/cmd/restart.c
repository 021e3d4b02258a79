/* `restart`: makes a client replace itself with the binary that is now at its path. */
#include <poll.h>

#include "client/cmd/commands.h"
#include "client/device/lockfile.h"
#include "client/device/names.h"
#include "common/json/report.h"

enum {
	PAUSE_MS = 20
};

/* No control socket exists until the kernel has cleaned up after the old program. */
#define SUCCESSOR_SILENCE_MAX (60 * SECOND)

/* This also reaches a client whose control socket is not in the runtime directory. */
static int find_by_device(struct device device, struct control_target *program, struct error *error)
{
	static struct device_text link;
	struct device_text path = device_path(device);
	pid_t client = lockfile_holder(device);

	if (client < 0)
		return error_set(error, -ESRCH,
				 "the client of %s is in another container; run this there",
				 path.text);
	if (client == 0)
		return error_set(error, -ESRCH,
				 "the client of %s has ended; see its log, and start another with "
				 "'attach TARGET --device %s'",
				 path.text, path.text);
	if (!device_client_takes_requests(device, client, CONTROL_STATUS_TIMEOUT))
		return error_set(error, -ENOTCONN,
				 "the client of %s has no control socket that answers, or is "
				 "release 0.1.0; restart it with 'kill -USR1 %d', and see its log",
				 path.text, (int)client);
	link = lockfile_control(device);
	program->control = link.text;
	program->selector = NULL;
	return 0;
}

static int await_successor(const struct running_client *client, struct error *error)
{
	struct pollfd end = {.fd = client->process_fd, .events = POLLIN};
	uint64_t last_answer = clock_now();

	do {
		json_object *status;

		if (control_ask_at(client->socket.text, request_create("status"),
				   CONTROL_STATUS_TIMEOUT, &status, error) == 0)
			last_answer = clock_now();

		bool is_ready = report_flag(status, "ready");

		json_object_put(status);
		if (is_ready)
			return 0;
	} while (poll(&end, 1, PAUSE_MS) <= 0 && clock_now() - last_answer < SUCCESSOR_SILENCE_MAX);
	return error_set(error, -ESRCH,
			 "the client has not come back from its restart; see its log, and start "
			 "another");
}

static int restart_client(struct control_target *program, struct error *error)
{
	struct running_client client;
	struct device device;
	struct error ignored;
	int err = 0;

	if (program->control == NULL && device_find(program->selector, &device, &ignored) == 0)
		err = find_by_device(device, program, error);
	if (err == 0)
		err = running_client_find(program, &client, error);
	if (err != 0)
		return err;
	if (!client.serves)
		return error_set(error, -EOPNOTSUPP,
				 "this client is release 0.1.0, or serves nothing; stop it, "
				 "and start another");
	err = control_ask_at(client.socket.text, request_create("restart"), FOREVER, NULL, error);
	return err < 0 ? err : await_successor(&client, error);
}

static int run_restart(const struct command *command, int argc, char **argv)
{
	struct control_target program = {.role = "client", .timeout = CONTROL_STATUS_TIMEOUT};
	const struct option_group groups[] = {{control_target_options, &program}, {0}};
	struct error error;

	if (running_client_parse(command, argc, argv, groups, &program, &error) < 0)
		return command_misused(command, &error);
	return restart_client(&program, &error) < 0 ? command_failed(&error) : EXIT_OK;
}

const struct command restart_command = {
	.name = "restart",
	.operands = "DEV|NAME|SOCKET|EXPORT|PID",
	.summary = "Move a device or a socket to a newly installed client, with a short pause",
	.examples = "rdma-nbd-client restart /dev/nbd0\n"
		    "rdma-nbd-client restart /run/disk.sock\n",
	.run = run_restart,
};
