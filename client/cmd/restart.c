/* `restart`: has a device's client replace itself with the binary that is now at its path. */
#include <unistd.h>

#include "client/cmd/commands.h"
#include "client/device/lockfile.h"

enum {
	PAUSE_US = 20 * 1000
};

static int restart(struct device device, struct error *error)
{
	struct device_text path = device_path(device);
	uint64_t answer_count = lockfile_of(device).answer_count;
	pid_t client = lockfile_holder(device);

	if (client < 0)
		return error_set(error, -ESRCH,
				 "the client of %s is in another container; run this there",
				 path.text);
	if (client > 0)
		kill(client, SIGNAL_RESTART);
	while (client > 0 && lockfile_holder(device) == client) {
		struct device_lockfile lockfile = lockfile_of(device);

		if (lockfile.answer_count != answer_count) {
			error_set(error, -EINVAL, "%s", lockfile.refusal);
			return error->text[0] != '\0' ? -EBUSY : 0;
		}
		usleep(PAUSE_US);
	}
	return error_set(error, -ESRCH,
			 "the client of %s has ended; see its log, and start another with 'attach "
			 "TARGET --device %s'",
			 path.text, path.text);
}

static int run_restart(const struct command *command, int argc, char **argv)
{
	const struct option_group groups[] = {{0}};
	struct operands operands = command_parse(command, argc, argv, groups, 1, 1);
	struct device device;
	struct error error;

	if (device_find(operands.values[0], &device, &error) < 0 || restart(device, &error) < 0)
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
