#include "server/admin/drop_in.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/report.h"

#define PLAIN_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

static void choose_path(struct drop_in *drop_in)
{
	const char *name = drop_in->export_name;
	bool is_plain = strlen(name) <= 128 && name[strspn(name, PLAIN_CHARACTERS)] == '\0';
	struct id hash = id_of_text(name);

	text_format(drop_in->path, sizeof(drop_in->path), "%s.d/export-%s.conf",
		    drop_in->origin->path, is_plain ? name : id_text(&hash).text);
}

/* It does not end in .conf, so no reload reads it. */
static struct file_path staging_path(const struct drop_in *drop_in)
{
	struct file_path path;

	text_format(path.text, sizeof(path.text), "%s.new", drop_in->path);
	return path;
}

/* Checking against the present config. */

/* Sets `own` to the export's section, or to NULL if there is none. */
static int find_own_section(const struct drop_in *drop_in, const struct config *config,
			    const struct config_section **own, struct error *error)
{
	*own = NULL;
	list_for_each(section, &config->files.sections, struct config_section, node) {
		bool is_in_file = strcmp(section->place.file, drop_in->path) == 0;
		bool is_export = strcmp(section->kind, "export") == 0 &&
				 strcmp(section->name, drop_in->export_name) == 0;

		if (is_export && !is_in_file)
			return error_set(error, -EEXIST,
					 "'%s' is defined at %s:%u, which --save does not own; "
					 "edit that and reload",
					 drop_in->export_name, section->place.file,
					 section->place.line);
		if (is_in_file && !is_export)
			return error_set(error, -EEXIST,
					 "%s has a section that is not this export's; move that to "
					 "another file",
					 drop_in->path);
		if (is_export)
			*own = section;
	}
	if (*own == NULL && drop_in->change == DROP_IN_UPDATE)
		return error_set(error, -ENOENT,
				 "'%s' is in no config file; repeat its 'add' with --save first",
				 drop_in->export_name);
	return 0;
}

/* The config may list exports that are not running, and the next start must not fail on them. */
static int check_fits(const struct config *config, const struct export_settings *export,
		      struct error *error)
{
	const struct export_settings *old = config_find_export(config, export->name);

	if (old == NULL && config->export_count == DAEMON_EXPORTS_MAX)
		return error_set(error, -E2BIG, "the config has %d exports; run a second server",
				 DAEMON_EXPORTS_MAX);
	for (unsigned i = 0; i < config->export_count && export->backend.id != NULL; i++) {
		const struct export_settings *other = &config->exports[i];

		if (other != old && other->backend.id != NULL &&
		    strcmp(other->backend.id, export->backend.id) == 0)
			return error_set(error, -EEXIST,
					 "'%s' in the config has the same --id; remove it, or "
					 "choose another",
					 other->name);
	}
	return 0;
}

/* The new text. */

static const char *option_part(json_object *option, const char *name)
{
	const char *text = json_object_get_string(report_part(option, name));

	return text != NULL ? text : "";
}

static bool is_replaced(const struct drop_in *drop_in, const char *name)
{
	report_for_each(option, drop_in->request, "options")
		if (strcmp(option_part(option.part, "name"), name) == 0)
			return true;
	return strcmp(name, "allow") == 0 && report_flag(drop_in->request, "allow_all");
}

/* A config file has no escapes, so it cannot hold every text. */
static int put_line(FILE *text, const char *name, const char *value, struct error *error)
{
	bool is_heading = name == NULL;
	char quote = strchr(value, '"') == NULL ? '"' : '\'';

	if (strchr(value, quote) != NULL || strpbrk(value, is_heading ? "\r\n]" : "\r\n") != NULL)
		return error_set(error, -EINVAL,
				 "a config file cannot hold '%.200s'; avoid line breaks, both "
				 "kinds of quote "
				 "together, and ] in a name",
				 value);
	if (is_heading)
		(void)fprintf(text, "[export %c%s%c]\n", quote, value, quote);
	else
		(void)fprintf(text, "%s = %c%s%c\n", name, quote, value, quote);
	return 0;
}

static int compose(const struct drop_in *drop_in, const struct config_section *old, FILE *text,
		   struct error *error)
{
	(void)fputs("# Written by rdma-nbd-server's --save, which keeps edits but not comments.\n",
		    text);

	int err = put_line(text, NULL, drop_in->export_name, error);

	if (drop_in->change == DROP_IN_UPDATE && old != NULL) {
		list_for_each(entry, &old->entries, struct config_entry, node)
			if (err == 0 && !is_replaced(drop_in, entry->name))
				err = put_line(text, entry->name, entry->value, error);
	} else if (err == 0) {
		err = put_line(text, "source", option_part(drop_in->request, "source"), error);
	}
	/* `add` itself creates the image. With no size, one that goes missing is never made anew.
	 */
	report_for_each(option, drop_in->request, "options")
		if (err == 0 && strcmp(option_part(option.part, "name"), "size") != 0)
			err = put_line(text, option_part(option.part, "name"),
				       option_part(option.part, "value"), error);
	return err;
}

/* Writing. */

static int explain_write_failure(const char *path, int err, struct error *error)
{
	return error_set(error, err,
			 "cannot write %.400s: %s; let the server write to its directory, and "
			 "check for space",
			 path, strerror(-err));
}

static int make_directory(const struct drop_in *drop_in)
{
	struct file_path directory;

	text_format(directory.text, sizeof(directory.text), "%s.d", drop_in->origin->path);
	if (mkdir(directory.text, 0755) == 0)
		return file_sync_directory(directory.text);
	return errno == EEXIST ? 0 : -errno;
}

static int write_durably(const char *path, const char *text)
{
	FILE *file = fopen(path, "we");

	if (file == NULL)
		return -errno;

	int err = fputs(text, file) >= 0 && fflush(file) == 0 && fsync(fileno(file)) == 0 ? 0
											  : -errno;

	return fclose(file) != 0 && err == 0 ? -errno : err;
}

static int write_staged(const struct drop_in *drop_in, const char *text, struct error *error)
{
	int err = make_directory(drop_in);

	if (err == 0)
		err = write_durably(staging_path(drop_in).text, text);
	if (err == 0)
		return 0;
	drop_in_abort(drop_in);
	return explain_write_failure(drop_in->path, err, error);
}

/* The text is read back as a start would read it, before any of it is written. */
static int stage_text(struct drop_in *drop_in, const struct config *config,
		      const struct config_section *old, struct error *error)
{
	char *text = NULL;
	size_t size = 0;
	FILE *stream = open_memstream(&text, &size);

	if (stream == NULL)
		return explain_write_failure(drop_in->path, -errno, error);

	int err = compose(drop_in, old, stream, error);

	if (fclose(stream) != 0 && err == 0)
		err = explain_write_failure(drop_in->path, -errno, error);
	drop_in->staged = config_create(drop_in->origin);
	if (err == 0)
		err = config_files_parse(&drop_in->staged->files, drop_in->path, text, size, error);
	if (err == 0)
		err = config_interpret(drop_in->staged, error);
	if (err == 0)
		err = check_fits(config, &drop_in->staged->exports[0], error);
	if (err == 0)
		err = write_staged(drop_in, text, error);
	free(text);
	return err;
}

int drop_in_stage(struct drop_in *drop_in, struct error *error)
{
	struct config *config = config_create(drop_in->origin);
	const struct config_section *old = NULL;
	int err = config_load(config, error);

	choose_path(drop_in);
	if (err == 0)
		err = find_own_section(drop_in, config, &old, error);
	drop_in->existed = old != NULL;
	if (err == 0 && drop_in->change != DROP_IN_REMOVE)
		err = stage_text(drop_in, config, old, error);
	else if (err == 0 && old != NULL)
		err = write_staged(drop_in, "",
				   error); /* only to see that the directory is writable */
	config_destroy(config);
	return err < 0 ? error_prefix(error, err, "cannot save, so nothing is changed") : 0;
}

int drop_in_commit(const struct drop_in *drop_in, struct error *error)
{
	bool is_removal = drop_in->change == DROP_IN_REMOVE;
	int result = is_removal ? unlink(drop_in->path)
				: rename(staging_path(drop_in).text, drop_in->path);
	int err = result == 0 ? 0 : -errno;

	drop_in_abort(drop_in);
	if (is_removal && err == -ENOENT)
		return 0;
	if (err == 0)
		err = file_sync_directory(drop_in->path);
	return err < 0 ? explain_write_failure(drop_in->path, err, error) : 0;
}

void drop_in_abort(const struct drop_in *drop_in)
{
	unlink(staging_path(drop_in).text);
}
