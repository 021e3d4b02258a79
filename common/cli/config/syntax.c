/*
 * The syntax of a config file. inih parses it, but cuts long lines and headings, and
 * knows no quotes. So values and headings are taken from the whole line that inih is looking at.
 */
#include <ctype.h>
#include <ini.h>
#include <string.h>

#include "common/cli/config/config_file.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum {
	INI_LINE_BYTES = 128 /* newer versions of inih refuse a line that fills their buffer */
};

struct reader {
	struct config_files *files;
	struct config_place place;
	struct config_section *section;
	char *line, *next_line;
	int result;
	struct error *error;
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

/* Gives inih the next line without its indentation, which would continue the line before. */
static char *read_line(char *buffer, int size, void *context)
{
	struct reader *reader = context;

	if (reader->result < 0 || *reader->next_line == '\0')
		return NULL;
	reader->line = skip_spaces(reader->next_line);
	reader->place.line++;

	char *end = reader->line + strcspn(reader->line, "\r\n");
	bool is_heading = *reader->line == '[';

	reader->next_line = end + (starts_with(end, "\r\n") ? 2 : *end != '\0');
	*end = '\0';
	if (is_heading)
		reader->result = take_heading(reader, reader->line, reader->error);
	text_copy(buffer, min_u64((size_t)size, INI_LINE_BYTES), is_heading ? "" : reader->line);
	return buffer;
}

static int on_setting(void *context, const char *section, const char *name, const char *cut_value)
{
	struct reader *reader = context;
	struct config_entry *entry = config_files_allocate(reader->files, sizeof(*entry));

	entry->place = reader->place;
	entry->name = fold_name(trim(config_files_format(reader->files, "%s", name)));
	if (take_value(strpbrk(reader->line, "=:") + 1, &entry->value, reader->error) < 0)
		reader->result = error_prefix(reader->error, -EINVAL, "%s", entry->name);
	if (reader->section == NULL)
		start_section(reader, "", "");
	list_append(&reader->section->entries, &entry->node);
	return true;
}

int config_files_parse(struct config_files *files, const char *path, const void *bytes, size_t size,
		       struct error *error)
{
	struct reader reader = {
		.files = files,
		.place.file = config_files_format(files, "%s", path),
		.next_line = memcpy(config_files_allocate(files, size + 1), bytes, size),
		.error = error,
	};

	/* Whatever follows a zero byte would be skipped, which could leave an export open. */
	if (strlen(reader.next_line) < size) {
		error_set(error, -EINVAL, "the file holds a zero byte; save it as UTF-8 text");
		return config_blame(&(struct config_place){path, 1}, error);
	}

	int bad_line = ini_parse_stream(read_line, &reader, on_setting, &reader);

	if (bad_line != 0) {
		reader.place.line = (unsigned)bad_line;
		reader.result = error_set(
			error, -EINVAL,
			"this line is not a setting; write NAME = VALUE, or # before a comment");
	}
	return reader.result < 0 ? config_blame(&reader.place, error) : 0;
}
