#include "client/device/nbd/tuning.h"

#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"

/* In this order, since the scheduler resets nr_requests, and any new limit resets read_ahead_kb. */
#define SAVED_ATTRIBUTES                                                                           \
	"{scheduler,iosched/*,nr_requests,max_sectors_kb,nomerges,rq_affinity,iostats,add_random," \
	"rotational,wbt_lat_usec,io_timeout,stable_writes,read_ahead_kb}"

struct value {
	char text[128];
};

static struct device_text saved_path(struct device device)
{
	return device_run_path(device, ".tuning");
}

static struct device_text queue_path(struct device device, const char *attribute)
{
	struct device_text path = device_sysfs_path(device, "queue/");

	text_append(path.text, sizeof(path.text), "%s", attribute);
	return path;
}

/* Empty if it cannot be read. Of a list such as "none [bfq]", returns the selected item. */
static struct value read_value(struct device device, const char *attribute)
{
	struct value raw = {""}, value;

	host_read_text(queue_path(device, attribute).text, raw.text, sizeof(raw.text));

	const char *bracket = strchr(raw.text, '[');
	const char *start = bracket != NULL ? bracket + 1 : raw.text;

	text_format(value.text, sizeof(value.text), "%.*s", (int)strcspn(start, "]"), start);
	return value;
}

/* Skips a write that would change nothing, since some writes freeze the queue. */
static void set_value(struct device device, const char *attribute, const char *value)
{
	struct device_text path = queue_path(device, attribute);
	int err = strcmp(read_value(device, attribute).text, value) == 0
			  ? 0
			  : host_write_text(path.text, value);

	if (err < 0)
		log_warning("cannot set %s to '%s': %s; check that /sys is writable", path.text,
			    value, strerror(-err));
}

static void write_values(struct device device, FILE *file)
{
	struct device_text directory = queue_path(device, "");
	char pattern[sizeof(directory) + sizeof(SAVED_ATTRIBUTES)];
	glob_t paths;

	text_format(pattern, sizeof(pattern), "%s" SAVED_ATTRIBUTES, directory.text);
	if (glob(pattern, GLOB_BRACE, NULL, &paths) != 0)
		return;
	for (size_t i = 0; i < paths.gl_pathc; i++) {
		const char *attribute = paths.gl_pathv[i] + strlen(directory.text);
		struct value value = read_value(device, attribute);

		if (value.text[0] != '\0')
			(void)fprintf(file, "%s %s\n", attribute, value.text);
	}
	globfree(&paths);
}

void nbd_tuning_save(struct device device)
{
	FILE *file = fopen(saved_path(device).text, "we");

	if (file != NULL)
		write_values(device, file);
	if (file == NULL || fclose(file) != 0)
		log_warning(
			"cannot write %s (%s), so any tuning of %s will outlast a detach; check "
			"that /run has space",
			saved_path(device).text, strerror(errno), device_path(device).text);
}

bool nbd_tuning_is_saved(struct device device)
{
	return access(saved_path(device).text, F_OK) == 0;
}

/* The kernel takes only a multiple of the granularity, as it does for each discard. */
static void lift_discard_limit(struct device device)
{
	uint64_t most = device_attribute(device, "queue/discard_max_hw_bytes");
	uint64_t granularity = device_attribute(device, "queue/discard_granularity");
	struct value value;

	if (device_attribute(device, "queue/discard_max_bytes") == most)
		return;
	text_format(value.text, sizeof(value.text), "%" PRIu64, round_down(most, granularity ?: 1));
	set_value(device, "discard_max_bytes", value.text);
}

/* A leftover "write through" would make the kernel drop the flushes of the device's next user. */
static void clear_overrides(struct device device)
{
	set_value(device, "write_cache", "write back");
	lift_discard_limit(device);
}

void nbd_tuning_restore(struct device device)
{
	FILE *file = fopen(saved_path(device).text, "re");
	struct value attribute, value;

	if (file == NULL)
		return;
	clear_overrides(device);
	while (fscanf(file, "%127s %127[^\n]", attribute.text, value.text) == 2)
		set_value(device, attribute.text, value.text);
	(void)fclose(file);
	unlink(saved_path(device).text);
}

void nbd_tuning_apply(struct device device, const struct volume *volume)
{
	clear_overrides(device);
	/* Linux 6.1 ignores the export's flag, and 6.12 never clears that of an earlier export. */
	set_value(device, "rotational", volume->is_rotational ? "1" : "0");
}

void nbd_tuning_shorten_discards(struct device device)
{
	set_value(device, "discard_max_bytes", "268435456");
}
