/* `stop`: ends a client that nothing uses, and waits for that. */
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/cmd/commands.h"
#include "common/json/report.h"

enum {
	EXIT_TIMEOUT_MS = 10 * 1000
};

static const struct option_spec stop_options[] = {
	{.name = "force",
	 .help = "even if it is in use: its users' I/O fails, and unwritten data is lost",
	 .parse = option_switch},
	{0},
};

int running_client_parse(const struct command *command, int argc, char **argv,
			 const struct option_group *groups, struct control_target *program,
			 struct error *error)
{
	struct operands operands = command_parse(command, argc, argv, groups, 0, 1);

	program->selector = operands.count > 0 ? operands.values[0] : NULL;
	if (program->selector != NULL || program->control != NULL)
		return 0;
	return error_set(error, -EINVAL,
			 "'%s' needs %s, or --control; see 'rdma-nbd-client status'", command->name,
			 command->operands);
}

int running_client_find(const struct control_target *program, struct running_client *client,
			struct error *error)
{
	json_object *status = NULL;
	int err = control_find(program, &client->socket, error);

	if (err == 0)
		err = control_ask_at(client->socket.text, request_create("status"),
				     program->timeout, &status, error);
	if (err < 0)
		return err;
	client->process_fd = (int)syscall(SYS_pidfd_open, (pid_t)report_number(status, "pid"), 0);
	client->serves = report_has(status, "ready");
	json_object_put(status);
	return 0;
}

/* The client answers once it has flushed, just before it removes its last files and exits. */
static int stop_client(const struct control_target *program, bool is_forced, struct error *error)
{
	struct running_client client;
	int err = running_client_find(program, &client, error);

	if (err < 0)
		return err;

	json_object *request = request_create("stop");

	report_put_flag(request, "force", is_forced);
	err = control_ask_at(client.socket.text, request, FOREVER, NULL, error);
	if (err == 0 && client.process_fd >= 0)
		poll(&(struct pollfd){.fd = client.process_fd, .events = POLLIN}, 1,
		     EXIT_TIMEOUT_MS);
	return err;
}

static int run_stop(const struct command *command, int argc, char **argv)
{
	struct control_target program = {.role = "client", .timeout = CONTROL_STATUS_TIMEOUT};
	bool is_forced = false;
	const struct option_group groups[] = {
		{stop_options, &is_forced}, {control_target_options, &program}, {0}};
	struct error error;

	if (running_client_parse(command, argc, argv, groups, &program, &error) < 0)
		return command_misused(command, &error);
	return stop_client(&program, is_forced, &error) < 0 ? command_failed(&error) : EXIT_OK;
}

const struct command stop_command = {
	.name = "stop",
	.operands = "SOCKET|DEV|EXPORT|PID",
	.summary = "Flush and end a client, unless its socket or device is in use",
	.examples = "rdma-nbd-client stop /run/disk.sock\n"
		    "rdma-nbd-client stop /dev/nbd0 --force\n",
	.run = run_stop,
};
