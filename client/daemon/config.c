#include "client/daemon/config.h"

#include <stdio.h>
#include <string.h>

#include "client/daemon/targets.h"
#include "common/base/log.h"
#include "common/cli/config.h"

enum {
	GROUPS_MAX = 16
};

/* expand_config() has removed one --config, so the parser sees only a second one. */
static int refuse_config(const struct option_spec *spec, const char *text, void *field,
			 struct error *error)
{
	return error_set(error, -EINVAL, "a disk has one config file; give it once");
}

const struct option_spec client_config_options[] = {
	{"config", "FILE", "read targets and settings from it; flags win", refuse_config,
	 .offset = 0},
	{"check", NULL, "check the settings and the key, and start nothing", option_switch,
	 .offset = offsetof(struct client_settings, only_checks)},
	{0},
};

static int count_target(const struct option_spec *spec, const char *text, void *field,
			struct error *error)
{
	unsigned *count = field;
	struct target target;

	if (++*count > WIRE_PATHS_MAX)
		return error_set(error, -E2BIG, "there are more than %d; remove one",
				 WIRE_PATHS_MAX);
	return target_parse_with_hints(text, NULL, &target, error);
}

static const struct option_spec target_options[] = {
	{"target", "TARGET", NULL, count_target, .offset = 0},
	{0},
};

static int find_section(struct config_files *files, const char *path, struct config_section **found,
			struct error *error)
{
	*found = list_first(&files->sections, struct config_section, node);
	if (*found == NULL)
		return error_set(error, -EINVAL, "%s has no settings; add target = ADDRESS/EXPORT",
				 path);
	list_for_each(section, &files->sections, struct config_section, node) {
		if (section != *found || section->name[0] != '\0' ||
		    (section->kind[0] != '\0' && strcmp(section->kind, "disk") != 0)) {
			error_set(error, -EINVAL,
				  "this heading does not belong here; give each disk a file of its "
				  "own, "
				  "with [disk] at the top or no heading");
			return config_blame(&section->place, error);
		}
	}
	return 0;
}

static int check_section(struct config_files *files, const struct config_section *section,
			 const struct option_group *groups, struct error *error)
{
	unsigned target_count = 0;
	struct option_group all[GROUPS_MAX] = {{target_options, &target_count}};

	for (unsigned i = 0; groups[i].specs != NULL; i++) {
		assert(i + 2 < GROUPS_MAX);
		all[i + 1] = groups[i];
	}

	int err = config_apply(files, section, all, NULL, error);

	if (err < 0 || target_count > 0)
		return err;
	error_set(error, -EINVAL, "the disk has no target; add target = ADDRESS/EXPORT");
	return config_blame(&section->place, error);
}

/* Removes the words from `first` to `last`, and puts the file's settings first, so flags win. */
static void splice(struct config_files *files, const struct config_section *section, int first,
		   int last, int *argc, char ***argv)
{
	size_t room = (size_t)*argc + 1;
	int count = 0;

	list_for_each(entry, &section->entries, struct config_entry, node)
		room++;

	char **words = (char **)config_files_allocate(files, room * sizeof(*words));

	words[count++] = (*argv)[0];
	list_for_each(entry, &section->entries, struct config_entry, node)
		words[count++] =
			strcmp(entry->name, "target") == 0
				? entry->value
				: config_files_format(files, "--%s=%s", entry->name, entry->value);
	for (int i = 1; i < *argc; i++)
		if (i < first || i > last)
			words[count++] = (*argv)[i];
	*argc = count;
	*argv = words;
}

/*
 * Puts the file's targets and settings in the place of --config FILE, if that is on the command
 * line. So `restart` repeats the settings in force, whatever has become of the file.
 */
static int expand_config(struct config_files *files, const struct option_group *groups, int *argc,
			 char ***argv, struct error *error)
{
	int first = command_words_find(&(struct command_words){*argv, *argc}, "config");
	const char *equals = strchr((*argv)[first], '=');
	int last = first + (equals == NULL);
	struct config_section *section = NULL;
	const char *path;

	/* A missing value is for the command line's parser to report. */
	if (first == 0 || last == *argc || (last > first && strncmp((*argv)[last], "--", 2) == 0))
		return 0;

	int err = config_absolute_path(files, equals != NULL ? equals + 1 : (*argv)[last], &path,
				       error);

	if (err == 0)
		err = config_files_read(files, path, error);
	if (err == 0)
		err = find_section(files, path, &section, error);
	if (err == 0)
		err = check_section(files, section, groups, error);
	if (err == 0)
		splice(files, section, first, last, argc, argv);
	return err;
}

int client_parse(struct client *client, const struct command *command, int argc, char **argv,
		 const struct option_group *groups)
{
	struct client_settings *settings = &client->settings;
	struct error error;

	client_settings_init(settings);
	if (expand_config(&settings->texts, groups + 1, &argc, &argv, &error) < 0)
		return command_failed(&error);
	client_settings_keep_arguments(settings, argc, argv);

	struct operands targets = command_parse(command, argc, argv, groups, 1, WIRE_PATHS_MAX);

	client->is_successor = successor_inherit(&client->handover);
	if (client_settings_finish(settings, targets, &error) < 0)
		return command_misused(command, &error);
	return EXIT_OK;
}

static void print_settings(const struct config_files *files)
{
	char value[PATH_MAX];

	list_for_each(section, &files->sections, struct config_section, node) {
		list_for_each(entry, &section->entries, struct config_entry, node) {
			text_escape(value, sizeof(value), entry->value);
			printf("%s = %s\n", entry->name, value);
		}
	}
}

int client_check(const struct client_settings *settings)
{
	struct keyring *keyring;
	struct error error;
	int err = security_load(&settings->route.security, &keyring, &error);

	keyring_destroy(keyring);
	if (err == 0)
		err = service_check_pidfile(&settings->service, &error);
	if (err == 0)
		err = trial_perform(settings, &error);
	if (err < 0)
		return command_failed(&error);
	print_settings(&settings->texts);
	return EXIT_OK;
}
