/* `export`: a server whose exports are on its command line. */
#include "server/cmd/commands.h"
#include "server/daemon/daemon.h"

static int run_export(const struct command *command, int argc, char **argv)
{
	struct config_origin origin = {.settings = DAEMON_SETTINGS_DEFAULT};
	struct export_settings settings;
	const struct option_group groups[] = {
		{export_flag_options, &settings}, DAEMON_OPTION_GROUPS(&origin.settings), {0}};
	struct error error;

	export_settings_init(&settings, "");

	struct operands sources = command_parse(command, argc, argv, groups, 1, DAEMON_EXPORTS_MAX);
	struct config *config = config_create(&origin);
	int err = security_check(&origin.settings.security, &error);

	for (unsigned i = 0; i < sources.count && err == 0; i++) {
		err = export_settings_take_operand(&settings, sources.values[i], &error);
		if (err == 0)
			err = config_add_export(config, &settings, &error);
	}

	int status = err < 0 ? command_misused(command, &error) : daemon_run(config);

	config_destroy(config);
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
