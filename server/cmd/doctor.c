/* `doctor`: checks this host. */
#include "server/cmd/commands.h"

#include "common/cli/doctor/host_checks.h"
#include "common/cli/doctor/loopback.h"
#include "common/link/rdma/doctor.h"

static const struct option_spec doctor_options[] = {
	{"json", NULL, "print JSON", option_switch, .offset = offsetof(struct findings, as_json)},
	{0},
};

static int run_doctor(const struct command *command, int argc, char **argv)
{
	struct findings findings = {0};
	const struct option_group groups[] = {{doctor_options, &findings}, {0}};

	command_parse(command, argc, argv, groups, 0, 0);
	check_memlock(&findings);
	check_io_uring(&findings);
	rdma_doctor(&findings, check_loopback);
	return findings_finish(&findings);
}

const struct command server_doctor_command = {
	.name = "doctor",
	.operands = "",
	.summary = "Check whether this host can use RDMA, and say how to mend it",
	.examples = "rdma-nbd-server doctor\n",
	.run = run_doctor,
};
