#include "common/cli/doctor/doctor.h"

#include <json.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "common/base/host.h"
#include "common/base/quantity.h"
#include "common/base/util.h"
#include "common/cli/options.h"
#include "common/loop/driver.h"

/* How the checks of `doctor` tell what they have found. */

void add_result(struct check_results *results, enum severity severity, const char *topic,
		const char *format, ...)
{
	char raw[1024], text[2048];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(raw, sizeof(raw), format, arguments);
	va_end(arguments);
	text_escape(text, sizeof(text), raw); /* it may quote a server */

	results->has_failure |= severity == SEVERITY_FAILURE;
	results->add(results, severity, topic, text);
}

/* Prints what `doctor` finds: as it goes, or as one JSON document at the end. */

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

static void add(struct check_results *results, enum severity severity, const char *topic,
		const char *text)
{
	struct doctor_output *output = container_of(results, struct doctor_output, results);

	if (output->as_json) {
		keep(output, severity_names[severity], topic, text);
		return;
	}
	printf("%-8s %-10s %s\n", severity_names[severity], topic, text);
	fflush(stdout);
}

struct doctor_output doctor_output_empty(void)
{
	return (struct doctor_output){.results.add = add};
}

int doctor_output_finish(struct doctor_output *output)
{
	if (output->as_json) {
		struct json_object *report = json_object_new_object();

		json_object_object_add(report, "ok",
				       json_object_new_boolean(!output->results.has_failure));
		json_object_object_add(report, "findings", output->list);
		puts(json_object_to_json_string_ext(
			report, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_NOSLASHESCAPE));
		json_object_put(report);
		output->list = NULL;
	}
	return output->results.has_failure ? EXIT_FAILED : EXIT_OK;
}

/* The checks of `doctor` that need no RDMA library. */

/* Below this limit, buffers must shrink, or only a few clients fit. */
#define MEMLOCK_AMPLE (256 * MIB)

void check_memlock(struct check_results *results)
{
	uint64_t limit = host_memlock_limit();

	if (limit == UINT64_MAX)
		add_result(results, SEVERITY_OK, "memlock", "no limit");
	else if (limit >= MEMLOCK_AMPLE)
		add_result(results, SEVERITY_OK, "memlock",
			   "%s, which buffers and one-sided exports share", size_text(limit).text);
	else
		add_result(results, SEVERITY_WARNING, "memlock",
			   "the limit of %s leaves room only for small buffers and few "
			   "connections; " MEMLOCK_ADVICE,
			   size_text(limit).text);
}

void check_io_uring(struct check_results *results)
{
	struct loop *loop;
	int err = uring_loop_create(&loop);

	if (err < 0) {
		add_result(
			results, SEVERITY_WARNING, "io_uring",
			"not available (%s), so the slower epoll and threads are used; check for "
			"Linux 5.18 or later, kernel.io_uring_disabled and the seccomp profile",
			strerror(-err));
		return;
	}
	loop_destroy(loop);
	add_result(results, SEVERITY_OK, "io_uring", "available");
}

static bool module_is_installed(const char *module)
{
	char path[PATH_MAX], file_name[64];
	struct utsname system;
	bool is_listed = false;
	char *line = NULL;
	size_t size = 0;

	uname(&system);
	text_format(path, sizeof(path), "/lib/modules/%s/modules.dep", system.release);
	text_format(file_name, sizeof(file_name), "/%s.ko", module);

	FILE *list = fopen(path, "re");

	if (list == NULL)
		return false;
	while (!is_listed && getline(&line, &size, list) > 0)
		is_listed = strstr(line, file_name) != NULL;
	free(line);
	fclose(list);
	return is_listed;
}

static void check_driver(struct check_results *results, const char *topic, const char *module,
			 const char *sysfs_path)
{
	if (access(sysfs_path, F_OK) == 0)
		add_result(results, SEVERITY_OK, topic, "the driver is loaded");
	else if (module_is_installed(module))
		add_result(results, SEVERITY_NOTE, topic,
			   "the driver is not loaded; for a block device, run 'modprobe %s'",
			   module);
	else
		add_result(results, SEVERITY_NOTE, topic,
			   "no module %s is installed for this kernel, so it cannot make a block "
			   "device this way; 'serve' works without it",
			   module);
}

void check_block_drivers(struct check_results *results)
{
	check_driver(results, "nbd", "nbd", "/sys/module/nbd");
	check_driver(results, "ublk", "ublk_drv", "/sys/class/misc/ublk-control");
}
