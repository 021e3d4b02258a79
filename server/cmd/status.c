/* `status` and `list`: how running servers are doing. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/quantity.h"
#include "common/cli/status.h"
#include "server/cmd/commands.h"
#include "server/export/settings.h"

static bool is_connected(json_object *session)
{
	return strcmp(report_text(session, "state").text, "connected") == 0;
}

static void display_traffic(json_object *counters)
{
	if (counters != NULL)
		display_line("  traffic", "%" PRIu64 " reads of %s, %" PRIu64 " writes of %s",
			     report_number(counters, "reads"),
			     size_text(report_number(counters, "read_bytes")).text,
			     report_number(counters, "writes"),
			     size_text(report_number(counters, "written_bytes")).text);
}

static void display_session(const struct display *display, json_object *session)
{
	display_line(report_flag(session, "writer") ? "writer" : "reader", "%s, %s, session %.8s",
		     report_text(session, "client").text, display_state(display, session).text,
		     report_text(session, "id").text);
	display_fields(session, STATUS_SESSION);
	if (!is_connected(session))
		display_line("  lease left", "%s",
			     duration_text(report_duration(session, "lease_left_seconds")).text);
	display_traffic(report_part(session, "counters"));
	report_for_each(path, session, "paths")
		display_line("  path", "%s %s, %s", report_text(path.part, "address").text,
			     display_state(display, path.part).text, display_link(path.part).text);
}

static void display_limit(const char *label, uint64_t iops, uint64_t bytes)
{
	if (iops > 0)
		display_line(label, "%" PRIu64 " requests a second", iops);
	if (bytes > 0)
		display_line(label, "%s a second", size_text(bytes).text);
}

static void display_rules(json_object *export)
{
	json_object *rules = report_part(report_part(export, "settings"), "allow");

	if (!json_object_is_type(rules, json_type_array))
		return;
	if (json_object_array_length(rules) == 0)
		display_line("allow", "every key holder");
	for (size_t i = 0; i < json_object_array_length(rules); i++)
		display_line("allow", "%s",
			     json_object_get_string(json_object_array_get_idx(rules, i)));
}

/* As a config file spells them. The source and the rules have lines of their own. */
static void display_settings(json_object *export)
{
	json_object *settings = report_part(export, "settings"),
		    *limits = report_part(export, "limits");
	char line[2048] = "";

	export_options_for_each(spec,
				~(export_option_named("source") | export_option_named("allow")))
		if (report_has(settings, spec->name) &&
		    strcmp(report_text(settings, spec->name).text, "0") != 0)
			text_append(line, sizeof(line), "%s%s %s", line[0] != '\0' ? ", " : "",
				    spec->name, report_text(settings, spec->name).text);
	if (settings != NULL)
		display_line("settings", "%s", line);
	display_rules(export);
	display_limit("limit", report_number(limits, "iops"),
		      report_number(limits, "bandwidth_bytes"));
	display_limit("client limit", report_number(limits, "client_iops"),
		      report_number(limits, "client_bandwidth_bytes"));
}

static void display_export(const struct display *display, json_object *export)
{
	json_object *move = report_part(export, "move");
	uint64_t delayed_count = report_number(report_part(export, "counters"), "delayed_requests");

	printf("export %s: %s\n", report_text(export, "name").text,
	       display_state(display, export).text);
	display_fields(export, STATUS_EXPORT);
	if (move != NULL)
		display_line("moving to", "%s, %s of %s", report_text(move, "target").text,
			     size_text(report_number(move, "copied_bytes")).text,
			     size_text(report_number(move, "total_bytes")).text);
	display_settings(export);
	if (!report_has(export, "id"))
		return;
	display_line("disk", "%s, %s, %s, cache %s",
		     size_text(report_number(export, "size_bytes")).text,
		     report_flag(export, "read_only") ? "read-only" : "read-write",
		     report_text(export, "data_path").text, report_text(export, "cache").text);
	if (report_number(export, "pinned_bytes") > 0)
		display_line("pinned", "%s", size_text(report_number(export, "pinned_bytes")).text);
	if (report_has(export, "allocated_bytes"))
		display_line("space", "%s allocated, %s free on its file system",
			     size_text(report_number(export, "allocated_bytes")).text,
			     size_text(report_number(export, "free_bytes")).text);
	if (delayed_count > 0)
		display_line("delayed", "%" PRIu64 " requests have waited for a limit",
			     delayed_count);
	report_for_each(session, export, "sessions")
		display_session(display, session.part);
	display_io(display, export, display_earlier_export(display, export));
}

static void display_server(const struct display *display)
{
	printf("server: %s\n", display_state(display, display->report).text);
	report_for_each(listener, display->report, "listeners")
		display_field("listens on", listener.part, "address");
	display_fields(display->report, STATUS_SERVER);
	display_process(display);
	report_for_each(change, display->report, "unsaved_changes")
		display_field("not saved", change.part, "text");
	report_for_each(export, display->report, "exports")
		display_export(display, export.part);
}

static void measure_session(struct metrics *metrics, const struct labels *of_export,
			    json_object *session)
{
	struct labels labels = labels_with(of_export, "session", report_text(session, "id").text);

	labels = labels_with(&labels, "host", report_text(session, "host").text);
	labels = labels_with(&labels, "identity", report_text(session, "identity").text);
	metrics_add_counters(metrics, "session_", &labels, session);
}

static void measure_export(struct metrics *metrics, const struct labels *of_program,
			   json_object *export)
{
	struct labels labels = labels_with(of_program, "export", report_text(export, "name").text);
	unsigned connected_count = 0, away_count = 0;

	report_for_each(session, export, "sessions") {
		connected_count += is_connected(session.part);
		away_count += !is_connected(session.part);
		measure_session(metrics, &labels, session.part);
	}
	metrics_add_fields(metrics, &labels, export, STATUS_EXPORT);
	metrics_add(metrics, "connected_sessions", "Clients connected.", &labels, connected_count);
	metrics_add(metrics, "away_sessions", "Writers cut off, with a lease.", &labels,
		    away_count);
	metrics_add_io(metrics, &labels, export);
}

static void measure_server(struct metrics *metrics, const struct labels *labels,
			   json_object *report)
{
	metrics_add_fields(metrics, labels, report, STATUS_SERVER);
	report_for_each(export, report, "exports")
		measure_export(metrics, labels, export.part);
}

static int check_outlasts_restart(json_object *export, struct error *error)
{
	if (report_text(export, "restart_hazard").text[0] != '\0')
		return error_set(error, -EBUSY, "%s: %s", report_text(export, "name").text,
				 report_text(export, "restart_hazard").text);
	if (report_flag(export, "memory"))
		return error_set(error, -EBUSY,
				 "a restart would erase the memory export '%s'; restart the "
				 "server once its data is no longer needed",
				 report_text(export, "name").text);
	if (report_flag(export, "added")) /* all that release 0.2.0 says of unsaved changes */
		return error_set(
			error, -EBUSY,
			"a restart would drop '%s', which 'add' made; put it in the config "
			"file and reload, or remove it",
			report_text(export, "name").text);
	return 0;
}

static int check_nothing_to_lose(const char *path, uint64_t timeout, struct error *error)
{
	json_object *report;
	int err = control_ask_at(path, request_create("status"), timeout, &report, error);

	report_for_each(change, report, "unsaved_changes")
		if (err == 0)
			err = error_set(error, -EBUSY, "%s", report_text(change.part, "text").text);
	report_for_each(export, report, "exports")
		if (err == 0)
			err = check_outlasts_restart(export.part, error);
	json_object_put(report);
	return err;
}

/* A server that is not running has nothing to lose. One that does not answer may have. */
static int check_restart(const struct control_target *program)
{
	struct socket_paths list;
	struct error error;
	int err = control_find_all(program, &list, &error);

	for (unsigned i = 0; i < list.count && (err == 0 || err == -ENOENT); i++)
		err = check_nothing_to_lose(list.paths[i].text, program->timeout, &error);
	free(list.paths);
	if (err < 0 && err != -ENOENT)
		return command_failed(&error);
	if (command_prints_json())
		command_print_json(json_tokener_parse("{\"safe_to_restart\": true}"));
	return EXIT_OK;
}

static const struct option_spec restart_options[] = {
	{"safe-to-restart", NULL,
	 "print no status; fail if a restart may lose an export or a change", option_switch,
	 .offset = 0},
	{0},
};

static bool is_about(json_object *part, const char *field, const char *name)
{
	return strcmp(report_text(part, field).text, name) == 0;
}

static void keep_items(json_object *report, const char *list, const char *field, const char *name)
{
	json_object *kept = json_object_new_array();

	report_for_each(item, report, list)
		if (is_about(item.part, field, name))
			json_object_array_add(kept, json_object_get(item.part));
	json_object_object_add(report, list, kept);
}

/* The report is then as healthy as that export, as long as the server is serving. */
static bool narrow_to_export(json_object *report, const char *name)
{
	keep_items(report, "exports", "name", name);
	keep_items(report, "unsaved_changes", "export", name);

	json_object *export = report_item(report, "exports", 0);

	if (is_about(report, "state", "serving")) {
		report_put_flag(report, "healthy", report_flag(export, "healthy"));
		report_put_text(report, "reason", report_text(export, "reason").text);
	}
	return export != NULL;
}

static int run_status(const struct command *command, int argc, char **argv)
{
	static const struct status_style style = {display_server, measure_server};
	struct status_settings settings = STATUS_SETTINGS_DEFAULT("server");
	bool asks_about_restart = false;
	const struct option_group groups[] = {{status_options, &settings},
					      {restart_options, &asks_about_restart},
					      {control_target_options, &settings.program},
					      {0}};

	struct operands operands = command_parse(command, argc, argv, groups, 0, 1);

	settings.narrow = narrow_to_export;
	settings.export = operands.count == 1 ? operands.values[0] : NULL;
	return asks_about_restart ? check_restart(&settings.program)
				  : status_run(command, &settings, &style);
}

/* list */

static void print_row(json_object *export, int name_width)
{
	size_t client_count = 0;

	report_for_each(session, export, "sessions")
		client_count += is_connected(session.part);
	printf("%-*s  %-8s %10s  %-6s %7zu  %s\n", name_width, report_text(export, "name").text,
	       report_text(export, "state").text,
	       report_has(export, "id") ? size_text(report_number(export, "size_bytes")).text : "-",
	       report_flag(export, "read_only") ? "ro" : "rw", client_count,
	       report_text(export, "source").text);
}

static void print_list(json_object *report)
{
	size_t width = strlen("NAME");

	report_for_each(export, report, "exports")
		width = max_u64(width, strlen(report_text(export.part, "name").text));
	if (isatty(STDOUT_FILENO))
		printf("%-*s  %-8s %10s  %-6s %7s  %s\n", (int)width, "NAME", "STATE", "SIZE",
		       "ACCESS", "CLIENTS", "SOURCE");
	report_for_each(export, report, "exports")
		print_row(export.part, (int)width);
}

static int run_list(const struct command *command, int argc, char **argv)
{
	struct control_target program = {.role = "server", .timeout = CONTROL_STATUS_TIMEOUT};
	const struct option_group groups[] = {
		JSON_OPTION_GROUP, {control_target_options, &program}, {0}};
	json_object *report;
	struct error error;

	command_parse(command, argc, argv, groups, 0, 0);
	if (control_ask(&program, request_create("status"), &report, &error) < 0)
		return command_failed(&error);
	if (command_prints_json()) {
		json_object *list = json_object_new_object();

		json_object_object_add(list, "exports",
				       json_object_get(report_part(report, "exports")));
		command_print_json(list);
	} else {
		print_list(report);
	}
	json_object_put(report);
	return EXIT_OK;
}

const struct command server_list_command = {
	.name = "list",
	.summary = "Print a line for each export of a running server",
	.examples = "rdma-nbd-server list\n",
	.run = run_list,
};

const struct command server_status_command = {
	.name = "status",
	.operands = "[EXPORT]",
	.summary = "Show running servers; fails unless all are healthy",
	.examples = "rdma-nbd-server status\n"
		    "rdma-nbd-server status vm --watch\n"
		    "rdma-nbd-server status --prometheus > rdma-nbd.prom\n",
	.run = run_status,
};
