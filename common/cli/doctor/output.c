#include "common/cli/doctor/output.h"

#include <json.h>
#include <stdio.h>

#include "common/cli/options.h"

static const char *const severity_names[] = {
	[SEVERITY_OK] = "ok",
	[SEVERITY_NOTE] = "note",
	[SEVERITY_WARNING] = "warning",
	[SEVERITY_FAILURE] = "failure",
};

static void keep(struct doctor_output *output, const char *severity, const char *topic,
		 const char *text)
{
	struct json_object *entry = json_object_new_object();

	json_object_object_add(entry, "verdict", json_object_new_string(severity));
	json_object_object_add(entry, "topic", json_object_new_string(topic));
	json_object_object_add(entry, "text", json_object_new_string(text));
	if (output->list == NULL)
		output->list = json_object_new_array();
	json_object_array_add(output->list, entry);
}

static void add(struct findings *findings, enum severity severity, const char *topic,
		const char *text)
{
	struct doctor_output *output = container_of(findings, struct doctor_output, findings);

	if (output->as_json) {
		keep(output, severity_names[severity], topic, text);
		return;
	}
	printf("%-8s %-10s %s\n", severity_names[severity], topic, text);
	fflush(stdout);
}

struct doctor_output doctor_output_empty(void)
{
	return (struct doctor_output){.findings.add = add};
}

int doctor_output_finish(struct doctor_output *output)
{
	if (output->as_json) {
		struct json_object *report = json_object_new_object();

		json_object_object_add(report, "ok",
				       json_object_new_boolean(!output->findings.has_failure));
		json_object_object_add(report, "findings", output->list);
		puts(json_object_to_json_string_ext(
			report, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_NOSLASHESCAPE));
		json_object_put(report);
		output->list = NULL;
	}
	return output->findings.has_failure ? EXIT_FAILED : EXIT_OK;
}
