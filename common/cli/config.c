#include "common/cli/config.h"

#include <ctype.h>
#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/quantity.h"

/* INI files as people save them, read into sections of settings that know where they came from. */

struct block {
	struct list node;
	max_align_t bytes[];
};

void config_files_init(struct config_files *files)
{
	list_init(&files->sections);
	list_init(&files->blocks);
}

void config_files_free(struct config_files *files)
{
	list_for_each(block, &files->blocks, struct block, node)
		free(block);
	config_files_init(files);
}

void *config_files_allocate(struct config_files *files, size_t size)
{
	struct block *block = allocate(sizeof(*block) + size);

	list_append(&files->blocks, &block->node);
	return block->bytes;
}

char *config_files_format(struct config_files *files, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;

	va_end(arguments);

	char *text = config_files_allocate(files, size);

	va_start(arguments, format);
	vsnprintf(text, size, format, arguments);
	va_end(arguments);
	return text;
}

int config_blame(const struct config_place *place, struct error *error)
{
	return error_prefix(error, -EINVAL, "%s:%u", place->file, place->line);
}

static int cannot_read(const char *path, struct error *error)
{
	return error_set(error, -errno, "cannot read %s: %s; check its name and permissions", path,
			 strerror(errno));
}

/* The caller frees `bytes`. They are not zeroed first, which a thousand drop-ins would feel. */
static int read_whole(int fd, const char *path, char **bytes, size_t *size, struct error *error)
{
	struct stat status;
	ssize_t count;

	if (fd < 0 || fstat(fd, &status) != 0)
		return cannot_read(path, error);
	if (!S_ISREG(status.st_mode))
		return error_set(error, -EINVAL, "%s is not a regular file; give a config file",
				 path);
	*bytes = malloc(CONFIG_FILE_BYTES_MAX + 1);
	if (*bytes == NULL)
		return cannot_read(path, error);
	while ((count = read(fd, *bytes + *size, CONFIG_FILE_BYTES_MAX + 1 - *size)) > 0)
		*size += (size_t)count;
	if (count < 0)
		return cannot_read(path, error);
	if (*size > CONFIG_FILE_BYTES_MAX)
		return error_set(error, -EFBIG, "%s is larger than %s; give a config file", path,
				 size_text(CONFIG_FILE_BYTES_MAX).text);
	return 0;
}

int config_files_read(struct config_files *files, const char *path, struct error *error)
{
	char *bytes = NULL;
	size_t size = 0;
	int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	int err = read_whole(fd, path, &bytes, &size, error);

	assert(bytes != NULL || err < 0);
	if (err == 0)
		err = config_files_parse(files, path, bytes, size, error);
	fd_close(&fd);
	free(bytes);
	return err;
}

static int is_drop_in(const struct dirent *entry)
{
	return fnmatch("*.conf", entry->d_name, FNM_PERIOD | FNM_CASEFOLD) == 0;
}

int config_files_read_drop_ins(struct config_files *files, const char *path, struct error *error)
{
	const char *directory = config_files_format(files, "%s.d", path);
	struct dirent **entries;
	int count = scandir(directory, &entries, is_drop_in, alphasort);
	int err = 0;

	if (count < 0)
		return errno == ENOENT ? 0 : cannot_read(directory, error);
	for (int i = 0; i < count; i++) {
		const char *file =
			config_files_format(files, "%s/%s", directory, entries[i]->d_name);

		if (err == 0)
			err = config_files_read(files, file, error);
		free(entries[i]);
	}
	free((void *)entries);
	return err;
}

/* The syntax. No library takes quotes, long lines and pasted spaces as these files need. */

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

struct reader {
	struct config_files *files;
	struct config_place place;
	struct config_section *section;
};

static bool starts_with(const char *text, const char *start)
{
	return strncmp(text, start, strlen(start)) == 0;
}

/* Invisible spaces come with text copied from a web page, and with files that were joined. */
static size_t space_length(const char *text)
{
	static const char *const spaces[] = {
		" ", "\t", "\f", "\v", "\xc2\xa0", "\xe2\x80\x8b", BYTE_ORDER_MARK,
	};

	for (size_t i = 0; i < ARRAY_LENGTH(spaces); i++)
		if (starts_with(text, spaces[i]))
			return strlen(spaces[i]);
	return 0;
}

static char *skip_spaces(char *text)
{
	while (space_length(text) > 0)
		text += space_length(text);
	return text;
}

static char *trim(char *text)
{
	char *start = skip_spaces(text), *end = start;

	for (char *next = start; *next != '\0'; next = skip_spaces(next))
		end = ++next;
	*end = '\0';
	return start;
}

static char *fold_name(char *name)
{
	for (char *next = name; *next != '\0'; next++)
		*next = (char)(*next == '_' ? '-' : tolower((unsigned char)*next));
	return name;
}

static bool is_line_end(char *text)
{
	return strchr("#;", *skip_spaces(text)) != NULL;
}

/* Cuts off quotes, spaces and a comment. */
static int take_value(char *text, char **value, struct error *error)
{
	static const char *const quotes[][2] = {
		{"\"", "\""},         {"'", "'"},           {"\u201c", "\u201d"},
		{"\u2018", "\u2019"}, {"\u201e", "\u201c"},
	};
	char *start = skip_spaces(text), *end = text;

	for (size_t i = 0; i < ARRAY_LENGTH(quotes); i++) {
		if (!starts_with(start, quotes[i][0]))
			continue;
		*value = start + strlen(quotes[i][0]);
		end = strstr(*value, quotes[i][1]);
		if (end == NULL || !is_line_end(end + strlen(quotes[i][1])))
			return error_set(
				error, -EINVAL,
				"the quotes in %.64s do not enclose it; put one at each end",
				start);
		*end = '\0';
		return 0;
	}
	while (*end != '\0' && !(space_length(end) > 0 && is_line_end(end)))
		end = space_length(end) > 0 ? skip_spaces(end) : end + 1;
	*end = '\0';
	*value = trim(text);
	return 0;
}

static void start_section(struct reader *reader, const char *kind, const char *name)
{
	struct config_section *section = config_files_allocate(reader->files, sizeof(*section));

	*section = (struct config_section){.place = reader->place, .kind = kind, .name = name};
	list_init(&section->entries);
	list_append(&reader->files->sections, &section->node);
	reader->section = section;
}

static int take_heading(struct reader *reader, char *line, struct error *error)
{
	char *end = strchr(line, ']');
	char *name;

	if (end == NULL || !is_line_end(end + 1))
		return error_set(error, -EINVAL,
				 "'%.64s' does not end with ]; give a heading a line of its own",
				 line);
	*end = '\0';

	char *kind = skip_spaces(line + 1), *kind_end = kind;

	while (*kind_end != '\0' && space_length(kind_end) == 0)
		kind_end++;

	char *rest = trim(kind_end);
	size_t rest_length = strlen(rest);
	int err = take_value(rest, &name, error);

	if (err == 0 && name == rest && strlen(name) < rest_length)
		err = error_set(error, -EINVAL,
				"the heading has a comment mark in it; put the name in quotes");
	*kind_end = '\0';
	if (err == 0 && *kind == '\0')
		err = error_set(error, -EINVAL, "the heading is empty; name a section");
	if (err == 0)
		start_section(reader, fold_name(kind), name);
	return err;
}

static int take_setting(struct reader *reader, char *line, struct error *error)
{
	char *separator = strpbrk(line, "=:");

	if (separator == NULL)
		return error_set(
			error, -EINVAL,
			"this line is not a setting; write NAME = VALUE, or # before a comment");
	*separator = '\0';

	struct config_entry *entry = config_files_allocate(reader->files, sizeof(*entry));

	entry->place = reader->place;
	entry->name = fold_name(trim(line));
	if (take_value(separator + 1, &entry->value, error) < 0)
		return error_prefix(error, -EINVAL, "%s", entry->name);
	if (reader->section == NULL)
		start_section(reader, "", "");
	list_append(&reader->section->entries, &entry->node);
	return 0;
}

int config_files_parse(struct config_files *files, const char *path, const void *bytes, size_t size,
		       struct error *error)
{
	struct reader reader = {.files = files,
				.place.file = config_files_format(files, "%s", path)};
	char *rest = memcpy(config_files_allocate(files, size + 1), bytes, size);
	int err = 0;

	/* Whatever follows a zero byte would be skipped, which could leave an export open. */
	if (strlen(rest) < size) {
		error_set(error, -EINVAL, "the file holds a zero byte; save it as UTF-8 text");
		return config_blame(&(struct config_place){path, 1}, error);
	}
	while (err == 0 && *rest != '\0') {
		char *line = skip_spaces(rest), *end = line + strcspn(line, "\r\n");

		rest = end + (starts_with(end, "\r\n") ? 2 : *end != '\0');
		*end = '\0';
		reader.place.line++;
		if (*line == '[')
			err = take_heading(&reader, line, error);
		else if (!is_line_end(line))
			err = take_setting(&reader, line, error);
	}
	return err < 0 ? config_blame(&reader.place, error) : 0;
}

/* Gives a config file's settings to the tables that serve the command line. */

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
