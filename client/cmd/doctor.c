/* `doctor`: checks this host and, given an address, the way to a server. */
#include <stdlib.h>

#include "client/cmd/commands.h"
#include "client/daemon/targets.h"
#include "client/device/lockfile.h"
#include "client/session/discovery.h"
#include "common/base/quantity.h"
#include "common/cli/doctor/doctor.h"

static const struct option_spec doctor_options[] = {
	{"json", NULL, "print JSON", option_switch,
	 .offset = offsetof(struct doctor_output, as_json)},
	{0},
};

static void check_data_path(struct check_results *results, struct loop *loop,
			    struct destination *destination)
{
	struct error error;
	int err = 0;

	for (unsigned layout = 0; layout < WIRE_LAYOUT_COUNT && err == 0; layout++)
		err = discovery_self_test(loop, destination, layout, &error);
	if (err == 0)
		add_result(results, SEVERITY_OK, "data_path", "to the server: " SELF_TEST_PASSED,
			   size_text(self_test_bytes()).text);
	else if (err == -EAGAIN || err == -ENOMEM)
		add_result(results, SEVERITY_WARNING, "data_path", "not tested: %s", error.text);
	else
		add_result(results, SEVERITY_FAILURE, "data_path", "%s", error.text);
}

static int try_server(struct check_results *results, struct loop *loop,
		      struct destination *destination, struct error *error)
{
	struct address_text address = address_text(&destination->address);
	struct echo_report report;
	int err = discovery_echo(loop, destination, &report, error);

	if (err < 0)
		return err;
	if (report.info.kind == LINK_RDMA)
		add_result(results, SEVERITY_OK, "server", "reached %s through %s, RDMA MTU %u",
			   address.text, report.info.device, report.info.mtu);
	else
		add_result(results, SEVERITY_OK, "server", "reached %s", address.text);
	add_result(results, SEVERITY_OK, "latency", "the median round trip is %.1f us",
		   (double)report.round_trip / MICROSECOND);
	add_result(results, SEVERITY_OK, "transfer",
		   "%s went each way intact, one message at a time, in %.1f ms",
		   size_text(report.bytes).text, (double)report.transfer_time / MILLISECOND);
	check_data_path(results, loop, destination);
	return 0;
}

static void check_server(struct check_results *results, struct route_settings *route,
			 const struct address *address)
{
	struct destination destination;
	struct keyring *keyring;
	struct loop *loop = NULL;
	struct error error;
	int err = security_load(&route->security, &keyring, &error);

	if (err == 0)
		err = route_destination(&destination, address, route, keyring, &error);
	if (err == 0)
		err = loop_create(&loop, &error);
	if (err == 0)
		err = try_server(results, loop, &destination, &error);
	if (err < 0)
		add_result(results, SEVERITY_FAILURE, "server", "%s", error.text);
	loop_destroy(loop);
	keyring_destroy(keyring);
}

static void check_devices(struct check_results *results)
{
	struct orphan *orphans;
	size_t count = orphans_find(&orphans);

	for (size_t i = 0; i < count; i++)
		add_result(results, SEVERITY_FAILURE, "attached", "%s", orphans[i].advice.text);
	free(orphans);
}

static int run_doctor(const struct command *command, int argc, char **argv)
{
	struct route_settings route = ROUTE_SETTINGS_DEFAULT;
	struct doctor_output output = doctor_output_empty();
	const struct option_group groups[] = {
		{doctor_options, &output}, ROUTE_OPTION_GROUPS(&route), {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 0, 1);
	struct address address = {.kind = LINK_RDMA};
	struct error error;

	if ((operands.count > 0 &&
	     address_parse_with_hints(command->name, operands.values[0], &address, &error) < 0) ||
	    security_check(&route.security, &error) < 0)
		return command_misused(command, &error);

	check_io_uring(&output.results);
	check_block_drivers(&output.results);
	if (address.kind == LINK_RDMA) {
		check_memlock(&output.results);
		rdma_doctor(&output.results, check_loopback);
	}
	if (operands.count > 0 && !output.results.has_failure)
		check_server(&output.results, &route, &address);
	check_devices(&output.results);
	return doctor_output_finish(&output);
}

const struct command client_doctor_command = {
	.name = "doctor",
	.operands = "[ADDRESS]",
	.summary = "Check this host, and the way to a server, and say how to fix them",
	.examples = "rdma-nbd-client doctor\n"
		    "rdma-nbd-client doctor storage1 --key alice.psk\n",
	.run = run_doctor,
};
