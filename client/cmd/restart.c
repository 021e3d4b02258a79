/* `restart`: makes a client replace itself with the binary that is now at its path. */
#include <unistd.h>

#include "client/cmd/commands.h"
#include "client/device/drivers.h"
#include "client/device/lockfile.h"
#include "client/device/names.h"
#include "common/cli/control/caller.h"
#include "common/report.h"

enum {
	PAUSE_US = 20 * 1000
};

/* The successor's control socket is away until the kernel has let go of the old program. */
#define SUCCESSOR_SILENCE_MAX (60 * SECOND)

static int client_has_ended(struct device device, struct error *error)
{
	struct device_text path = device_path(device);

	return error_set(error, -ESRCH,
			 "the client of %s has ended; see its log, and start another with 'attach "
			 "TARGET --device %s'",
			 path.text, path.text);
}

static int await_device(struct device device, pid_t client, struct error *error)
{
	for (uint64_t last_answer = clock_now(); lockfile_holder(device) == client;) {
		json_object *status;

		if (caller_ask_at(lockfile_control(device).text, request_create("status"),
				  CALLER_STATUS_TIMEOUT, &status, error) == 0)
			last_answer = clock_now();

		bool is_ready = report_flag(status, "ready");

		json_object_put(status);
		if (is_ready)
			return 0;
		if (clock_now() - last_answer > SUCCESSOR_SILENCE_MAX)
			return error_set(
				error, -ETIMEDOUT,
				"the client of %s has not answered since its restart; see its log",
				device_path(device).text);
		usleep(PAUSE_US);
	}
	return client_has_ended(device, error);
}

static int restart_device(struct device device, struct error *error)
{
	pid_t client = lockfile_holder(device);

	if (client < 0)
		return error_set(error, -ESRCH,
				 "the client of %s is in another container; run this there",
				 device_path(device).text);
	if (client == 0)
		return client_has_ended(device, error);
	if (!device_client_takes_requests(device, client, CALLER_STATUS_TIMEOUT))
		return error_set(error, -ENOTCONN,
				 "the client of %s has no control socket that answers, or is "
				 "release 0.1.0; restart it with 'kill -USR1 %d', and see its log",
				 device_path(device).text, (int)client);

	int err = device_client_ask(device, "restart", FOREVER, error);

	return err < 0 ? err : await_device(device, client, error);
}

/* The control socket is away for a moment, between the old program and the new one. */
static int await_serve(const struct caller *caller, struct error *error)
{
	for (uint64_t last_answer = clock_now(); clock_now() - last_answer < caller->timeout;) {
		json_object *status = NULL;

		if (caller_ask(caller, request_create("status"), &status, error) == 0)
			last_answer = clock_now();

		bool is_ready = report_flag(status, "ready");

		json_object_put(status);
		if (is_ready)
			return 0;
		usleep(PAUSE_US);
	}
	return error_set(error, -ESRCH,
			 "the client has not come back from its restart; see its log, and start "
			 "another");
}

static int restart_by_status(struct caller caller, const char *socket, json_object *status,
			     struct error *error)
{
	struct report_text pid = report_text(status, "pid");
	struct device device;
	int err;

	if (report_has(status, "device")) {
		err = device_find(report_text(status, "device").text, &device, error);
		return err < 0 ? err : restart_device(device, error);
	}
	if (!report_has(status, "ready"))
		return error_set(error, -EOPNOTSUPP,
				 "this client is release 0.1.0, or serves nothing; stop it, "
				 "and start another");
	err = caller_ask_at(socket, request_create("restart"), FOREVER, NULL, error);
	/* The successor has the same process id, even while it does not know its export yet. */
	caller.selector = caller.control == NULL ? pid.text : NULL;
	return err < 0 ? err : await_serve(&caller, error);
}

static int restart_client(const struct caller *caller, struct error *error)
{
	const char *selector = caller->control == NULL ? caller->selector : NULL;
	struct error device_error;
	struct socket_path socket;
	struct device device;
	json_object *status = NULL;

	/* This also reaches a client whose control socket is in another place. */
	if (selector != NULL && device_find(selector, &device, &device_error) == 0)
		return restart_device(device, error);

	int err = caller_find(caller, &socket, error);

	if (err == -ENOENT && selector != NULL &&
	    device_parse(selector, &device, &(struct error){0}) == 0)
		*error = device_error;
	if (err == 0)
		err = caller_ask_at(socket.text, request_create("status"), caller->timeout, &status,
				    error);
	if (err < 0)
		return err;
	err = restart_by_status(*caller, socket.text, status, error);
	json_object_put(status);
	return err;
}

static int run_restart(const struct command *command, int argc, char **argv)
{
	struct caller caller = {.role = "client", .timeout = CALLER_STATUS_TIMEOUT};
	const struct option_group groups[] = {{caller_options, &caller}, {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 0, 1);
	struct error error;

	if (operands.count == 0 && caller.control == NULL) {
		error_set(&error, -EINVAL,
			  "'restart' needs %s, or --control; see 'rdma-nbd-client status'",
			  command->operands);
		return command_misused(command, &error);
	}
	caller.selector = operands.count > 0 ? operands.values[0] : NULL;
	return restart_client(&caller, &error) < 0 ? command_failed(&error) : EXIT_OK;
}

const struct command restart_command = {
	.name = "restart",
	.operands = "DEV|NAME|SOCKET|EXPORT|PID",
	.summary = "Move a device or a socket to a newly installed client, with a short pause",
	.examples = "rdma-nbd-client restart /dev/nbd0\n"
		    "rdma-nbd-client restart /run/disk.sock\n",
	.run = run_restart,
};
