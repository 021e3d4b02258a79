#include "common/cli/doctor/findings.h"

#include <json.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/base/log.h"
#include "common/cli/options.h"

static const char *const verdict_names[] = {
	[SEVERITY_OK] = "ok",
	[SEVERITY_NOTE] = "note",
	[SEVERITY_WARNING] = "warning",
	[SEVERITY_FAILURE] = "failure",
};

static void keep(struct findings *findings, const char *severity, const char *topic,
		 const char *text)
{
	struct json_object *entry = json_object_new_object();

	json_object_object_add(entry, "verdict", json_object_new_string(severity));
	json_object_object_add(entry, "topic", json_object_new_string(topic));
	json_object_object_add(entry, "text", json_object_new_string(text));
	if (findings->list == NULL)
		findings->list = json_object_new_array();
	json_object_array_add(findings->list, entry);
}

void finding(struct findings *findings, enum severity severity, const char *topic,
	     const char *format, ...)
{
	char raw[1024], text[2048];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(raw, sizeof(raw), format, arguments);
	va_end(arguments);
	text_escape(text, sizeof(text), raw); /* it may quote a server */

	findings->has_failure |= severity == SEVERITY_FAILURE;
	if (findings->as_json) {
		keep(findings, verdict_names[severity], topic, text);
		return;
	}
	printf("%-8s %-10s %s\n", verdict_names[severity], topic, text);
	fflush(stdout);
}

int findings_finish(struct findings *findings)
{
	if (findings->as_json) {
		struct json_object *report = json_object_new_object();

		json_object_object_add(report, "ok",
				       json_object_new_boolean(!findings->has_failure));
		json_object_object_add(report, "findings", findings->list);
		puts(json_object_to_json_string_ext(
			report, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_NOSLASHESCAPE));
		json_object_put(report);
		findings->list = NULL;
	}
	return findings->has_failure ? EXIT_FAILED : EXIT_OK;
}
