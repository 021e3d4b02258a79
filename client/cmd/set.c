/* `set`: changes a setting of a running client. */
#include "client/cmd/commands.h"
#include "common/base/quantity.h"
#include "common/cli/control/caller.h"

/* Checks the duration but keeps its text, which the running client parses itself. */
static int parse_timeout(const struct option_spec *spec, const char *text, void *field,
			 struct error *error)
{
	uint64_t timeout;

	*(const char **)field = text;
	return duration_parse(text, &timeout, error);
}

static const struct option_spec set_options[] = {
	{"reconnect-timeout", "TIME", "counted from the start of an outage, so 0 ends one now",
	 parse_timeout, .offset = 0},
	{0},
};

static int run_set(const struct command *command, int argc, char **argv)
{
	struct caller caller = {.role = "client", .timeout = CALLER_STATUS_TIMEOUT};
	const char *timeout = NULL;
	const struct option_group groups[] = {
		{set_options, (void *)&timeout}, {caller_options, &caller}, {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 0, 1);
	struct error error;

	if (timeout == NULL) {
		error_set(&error, -EINVAL,
			  "there is nothing to set; give --reconnect-timeout TIME");
		return command_misused(command, &error);
	}

	json_object *request = request_create("set");

	state_json_put_text(request, "reconnect-timeout", timeout);
	caller.selector = operands.count > 0 ? operands.values[0] : NULL;
	return caller_ask(&caller, request, NULL, &error) < 0 ? command_failed(&error) : EXIT_OK;
}

const struct command client_set_command = {
	.name = "set",
	.operands = "[DEVICE|SOCKET|EXPORT|PID]",
	.summary = "Change a running client's reconnect time-out",
	.examples = "rdma-nbd-client set --reconnect-timeout forever\n"
		    "rdma-nbd-client set /dev/nbd0 --reconnect-timeout 0\n",
	.run = run_set,
};
