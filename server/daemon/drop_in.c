#include "server/daemon/drop_in.h"

#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The text. */

struct composer {
	struct config_files *files;
	const char *text;
	int result;
	struct error *error;
};

/* A config file has no escapes, so it cannot hold every text. */
static void put_line(struct composer *composer, const char *name, const char *value,
		     bool is_heading)
{
	char quote = strchr(value, '"') == NULL ? '"' : '\'';

	if (strchr(value, quote) != NULL || strpbrk(value, is_heading ? "\r\n]" : "\r\n") != NULL)
		composer->result =
			error_set(composer->error, -EINVAL,
				  "a config file cannot hold '%.200s'; avoid line breaks, "
				  "both kinds of quote together, and ] in a name",
				  value);
	composer->text = config_files_format(composer->files,
					     is_heading ? "%s[%s %c%s%c]\n" : "%s%s = %c%s%c\n",
					     composer->text, name, quote, value, quote);
}

static void put_section(struct composer *composer, enum override override,
			const struct export_settings *settings)
{
	unsigned given = export_settings_given(settings);
	struct option_value value;

	put_line(composer, override_headings[override], settings->name, true);
	export_options_for_each(spec, given)
		for (unsigned i = 0; export_option_value(spec, settings, i, &value); i++)
			put_line(composer, spec->name, value.text, false);
}

static int check_alone(const struct config *config, const struct config_export *export,
		       struct error *error)
{
	struct file_path path = config_drop_in_path(config->origin, export->settings.name);

	list_for_each(section, &config->files.sections, struct config_section, node)
		if (strcmp(section->place.file, path.text) == 0 &&
		    strcmp(section->name, export->settings.name) != 0)
			return error_set(
				error, -EEXIST,
				"%.400s has a section that is not this export's; move that "
				"to another file",
				path.text);
	return 0;
}

static bool is_needed(const struct config_export *export)
{
	if (export->definition == NULL)
		return config_export_is_wanted(export);
	return !config_export_is_wanted(export) ||
	       (export_settings_differ(&export->settings, export->definition) &
		~export_option_named("size")) != 0;
}

int drop_in_compose(struct config *config, const struct config_export *export, const char **text,
		    struct error *error)
{
	struct composer composer = {
		&config->files,
		"# Written by rdma-nbd-server, which keeps edits but not comments.\n",
		check_alone(config, export, error),
		error,
	};

	*text = NULL;
	if (!is_needed(export))
		return composer.result;
	put_section(&composer, OVERRIDE_NONE, &export->settings);
	if (export->definition != NULL) {
		composer.text = config_files_format(
			&config->files,
			"%s\n# What the config said when a command overrode it. Later edits there "
			"win.\n",
			composer.text);
		put_section(&composer, export->override ?: OVERRIDE_CHANGED, export->definition);
	}
	*text = composer.text;
	return composer.result;
}

/* The file. */

static int make_directory_of(const char *path)
{
	struct file_path copy;

	text_copy(copy.text, sizeof(copy.text), path);

	const char *directory = dirname(copy.text);

	if (mkdir(directory, 0755) == 0)
		return file_sync_directory(directory);
	return errno == EEXIST ? 0 : -errno;
}

static int write_durably(const char *path, const char *text)
{
	FILE *file = fopen(path, "we");

	if (file == NULL)
		return -errno;

	bool is_written = fputs(text, file) >= 0 && fflush(file) == 0 && fsync(fileno(file)) == 0;
	int err = is_written ? 0 : -errno;

	return fclose(file) != 0 && err == 0 ? -errno : err;
}

static int replace(const char *path, const char *text)
{
	char draft[PATH_MAX + 8]; /* it does not end in .conf, so no start reads it */
	int err = make_directory_of(path);

	text_format(draft, sizeof(draft), "%s.new", path);
	if (err == 0)
		err = write_durably(draft, text);
	if (err == 0 && rename(draft, path) != 0)
		err = -errno;
	if (err < 0)
		unlink(draft);
	return err;
}

int drop_in_write(const char *path, const char *text, struct error *error)
{
	int err = text != NULL ? replace(path, text) : unlink(path) == 0 ? 0 : -errno;

	if (err == 0)
		err = file_sync_directory(path);
	if (err == 0)
		return 0;
	return error_set(error, err,
			 "cannot write %.400s: %s; let the server write to its directory, and "
			 "check for space",
			 path, strerror(-err));
}
