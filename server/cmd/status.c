/* `status`: how running servers are doing. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/quantity.h"
#include "common/cli/status/status.h"
#include "server/cmd/commands.h"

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
	display_field("  identity", session, "identity");
	if (!is_connected(session))
		display_line("  lease left", "%s",
			     duration_text(report_duration(session, "lease_left_seconds")).text);
	display_traffic(report_part(session, "counters"));
	report_for_each(path, session, "paths")
		display_line("  path", "%s %s, %s", report_text(path.part, "address").text,
			     display_state(display, path.part).text, display_link(path.part).text);
}

static json_object *find_earlier(const struct display *display, json_object *export)
{
	report_for_each(earlier, display->earlier, "exports")
		if (json_object_equal(report_part(earlier.part, "name"),
				      report_part(export, "name")))
			return earlier.part;
	return NULL;
}

static void display_limit(const char *label, uint64_t iops, uint64_t bytes)
{
	if (iops > 0)
		display_line(label, "%" PRIu64 " requests a second", iops);
	if (bytes > 0)
		display_line(label, "%s a second", size_text(bytes).text);
}

static void display_export(const struct display *display, json_object *export)
{
	json_object *limits = report_part(export, "limits");

	printf("export %s: %s\n", report_text(export, "name").text,
	       display_state(display, export).text);
	display_field("source", export, "source");
	if (!report_has(export, "id"))
		return;
	display_field("id", export, "id");
	display_line("disk", "%s, %s, %s, cache %s",
		     size_text(report_number(export, "size_bytes")).text,
		     report_flag(export, "read_only") ? "read-only" : "read-write",
		     report_text(export, "data_path").text, report_text(export, "cache").text);
	display_field("staged since", export, "staged_reason");
	if (report_number(export, "pinned_bytes") > 0)
		display_line("pinned", "%s", size_text(report_number(export, "pinned_bytes")).text);
	if (report_has(export, "allocated_bytes"))
		display_line("space", "%s allocated, %s free on its file system",
			     size_text(report_number(export, "allocated_bytes")).text,
			     size_text(report_number(export, "free_bytes")).text);
	if (report_number(export, "writers") > 1)
		display_field("most writers", export, "writers");
	display_limit("limit", report_number(limits, "iops"),
		      report_number(limits, "bandwidth_bytes"));
	display_limit("client limit", report_number(limits, "client_iops"),
		      report_number(limits, "client_bandwidth_bytes"));
	report_for_each(session, export, "sessions")
		display_session(display, session.part);
	display_io(display, export, find_earlier(display, export));
}

static void display_server(const struct display *display)
{
	printf("server: %s\n", display_state(display, display->report).text);
	report_for_each(listener, display->report, "listeners")
		display_field("listens on", listener.part, "address");
	display_field("config", display->report, "config");
	display_process(display);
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

static void measure_space(struct metrics *metrics, const struct labels *labels, json_object *export)
{
	if (!report_has(export, "allocated_bytes"))
		return;
	metrics_add(metrics, "allocated_bytes", "Space that the export's file takes.", labels,
		    report_real(export, "allocated_bytes"));
	metrics_add(metrics, "free_bytes", "Free space on the export's file system.", labels,
		    report_real(export, "free_bytes"));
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
	metrics_add(metrics, "export_healthy", "1 if all is well with the export.", &labels,
		    report_flag(export, "healthy"));
	metrics_add(metrics, "size_bytes", "Size of the export.", &labels,
		    report_real(export, "size_bytes"));
	metrics_add(metrics, "export_pinned_bytes", "How much of the export is pinned.", &labels,
		    report_real(export, "pinned_bytes"));
	metrics_add(metrics, "connected_sessions", "Clients connected.", &labels, connected_count);
	metrics_add(metrics, "away_sessions", "Writers cut off, with a lease.", &labels,
		    away_count);
	measure_space(metrics, &labels, export);
	metrics_add_io(metrics, &labels, export);
}

static void measure_server(struct metrics *metrics, const struct labels *labels,
			   json_object *report)
{
	metrics_add(metrics, "buffer_bytes", "Memory in clients' buffers.", labels,
		    report_real(report, "buffer_bytes"));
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
	if (report_flag(export, "added"))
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
	int err = caller_ask_at(path, request_create("status"), timeout, &report, error);

	report_for_each(export, report, "exports")
		if (err == 0)
			err = check_outlasts_restart(export.part, error);
	json_object_put(report);
	return err;
}

/* A server that is not running has nothing to lose. One that does not answer may have. */
static int check_restart(const struct caller *caller)
{
	struct socket_paths list;
	struct error error;
	int err = caller_find_all(caller, &list, &error);

	for (unsigned i = 0; i < list.count && (err == 0 || err == -ENOENT); i++)
		err = check_nothing_to_lose(list.paths[i].text, caller->timeout, &error);
	free(list.paths);
	return err == 0 || err == -ENOENT ? EXIT_OK : command_failed(&error);
}

static const struct option_spec restart_options[] = {
	{"safe-to-restart", NULL, "print no status; fail if a restart may lose an export",
	 option_switch, .offset = 0},
	{0},
};

static int run_status(const struct command *command, int argc, char **argv)
{
	static const struct status_style style = {display_server, measure_server};
	struct status_settings settings = STATUS_SETTINGS_DEFAULT("server");
	bool asks_about_restart = false;
	const struct option_group groups[] = {{status_options, &settings},
					      {restart_options, &asks_about_restart},
					      {caller_options, &settings.caller},
					      {0}};

	command_parse(command, argc, argv, groups, 0, 0);
	return asks_about_restart ? check_restart(&settings.caller)
				  : status_run(command, &settings, &style);
}

const struct command server_status_command = {
	.name = "status",
	.summary = "Show running servers; fails unless all are healthy",
	.examples = "rdma-nbd-server status\n"
		    "rdma-nbd-server status --watch\n"
		    "rdma-nbd-server status --prometheus > rdma-nbd.prom\n",
	.run = run_status,
};
