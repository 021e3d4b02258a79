#include "common/cli/config/apply.h"

#include <ctype.h>
#include <string.h>

#include "common/base/file.h"

int command_words_find(const struct command_words *words, const char *name)
{
	size_t length = strlen(name);
	int found = 0;

	for (int i = 1; i < words->count && strcmp(words->values[i], "--") != 0; i++) {
		const char *word = words->values[i];

		if (strncmp(word, "--", 2) == 0 && strncmp(word + 2, name, length) == 0 &&
		    (word[2 + length] == '\0' || word[2 + length] == '='))
			found = i;
	}
	return found;
}

int config_absolute_path(struct config_files *files, const char *path, const char **absolute,
			 struct error *error)
{
	struct file_path found;
	int err = file_absolute_path(path, &found, error);

	*absolute = err == 0 ? config_files_format(files, "%s", found.text) : path;
	return err;
}

static const struct option_spec *find_spec(const struct option_group *groups, const char *name)
{
	for (; groups->specs != NULL; groups++)
		for (const struct option_spec *spec = groups->specs; spec->name != NULL; spec++)
			if (strcmp(spec->name, name) == 0)
				return spec;
	return NULL;
}

#define IS_ONE_OF(text, ...) is_one_of(text, (const char *const[]){__VA_ARGS__, NULL})

static bool is_one_of(const char *text, const char *const *words)
{
	for (; *words != NULL; words++)
		if (strcasecmp(text, *words) == 0)
			return true;
	return false;
}

static bool is_relative_path(const struct option_spec *spec, const char *value)
{
	const char *prefix = spec->non_path_prefix;

	if (prefix != NULL && strncmp(value, prefix, strlen(prefix)) == 0)
		return false;
	return spec->is_path && value[0] != '/' && value[0] != '\0';
}

static void spell_as_flag(struct config_files *files, const struct option_spec *spec,
			  struct config_entry *entry)
{
	const char *file = entry->place.file;

	if (spec->value == NULL) {
		if (IS_ONE_OF(entry->value, "on", "yes", "true", "1"))
			entry->value = config_files_format(files, "on");
		else if (IS_ONE_OF(entry->value, "off", "no", "false", "0"))
			entry->value = config_files_format(files, "off");
	} else if (spec->parse == option_choice) {
		for (char *next = entry->value; *next != '\0'; next++)
			*next = (char)tolower((unsigned char)*next);
	} else if (is_relative_path(spec, entry->value)) {
		entry->value = config_files_format(files, "%.*s%s", (int)(basename(file) - file),
						   file, entry->value);
	}
}

/* A repeated setting is refused, since the second line would silently undo the first. */
static int check_single(const struct config_section *section, const struct config_entry *entry,
			struct error *error)
{
	if (IS_ONE_OF(entry->name, "allow", "listen", "target"))
		return 0;
	list_for_each(earlier, &section->entries, struct config_entry, node)
		if (strcmp(earlier->name, entry->name) == 0 &&
		    earlier->place.line < entry->place.line)
			return error_set(error, -EINVAL,
					 "%s is set on line %u too; keep one of them", entry->name,
					 earlier->place.line);
	return 0;
}

int config_apply(struct config_files *files, const struct config_section *section,
		 const struct option_group *groups, const struct command_words *flags,
		 struct error *error)
{
	list_for_each(entry, &section->entries, struct config_entry, node) {
		const struct option_spec *spec = find_spec(groups, entry->name);
		bool is_overridden =
			spec != NULL && flags != NULL && command_words_find(flags, entry->name) > 0;
		int err = check_single(section, entry, error);

		if (spec != NULL)
			spell_as_flag(files, spec, entry);
		if (err == 0 && entry->value[0] == '\0')
			err = error_set(error, -EINVAL,
					"%s has no value; give one, or remove the line",
					entry->name);
		if (err == 0 && !is_overridden)
			err = options_apply(groups, entry->name, entry->value, error);
		if (err < 0)
			return config_blame(&entry->place, error);
	}
	return 0;
}
