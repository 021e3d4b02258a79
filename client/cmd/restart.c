/* `restart`: makes a client replace itself with the binary that is now at its path. */
#include <unistd.h>

#include "client/cmd/commands.h"
#include "client/device/caller.h"
#include "client/device/drivers.h"
#include "client/device/lockfile.h"
#include "client/device/names.h"
#include "common/cli/control/caller.h"
#include "common/report.h"

enum {
	PAUSE_US = 20 * 1000
};

struct restart {
	struct device device;
	pid_t client;
	uint64_t answer_count; /* in the lock file, before the restart */
};

/* These return 0 once the successor is ready, and -EAGAIN while there is no outcome yet. */
typedef int outcome_fn(const struct restart *restart, struct error *error);

static int outcome_in_lockfile(const struct restart *restart, struct error *error)
{
	struct device_lockfile lockfile = lockfile_of(restart->device);

	if (lockfile.answer_count == restart->answer_count)
		return -EAGAIN;
	return lockfile.refusal[0] != '\0' ? error_set(error, -EBUSY, "%s", lockfile.refusal) : 0;
}

/* A successor of release 24c21db, in a downgrade, reports only through the lock file. */
static int outcome_in_status(const struct restart *restart, struct error *error)
{
	json_object *status;

	caller_ask_at(lockfile_control(restart->device).text, request_create("status"),
		      CALLER_STATUS_TIMEOUT, &status, error);

	bool has_answer = report_has(status, "ready"), is_ready = report_flag(status, "ready");

	json_object_put(status);
	if (!has_answer)
		return outcome_in_lockfile(restart, error);
	return is_ready ? 0 : -EAGAIN;
}

static int await_outcome(const struct restart *restart, outcome_fn *outcome, struct error *error)
{
	struct device_text path = device_path(restart->device);

	while (restart->client > 0 && lockfile_holder(restart->device) == restart->client) {
		int err = outcome(restart, error);

		if (err != -EAGAIN)
			return err;
		usleep(PAUSE_US);
	}
	return error_set(error, -ESRCH,
			 "the client of %s has ended; see its log, and start another with 'attach "
			 "TARGET --device %s'",
			 path.text, path.text);
}

static int restart_device(struct device device, struct error *error)
{
	struct restart restart = {device, lockfile_holder(device),
				  lockfile_of(device).answer_count};

	if (restart.client < 0)
		return error_set(error, -ESRCH,
				 "the client of %s is in another container; run this there",
				 device_path(device).text);
	if (device_client_takes_requests(device, restart.client, CALLER_STATUS_TIMEOUT)) {
		int err = device_client_ask(device, "restart", FOREVER, error);

		if (err == 0 || err == -EREMOTE)
			return err < 0 ? err : await_outcome(&restart, outcome_in_status, error);
	}
	if (restart.client > 0)
		kill(restart.client, SIGNAL_RESTART);
	return await_outcome(&restart, outcome_in_lockfile, error);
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
				 "this client is too old to restart, or serves nothing; stop it, "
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

	/* This also reaches a client whose control socket is in another place, or is gone. */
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
