/* `set`: changes the time-out or the targets of a running client. */
#include <stdio.h>

#include "client/cmd/commands.h"
#include "client/daemon/targets.h"
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/control_client.h"
#include "common/json/report.h"

/* Checked here but kept as text, which the running client parses itself. NULL if not given. */
struct changes {
	const char *timeout;
	const char *added;
	const char *removed;
};

static int parse_timeout(const struct option_spec *spec, const char *text, void *field,
			 struct error *error)
{
	uint64_t timeout;

	*(const char **)field = text;
	return duration_parse(text, &timeout, error);
}

static int parse_target(const struct option_spec *spec, const char *text, void *field,
			struct error *error)
{
	const char **kept = field;
	struct target target;

	if (*kept != NULL)
		return error_set(error, -EINVAL, "it is given twice; run 'set' for each target");
	*kept = text;
	return target_parse_with_hints(text, NULL, &target, error);
}

#define FIELD(name) .offset = offsetof(struct changes, name)

static const struct option_spec set_options[] = {
	{"reconnect-timeout", "TIME", "counted from the start of an outage, so 0 ends one now",
	 parse_timeout, FIELD(timeout)},
	{"add-target", "TARGET", "another way to the same export, or its next place", parse_target,
	 FIELD(added)},
	{"remove-target", "TARGET", "its I/O moves to the other targets", parse_target,
	 FIELD(removed)},
	{0},
};

/* Does nothing without a value. On success, `*answer` is replaced. */
static int ask(const struct control_target *program, const char *name, const char *argument,
	       const char *value, json_object **answer, struct error *error)
{
	json_object *result;

	if (value == NULL)
		return 0;

	json_object *request = request_create(name);

	state_json_put_text(request, argument, value);

	int err = control_ask(program, request, &result, error);

	if (err == 0) {
		json_object_put(*answer);
		*answer = result;
	}
	return err;
}

static void print_targets(json_object *answer)
{
	report_for_each(item, answer, "targets")
		puts(report_text(item.part, "target").text);
	if (report_has(answer, "targets"))
		log_info("the client has these targets until it ends; put them in its config file "
			 "or command line too");
}

static int run_set(const struct command *command, int argc, char **argv)
{
	struct control_target program = {.role = "client", .timeout = CONTROL_STATUS_TIMEOUT};
	struct changes changes = {0};
	const struct option_group groups[] = {
		{set_options, &changes}, {control_target_options, &program}, {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 0, 1);
	json_object *answer = NULL;
	struct error error;

	if (changes.timeout == NULL && changes.added == NULL && changes.removed == NULL) {
		error_set(&error, -EINVAL,
			  "there is nothing to set; give --reconnect-timeout TIME, --add-target or "
			  "--remove-target");
		return command_misused(command, &error);
	}
	program.selector = operands.count > 0 ? operands.values[0] : NULL;

	int err = ask(&program, "set", "reconnect-timeout", changes.timeout, &answer, &error);

	if (err == 0)
		err = ask(&program, "add-target", "target", changes.added, &answer, &error);
	if (err == 0)
		err = ask(&program, "remove-target", "target", changes.removed, &answer, &error);
	print_targets(answer);
	json_object_put(answer);
	return err < 0 ? command_failed(&error) : EXIT_OK;
}

const struct command client_set_command = {
	.name = "set",
	.operands = "[DEVICE|SOCKET|EXPORT|PID]",
	.summary = "Change a running client's reconnect time-out or targets",
	.examples = "rdma-nbd-client set --reconnect-timeout forever\n"
		    "rdma-nbd-client set /dev/nbd0 --reconnect-timeout 0\n"
		    "rdma-nbd-client set vm --add-target storage2 --remove-target storage1\n",
	.run = run_set,
};
