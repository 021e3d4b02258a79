/*
 * The syntax of a config file. inih cuts lines at 200 bytes and headings at 50, takes an indented
 * line for the rest of the one before, and passes on no line number or empty section. So it gets
 * the start of one line at a time, to tell comments from settings and find their names.
 */
#include <ctype.h>
#include <ini.h>
#include <string.h>

#include "common/cli/config/config_file.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum {
	LINE_START_BYTES = 128
};

struct reader {
	struct config_files *files;
	struct config_place place;
	struct config_section *section;
	char *name; /* of the present line's setting */
};

static bool starts_with(const char *text, const char *start)
{
	return strncmp(text, start, strlen(start)) == 0;
}

/* Text copied from a web page, or files put end to end, bring the invisible ones. */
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
	char *start = skip_spaces(text);

	*value = start;
	if (starts_with(start, "\u201c") || starts_with(start, "\u2018") ||
	    starts_with(start, "\u201e"))
		return error_set(error, -EINVAL, "%.64s has curly quotes; use straight ones",
				 start);
	if (*start != '"' && *start != '\'') {
		char *end = text;

		while (*end != '\0' && !(space_length(end) > 0 && is_line_end(end)))
			end = space_length(end) > 0 ? skip_spaces(end) : end + 1;
		*end = '\0';
		*value = trim(text);
		return 0;
	}

	char *end = strchr(start + 1, *start);

	if (end == NULL || !is_line_end(end + 1))
		return error_set(error, -EINVAL,
				 "the quotes in %.64s do not enclose it; put one at each end",
				 start);
	*end = '\0';
	*value = start + 1;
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

static int on_setting(void *context, const char *section, const char *name, const char *value)
{
	struct reader *reader = context;

	reader->name = fold_name(trim(config_files_format(reader->files, "%s", name)));
	return value != NULL;
}

static int take_setting(struct reader *reader, char *line, struct error *error)
{
	char start[LINE_START_BYTES];
	char *value;

	text_copy(start, sizeof(start), line);
	reader->name = NULL;
	if (ini_parse_string(start, on_setting, reader) != 0)
		return error_set(
			error, -EINVAL,
			"'%.64s' is not a setting; write NAME = VALUE, or # before a comment",
			line);
	if (reader->name == NULL)
		return 0;
	if (take_value(strpbrk(line, "=:") + 1, &value, error) < 0)
		return error_prefix(error, -EINVAL, "%s", reader->name);
	if (reader->section == NULL)
		start_section(reader, "", "");

	struct config_entry *entry = config_files_allocate(reader->files, sizeof(*entry));

	*entry =
		(struct config_entry){.place = reader->place, .name = reader->name, .value = value};
	list_append(&reader->section->entries, &entry->node);
	return 0;
}

static int check_encoding(const char *bytes, size_t size, struct error *error)
{
	if (memchr(bytes, '\0', size) == NULL)
		return 0;
	return error_set(error, -EINVAL,
			 "the file has zero bytes in it, as UTF-16 does; save it as UTF-8 text");
}

int config_files_parse(struct config_files *files, const char *path, const void *bytes, size_t size,
		       struct error *error)
{
	struct reader reader = {files, .place = {config_files_format(files, "%s", path), 1}};
	char *next = memcpy(config_files_allocate(files, size + 1), bytes, size);
	int err = check_encoding(next, size, error);

	while (err == 0 && *next != '\0') {
		char *line = skip_spaces(next);
		char *end = line + strcspn(line, "\r\n");

		next = end + (starts_with(end, "\r\n") ? 2 : *end != '\0');
		*end = '\0';
		err = *line == '[' ? take_heading(&reader, line, error)
				   : take_setting(&reader, line, error);
		reader.place.line += err == 0;
	}
	return err < 0 ? config_blame(&reader.place, error) : 0;
}
