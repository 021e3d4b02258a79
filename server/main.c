#include "common/cli/service.h"
#include "server/cmd/commands.h"

int main(int argc, char **argv)
{
	static const struct command *const commands[] = {
		&export_command,
		&run_command,
		&server_status_command,
		&server_list_command,
		&add_command,
		&move_command,
		&remove_command,
		&resize_command,
		&server_set_command,
		&evict_command,
		&reload_command,
		&keys_command,
		&add_key_command,
		&revoke_key_command,
		&keygen_command,
		&server_doctor_command,
		NULL,
	};

	program_init();
	commands_offer_json(argc, argv);
	return commands_run("Export files and block devices over RDMA.", commands, argc, argv);
}
