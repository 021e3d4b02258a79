/* `doctor`: checks this host. */
#include "common/cli/doctor/doctor.h"
#include "server/cmd/commands.h"

static const struct option_spec doctor_options[] = {
	{"json", NULL, "print JSON", option_switch,
	 .offset = offsetof(struct doctor_output, as_json)},
	{0},
};

static int run_doctor(const struct command *command, int argc, char **argv)
{
	struct doctor_output output = doctor_output_empty();
	const struct option_group groups[] = {{doctor_options, &output}, {0}};

	command_parse(command, argc, argv, groups, 0, 0);
	check_memlock(&output.results);
	check_io_uring(&output.results);
	rdma_doctor(&output.results, check_loopback);
	return doctor_output_finish(&output);
}

const struct command server_doctor_command = {
	.name = "doctor",
	.operands = "",
	.summary = "Check whether this host can use RDMA, and say how to mend it",
	.examples = "rdma-nbd-server doctor\n",
	.run = run_doctor,
};
