/* `status`: how running clients are doing. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/cmd/commands.h"
#include "client/device/lockfile.h"
#include "client/device/names.h"
#include "common/base/quantity.h"
#include "common/cli/status.h"

static bool is_up(json_object *path)
{
	return strcmp(report_text(path, "state").text, "up") == 0;
}

static void display_timeout(json_object *report)
{
	uint64_t timeout = report_duration(report, "reconnect_timeout_seconds");
	uint64_t left = report_duration(report, "reconnect_left_seconds");

	if (left != FOREVER)
		display_line("reconnect", "%s left of %s, then I/O fails", duration_text(left).text,
			     duration_text(timeout).text);
	else
		display_line("reconnect", "time-out %s", duration_text(timeout).text);
}

static void display_disk(json_object *report)
{
	uint64_t export_size = report_number(report, "size_bytes");
	uint64_t size = report_has(report, "device_size_bytes")
				? report_number(report, "device_size_bytes")
				: export_size;
	char details[96] = "";

	if (size != export_size)
		text_format(details, sizeof(details), " of the export's %s",
			    size_text(export_size).text);
	if (report_number(report, "sector_bytes") > SECTOR_BYTES)
		text_append(details, sizeof(details), ", %" PRIu64 "-byte sectors",
			    report_number(report, "sector_bytes"));
	display_line("disk", "%s%s, %s%s", size_text(size).text, details,
		     report_flag(report, "read_only") ? "read-only" : "read-write",
		     report_flag(report, "unflushed") ? ", with unflushed writes" : "");
}

static void display_dead(json_object *report)
{
	printf("%s: dead: %s\n", report_text(report, "device").text,
	       report_text(report, "reason").text);
	display_field("name", report, "name");
	display_line("disk", "%s", size_text(report_number(report, "device_size_bytes")).text);
}

static void display_running(const struct display *display)
{
	json_object *report = display->report;

	printf("%s: %s\n",
	       report_has(report, "export") ? report_text(report, "export").text : "client",
	       display_state(display, report).text);
	display_fields(report, STATUS_CLIENT);
	report_for_each(item, report, "nbd_devices")
		display_field("device", item.part, "device");
	if (report_has(report, "export_id"))
		display_disk(report);
	report_for_each(path, report, "paths")
		display_line("path", "%s %s%s%s", report_text(path.part, "address").text,
			     display_state(display, path.part).text, is_up(path.part) ? ", " : "",
			     is_up(path.part) ? display_link(path.part).text : "");
	display_timeout(report);
	display_io(display, report, display->earlier);
	display_process(display);
}

static void display_client(const struct display *display)
{
	if (strcmp(report_text(display->report, "state").text, "dead") == 0)
		display_dead(display->report);
	else
		display_running(display);
}

static void measure_client(struct metrics *metrics, const struct labels *of_program,
			   json_object *report)
{
	struct labels labels =
		labels_with(of_program, "export", report_text(report, "export").text);

	if (report_has(report, "device"))
		labels = labels_with(&labels, "device", report_text(report, "device").text);
	metrics_add_fields(metrics, &labels, report, STATUS_CLIENT);
	report_for_each(path, report, "paths") {
		char index[24];

		text_format(index, sizeof(index), "%zu", path.index);

		struct labels of_path = labels_with(&labels, "path", index);

		of_path = labels_with(&of_path, "address", report_text(path.part, "address").text);
		metrics_add(metrics, "path_up", "1 if the path is up.", &of_path, is_up(path.part));
	}
	metrics_add_io(metrics, &labels, report);
}

static json_object *report_orphan(const struct orphan *orphan)
{
	static const char *const unknown[] = {"version", "pid", "control", "since", "export"};
	json_object *report = report_create("client");

	json_object_object_del(report, "pinned_bytes");
	for (size_t i = 0; i < ARRAY_LENGTH(unknown); i++)
		report_put_text(report, unknown[i], NULL);
	report_put_flag(report, "healthy", false);
	report_put_text(report, "state", "dead");
	report_put_text(report, "reason", orphan->advice.text);
	report_put_text(report, "device", device_path(orphan->device).text);
	report_put_text(report, "name", orphan->name.text);
	state_json_put_id(report, "export_id", &orphan->export);
	state_json_put_number(report, "device_size_bytes", orphan->size);
	report_add_list(report, "paths");
	return report;
}

static bool is_selected(const struct orphan *orphan, const char *selector)
{
	struct device device;
	struct error ignored;

	if (selector == NULL || strcmp(selector, orphan->name.text) == 0)
		return true;
	return device_parse(selector, &device, &ignored) == 0 &&
	       device_equal(device, orphan->device);
}

static json_object *find_dead(const char *selector)
{
	json_object *reports = json_object_new_array();
	struct orphan *orphans;
	size_t count = orphans_find(&orphans);

	for (size_t i = 0; i < count; i++)
		if (is_selected(&orphans[i], selector))
			json_object_array_add(reports, report_orphan(&orphans[i]));
	free(orphans);
	return reports;
}

static int run_status(const struct command *command, int argc, char **argv)
{
	static const struct status_style style = {display_client, measure_client};
	struct status_settings settings = STATUS_SETTINGS_DEFAULT("client");
	const struct option_group groups[] = {
		{status_options, &settings}, {control_target_options, &settings.program}, {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 0, 1);

	settings.program.selector = operands.count > 0 ? operands.values[0] : NULL;
	settings.find_dead = find_dead;
	return status_run(command, &settings, &style);
}

const struct command client_status_command = {
	.name = "status",
	.operands = "[DEVICE|SOCKET|EXPORT|PID]",
	.summary = "Show clients, and devices that have lost theirs; fails unless all are healthy",
	.examples = "rdma-nbd-client status\n"
		    "rdma-nbd-client status /dev/nbd0 --watch\n"
		    "rdma-nbd-client status --json\n",
	.run = run_status,
};
