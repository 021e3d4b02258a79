/* `list`: the exports that this client may open. */
#include <json.h>
#include <stdio.h>

#include "client/cmd/commands.h"
#include "client/daemon/targets.h"
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/json/json.h"

struct listing {
	struct route_settings route;
	uint64_t wait;
	bool as_json;
	json_object *exports;
};

static const struct option_spec list_options[] = {
	{"json", NULL, "print JSON", option_switch, .offset = offsetof(struct listing, as_json)},
	{"wait", "TIME", "keep trying for a missing server", option_duration,
	 .offset = offsetof(struct listing, wait)},
	{0},
};

static void show_export(void *context, const struct wire_export *export)
{
	struct listing *listing = context;
	const struct wire_header *header = &export->header;
	bool is_read_only = wire_has_flag(header, WIRE_EXPORT_READ_ONLY);
	const char *data_path = wire_data_path_name(
		wire_has_flag(header, WIRE_EXPORT_ONE_SIDED_READS),
		wire_has_flag(header, WIRE_EXPORT_ONE_SIDED_WRITES) || is_read_only);
	char name[4 * EXPORT_NAME_BYTES];

	text_escape(name, sizeof(name), export->name);
	if (!listing->as_json) {
		printf("%-24s %12s  %-10s  %s\n", name, size_text(from_le64(export->size)).text,
		       is_read_only ? "read-only" : "read-write", data_path);
		return;
	}

	json_object *fields = json_object_new_object();

	state_json_put_text(fields, "name", name);
	state_json_put_id(fields, "id", &export->id);
	state_json_put_number(fields, "size", from_le64(export->size));
	json_object_object_add(fields, "read_only", json_object_new_boolean(is_read_only));
	state_json_put_text(fields, "data_path", data_path);
	json_object_array_add(listing->exports, fields);
}

static int run_list(const struct command *command, int argc, char **argv)
{
	struct listing listing = {.route = ROUTE_SETTINGS_DEFAULT};
	const struct option_group groups[] = {
		{list_options, &listing}, ROUTE_OPTION_GROUPS(&listing.route), {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 1, 1);
	struct address address;
	struct error error;

	if (address_parse_with_hints(command->name, operands.values[0], &address, &error) < 0 ||
	    security_check(&listing.route.security, &error) < 0)
		return command_misused(command, &error);

	json_object *whole = json_object_new_object();

	listing.exports = json_object_new_array();
	json_object_object_add(whole, "exports", listing.exports);

	int err = route_list(&listing.route, &address, listing.wait, show_export, &listing, &error);

	if (err == 0 && listing.as_json)
		puts(json_object_to_json_string_ext(whole, JSON_C_TO_STRING_PRETTY));
	json_object_put(whole);
	return err < 0 ? command_failed(&error) : EXIT_OK;
}

const struct command list_command = {
	.name = "list",
	.operands = "ADDRESS",
	.summary = "List the exports that this client may open",
	.examples = "rdma-nbd-client list storage1\n"
		    "rdma-nbd-client list tcp://127.0.0.1 --json\n",
	.run = run_list,
};
