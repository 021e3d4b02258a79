#include "client/cmd/commands.h"
#include "common/cli/service.h"

int main(int argc, char **argv)
{
	static const struct command *const commands[] = {
		&serve_command,
		&attach_command,
		&detach_command,
		&stop_command,
		&restart_command,
		&client_status_command,
		&client_set_command,
		&list_command,
		&bench_command,
		&client_doctor_command,
		NULL,
	};

	program_init();
	return commands_run("Use a disk that rdma-nbd-server exports.", commands, argc, argv);
}
