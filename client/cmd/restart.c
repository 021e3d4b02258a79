/* `restart`: makes a device's client replace itself with the binary that is now at its path. */
#include <unistd.h>

#include "client/cmd/commands.h"
#include "client/device/caller.h"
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

static int run_restart(const struct command *command, int argc, char **argv)
{
	const struct option_group groups[] = {{0}};
	struct operands operands = command_parse(command, argc, argv, groups, 1, 1);
	struct device device;
	struct error error;

	if (device_find(operands.values[0], &device, &error) < 0 ||
	    restart_device(device, &error) < 0)
		return command_failed(&error);
	return EXIT_OK;
}

const struct command restart_command = {
	.name = "restart",
	.operands = "DEV|NAME",
	.summary = "Move an attached device to a newly installed client, with a short pause",
	.examples = "rdma-nbd-client restart /dev/nbd0\n",
	.run = run_restart,
};
