#include "server/daemon/config.h"

#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PLAIN_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

static const char *const override_headings[OVERRIDE_COUNT] = {"export", "changed", "replaced",
							      "removed"};

struct config *config_create(const struct config_origin *origin)
{
	struct config *config = allocate(sizeof(*config));

	config->origin = origin;
	config->settings = origin->settings;
	config_files_init(&config->files);
	list_init(&config->exports);
	return config;
}

void config_destroy(struct config *config)
{
	if (config != NULL)
		config_files_free(&config->files);
	free(config);
}

struct config_export *config_find_export(const struct config *config, const char *name)
{
	config_for_each_export(export, config)
		if (strcmp(export->settings.name, name) == 0)
			return export;
	return NULL;
}

struct file_path config_drop_in_path(const struct config_origin *origin, const char *export_name)
{
	size_t plain_length = strspn(export_name, PLAIN_CHARACTERS);
	bool is_plain = plain_length <= 128 && export_name[plain_length] == '\0';
	struct id hash = id_of_text(export_name);
	struct file_path path;

	text_format(path.text, sizeof(path.text), "%s.d/export-%s.conf", origin->path,
		    is_plain ? export_name : id_text(&hash).text);
	return path;
}

/* Checking. */

static int refuse_too_many(struct error *error)
{
	return error_set(error, -E2BIG, "there are more than %d exports; run a second server",
			 DAEMON_EXPORTS_MAX);
}

static int check_id(const struct config *config, const struct export_settings *settings,
		    struct error *error)
{
	struct id id = export_id_of_text(settings->id);

	config_for_each_export(other, config)
		if (id_equal(&other->id, &id) && strcmp(other->settings.name, settings->name) != 0)
			return error_set(
				error, -EEXIST,
				"'%s' and '%s' have the same --id; use it for one export only",
				other->settings.name, settings->name);
	return 0;
}

int config_check_export(const struct config *config, const struct export_settings *settings,
			struct error *error)
{
	int err = settings->id[0] != '\0' ? check_id(config, settings, error) : 0;

	return err < 0 ? err : daemon_settings_check_export(&config->settings, settings, error);
}

int config_check_room(const struct config *config, struct error *error)
{
	return config->wanted_count < DAEMON_EXPORTS_MAX ? 0 : refuse_too_many(error);
}

/* Each is checked against the earlier ones, whose ids are known by then. */
static int admit(struct config *config, struct config_export *export, struct error *error)
{
	if (!config_export_is_wanted(export))
		return 0;

	int err = config_check_room(config, error);

	config->wanted_count++;
	if (export->settings.id[0] != '\0')
		export->id = export_id_of_text(export->settings.id);
	return err < 0 ? err : config_check_export(config, &export->settings, error);
}

static struct config_export *append_export(struct config *config, const char *name)
{
	struct config_export *export = config_files_allocate(&config->files, sizeof(*export));

	export_settings_init(&export->settings, name);
	list_append(&config->exports, &export->node);
	config->export_count++;
	return export;
}

int config_add_export(struct config *config, const struct export_settings *settings,
		      struct error *error)
{
	if (config_find_export(config, settings->name) != NULL)
		return error_set(error, -EINVAL,
				 "two exports are named '%s'; name each one, as NAME=SOURCE",
				 settings->name);

	struct config_export *export = append_export(config, settings->name);

	export->settings = *settings;
	return admit(config, export, error);
}

/* Sections. */

/* The likeliest cause is a heading that is missing, or in the wrong place. */
static int check_placement(const struct config_section *section, const struct option_spec *foreign,
			   const char *heading, struct error *error)
{
	list_for_each(entry, &section->entries, struct config_entry, node) {
		for (const struct option_spec *spec = foreign; spec->name != NULL; spec++) {
			if (strcmp(spec->name, entry->name) == 0) {
				error_set(error, -EINVAL,
					  "%s does not belong in this section; put it under %s",
					  entry->name, heading);
				return config_blame(&entry->place, error);
			}
		}
	}
	return 0;
}

static int take_server(struct config *config, const struct config_section *section,
		       struct error *error)
{
	const struct option_group groups[] = {DAEMON_OPTION_GROUPS(&config->settings), {0}};
	int err = check_placement(section, export_options, "[export NAME]", error);

	if (err == 0)
		err = config_apply(&config->files, section, groups, &config->origin->flags, error);
	if (err == 0 && security_check(&config->settings.security, error) < 0)
		err = config_blame(&section->place, error);
	return err;
}

static int read_settings(struct config *config, const struct config_section *section,
			 struct export_settings *settings, struct error *error)
{
	const struct option_group groups[] = {{export_options, settings}, {0}};
	const struct option_group foreign[] = {DAEMON_OPTION_GROUPS(&config->settings)};
	int err = 0;

	export_settings_init(settings, section->name);
	for (size_t i = 0; i < ARRAY_LENGTH(foreign) && err == 0; i++)
		err = check_placement(section, foreign[i].specs, "[server]", error);
	if (err == 0)
		err = config_apply(&config->files, section, groups, NULL, error);
	if (err < 0 || settings->source[0] != '\0')
		return err;
	error_set(error, -EINVAL, "export '%s' has no source; add source = PATH", section->name);
	return config_blame(&section->place, error);
}

static int refuse_twin(const struct config_export *twin, const struct config_place *place,
		       struct error *error)
{
	error_set(error, -EEXIST, "export '%s' is at %s:%u too; rename or remove one",
		  twin->settings.name, twin->place.file, twin->place.line);
	return config_blame(place, error);
}

static bool is_in_own_drop_in(const struct config *config, const struct config_section *section)
{
	return strcmp(section->place.file,
		      config_drop_in_path(config->origin, section->name).text) == 0;
}

static int check_heading(const struct config *config, const struct config_section *section,
			 struct error *error)
{
	if (config->export_count > CONFIG_EXPORTS_MAX)
		return refuse_too_many(error);
	if (export_name_check(section->name, error) < 0)
		return error_set(error, -EINVAL,
				 "'%.64s' cannot name an export; write [export NAME], with 1 to %d "
				 "bytes of printable UTF-8",
				 section->name, EXPORT_NAME_BYTES - 1);
	return 0;
}

static int take_export(struct config *config, const struct config_section *section,
		       enum override override, struct error *error)
{
	if (check_heading(config, section, error) < 0)
		return config_blame(&section->place, error);

	struct config_export *export =
		config_find_export(config, section->name) ?: append_export(config, section->name);
	struct export_settings **slot = &export->overridden;

	if (override == OVERRIDE_NONE)
		slot = is_in_own_drop_in(config, section) ? &export->saved : &export->definition;
	else
		export->override = override;
	if (*slot != NULL)
		return refuse_twin(export, &section->place, error);
	if (export->definition == NULL)
		export->place = section->place;
	*slot = config_files_allocate(&config->files, sizeof(**slot));
	return read_settings(config, section, *slot, error);
}

static int take_section(struct config *config, const struct config_section *section,
			struct error *error)
{
	for (enum override override = OVERRIDE_NONE; override < OVERRIDE_COUNT; override++)
		if (strcmp(section->kind, override_headings[override]) == 0 &&
		    (override == OVERRIDE_NONE || is_in_own_drop_in(config, section)))
			return take_export(config, section, override, error);
	if (strcmp(section->kind, "server") == 0 && section->name[0] == '\0')
		return take_server(config, section, error);
	if (section->kind[0] == '\0')
		error_set(error, -EINVAL,
			  "%s is in no section; put [server] or [export NAME] above it",
			  list_first(&section->entries, struct config_entry, node)->name);
	else
		error_set(error, -EINVAL,
			  "there is no section [%.64s%s%.64s]; write [server] or [export NAME]",
			  section->kind, section->name[0] != '\0' ? " " : "", section->name);
	return config_blame(&section->place, error);
}

/* Merging an export's sections. */

static void take_edits(struct config_export *export, unsigned edited)
{
	const struct export_settings *definition = export->definition;

	/* Drop the id from a move: the edited definition names yet another source. */
	if ((edited & export_option_named("source")) &&
	    strcmp(definition->source, export->settings.source) != 0)
		edited |= export_option_named("id");
	export_settings_copy(&export->settings, definition, edited);
	export->is_outdated = edited != 0;
	if (export->override == OVERRIDE_NONE ||
	    (export->override == OVERRIDE_REMOVED && (edited & export_options_with(OPTION_REOPEN))))
		export->override = OVERRIDE_CHANGED;
}

static int merge(const struct config *config, struct config_export *export, struct error *error)
{
	const char *name = export->settings.name;

	if (export->saved == NULL && export->overridden != NULL)
		return error_set(error, -EINVAL, "%s has no [export] section; remove that file",
				 config_drop_in_path(config->origin, name).text);
	export->settings = export->saved != NULL ? *export->saved : *export->definition;
	if (export->definition == NULL && export->overridden != NULL) {
		export->is_outdated = true;
		export->override =
			export->override == OVERRIDE_REPLACED ? OVERRIDE_NONE : OVERRIDE_REMOVED;
	} else if (export->overridden != NULL) {
		take_edits(export, export_settings_differ(export->overridden, export->definition));
	} else if (export->saved != NULL && export->definition != NULL) {
		/* The export came from `add`, and the operator has since defined it in the config
		 * too. */
		if (strcmp(export->saved->source, export->definition->source) != 0)
			return error_set(error, -EEXIST,
					 "export '%s' is in %s too, with another source; rename or "
					 "remove one",
					 name, config_drop_in_path(config->origin, name).text);
		take_edits(export, export_settings_given(export->definition));
	}
	return 0;
}

/* A full disk or a failed template leaves an empty file, which must not pass for "no exports". */
static int check_not_empty(const struct config *config, struct error *error)
{
	bool lacks_definition = false;

	config_for_each_export(export, config)
		lacks_definition |= export->overridden != NULL && export->definition == NULL;
	if (config->has_main_section ||
	    (!list_is_empty(&config->files.sections) && !lacks_definition))
		return 0;
	return config_refuse_empty(config, error);
}

int config_refuse_empty(const struct config *config, struct error *error)
{
	error_set(error, -EINVAL,
		  "the file has no section; restore it, or write [server] if it is to be empty");
	return config_blame(&(struct config_place){config->origin->path, 1}, error);
}

int config_interpret(struct config *config, struct error *error)
{
	list_for_each(section, &config->files.sections, struct config_section, node) {
		if (take_section(config, section, error) < 0)
			return -EINVAL;
		config->has_main_section |= strcmp(section->place.file, config->origin->path) == 0;
	}
	config_for_each_export(export, config)
		if (merge(config, export, error) < 0)
			return config_blame(&export->place, error);
	config_for_each_export(export, config)
		if (admit(config, export, error) < 0)
			return config_blame(&export->place, error);
	return check_not_empty(config, error);
}

int config_read(struct config *config, struct error *error)
{
	int err = config_files_read(&config->files, config->origin->path, error);

	return err < 0 ? err
		       : config_files_read_drop_ins(&config->files, config->origin->path, error);
}

/* The drop-in in which the server keeps what commands have done to one export. See config.h. */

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

/* The draft's name does not end in .conf, so no start reads it. */
static int replace(const char *path, const char *text)
{
	struct file_draft draft = {.path = path, .mode = 0666};
	int err = make_directory_of(path);

	if (err < 0)
		return err;
	err = file_draft_commit(&draft, file_draft_write(&draft, text, strlen(text)));
	fd_close(&draft.fd);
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
