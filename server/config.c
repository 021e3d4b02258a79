#include "server/config.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/quantity.h"

static int parse_source(const struct option_spec *spec, const char *text, void *field,
			struct error *error)
{
	uint64_t size;

	*(const char **)field = text;
	return source_is_memory(text) ? size_parse(source_memory_size(text), &size, error) : 0;
}

static const struct option_spec source_options[] = {
	{"source", "SOURCE", NULL, parse_source,
	 .offset = offsetof(struct export_settings, backend.source), .is_path = true,
	 .non_path_prefix = "memory:"},
	{0},
};

struct config *config_create(const struct config_origin *origin)
{
	struct config *config = allocate(sizeof(*config));

	config->origin = origin;
	config->settings = origin->settings;
	config_files_init(&config->files);
	return config;
}

void config_destroy(struct config *config)
{
	if (config != NULL)
		config_files_free(&config->files);
	free(config);
}

const struct export_settings *config_find_export(const struct config *config, const char *name)
{
	const struct name_entry *entry = name_index_find(&config->names, name);

	return entry != NULL ? &config->exports[entry - config->name_entries] : NULL;
}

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
	int err = check_placement(section, source_options, "[export NAME]", error);

	if (err == 0)
		err = check_placement(section, export_options, "[export NAME]", error);
	if (err == 0)
		err = config_apply(&config->files, section, groups, &config->origin->flags, error);
	if (err == 0 && security_check(&config->settings.security, error) < 0)
		err = config_blame(&section->place, error);
	return err;
}

static int check_export_heading(const struct config *config, const char *name, struct error *error)
{
	const struct export_settings *twin = config_find_export(config, name);

	if (config->export_count == DAEMON_EXPORTS_MAX)
		return error_set(error, -E2BIG,
				 "there are more than %d exports; run a second server",
				 DAEMON_EXPORTS_MAX);
	if (export_name_check(name, error) < 0)
		return error_set(error, -EINVAL,
				 "'%.64s' cannot name an export; write [export NAME], with 1 to %d "
				 "bytes of printable UTF-8",
				 name, EXPORT_NAME_BYTES - 1);
	if (twin == NULL)
		return 0;

	const struct config_place *place = &config->export_places[twin - config->exports];

	return error_set(error, -EEXIST, "export '%s' is at %s:%u too; rename or remove one", name,
			 place->file, place->line);
}

static int take_export(struct config *config, const struct config_section *section,
		       struct error *error)
{
	if (check_export_heading(config, section->name, error) < 0)
		return config_blame(&section->place, error);

	struct export_settings *export = &config->exports[config->export_count];
	const struct option_group groups[] = {
		{source_options, export}, {export_options, export}, {0}};
	const struct option_group foreign[] = {DAEMON_OPTION_GROUPS(&config->settings)};
	int err = 0;

	export_settings_init(export);
	export->name = section->name;
	export->origin = EXPORT_FROM_CONFIG;
	name_index_add(&config->names, &config->name_entries[config->export_count], export->name);
	config->export_places[config->export_count++] = section->place;
	for (size_t i = 0; i < ARRAY_LENGTH(foreign) && err == 0; i++)
		err = check_placement(section, foreign[i].specs, "[server]", error);
	if (err == 0)
		err = config_apply(&config->files, section, groups, NULL, error);
	if (err < 0 || export->backend.source != NULL)
		return err;
	error_set(error, -EINVAL, "export '%s' has no source; add source = PATH", export->name);
	return config_blame(&section->place, error);
}

static int take_section(struct config *config, const struct config_section *section,
			struct error *error)
{
	if (strcmp(section->kind, "export") == 0)
		return take_export(config, section, error);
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

int config_interpret(struct config *config, struct error *error)
{
	struct config_files *files = &config->files;
	size_t room = 0;
	unsigned culprit;

	list_for_each(section, &files->sections, struct config_section, node)
		room += room < DAEMON_EXPORTS_MAX;
	config->exports = config_files_allocate(files, room * sizeof(*config->exports));
	config->export_places = config_files_allocate(files, room * sizeof(*config->export_places));
	config->name_entries = config_files_allocate(files, room * sizeof(*config->name_entries));
	list_for_each(section, &files->sections, struct config_section, node)
		if (take_section(config, section, error) < 0)
			return -EINVAL;
	if (settings_check_exports(&config->settings, config->exports, config->export_count,
				   &culprit, error) < 0)
		return config_blame(&config->export_places[culprit], error);
	return 0;
}

int config_load(struct config *config, struct error *error)
{
	int err = config_files_read(&config->files, config->origin->path, error);

	if (err == 0)
		err = config_files_read_drop_ins(&config->files, config->origin->path, error);
	return err < 0 ? err : config_interpret(config, error);
}
