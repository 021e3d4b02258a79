/* `export`: a server whose exports are on its command line. */
#include <stdlib.h>

#include "server/cmd/commands.h"
#include "server/daemon.h"

static int run_export(const struct command *command, int argc, char **argv)
{
	struct daemon_settings settings = DAEMON_SETTINGS_DEFAULT;
	struct export_settings shared;
	const struct option_group groups[] = {
		{export_options, &shared}, DAEMON_OPTION_GROUPS(&settings), {0}};
	struct error error;

	export_settings_init(&shared);

	struct operands sources = command_parse(command, argc, argv, groups, 1, DAEMON_EXPORTS_MAX);
	struct export_settings *exports = allocate(sources.count * sizeof(*exports));
	int err = 0;

	for (unsigned i = 0; i < sources.count && err == 0; i++) {
		exports[i] = shared;
		err = export_settings_take_operand(&exports[i], sources.values[i], &error);
	}
	if (err == 0)
		err = settings_check(&settings, exports, sources.count, &error);

	int status = err < 0 ? command_misused(command, &error)
			     : daemon_run(&settings, exports, sources.count, NULL);

	free(exports);
	return status;
}

const struct command export_command = {
	.name = "export",
	.operands = "[NAME=]SOURCE...",
	.summary = "Export files, block devices or memory:SIZE",
	.examples = "rdma-nbd-server export disk.img\n"
		    "rdma-nbd-server export vm=/dev/vg0/vm scratch=memory:4G\n"
		    "rdma-nbd-server export disk.img --size 1G --listen tcp://127.0.0.1\n",
	.run = run_export,
};
