#include "common/cli/help.h"

#include <stdio.h>
#include <string.h>

enum {
	LINE_COLUMNS = 80,
	COMMAND_COLUMNS = 12,
	OPTION_COLUMNS = 28,
};

/* Goes on from column `indent`, and ends the line. */
static void print_wrapped(const char *text, int indent)
{
	int column = indent;

	while (*text != '\0') {
		int length = (int)strcspn(text, " \n");

		if (column > indent && column + 1 + length > LINE_COLUMNS)
			column = printf("\n%*s", indent, "") - 1;
		column += printf("%s%.*s", column > indent ? " " : "", length, text);
		text += length;
		text += strspn(text, " \n");
	}
	putchar('\n');
}

static void print_entry(const char *term, const char *meaning, int indent)
{
	int column = printf("  %s", term);

	if (column + 2 > indent) {
		putchar('\n');
		column = 0;
	}
	printf("%*s", indent - column, "");
	print_wrapped(meaning, indent);
}

static void print_option(const struct option_spec *spec)
{
	char term[128];

	text_format(term, sizeof(term), "--%s", spec->name);
	if (spec->value != NULL)
		text_append(term, sizeof(term), " %s", spec->value);
	else if (spec->parse == option_toggle)
		text_append(term, sizeof(term), "[=on|off]");
	print_entry(term, spec->help != NULL ? spec->help : "", OPTION_COLUMNS);
}

static void print_examples(const char *lines)
{
	printf("\nExamples:\n");
	while (*lines != '\0') {
		int length = (int)strcspn(lines, "\n");

		printf("  %.*s\n", length, lines);
		lines += length + (lines[length] == '\n');
	}
}

void help_print_command(const struct command *command, const struct option_group *groups)
{
	bool has_operands = command->operands != NULL && command->operands[0] != '\0';

	printf("Usage: %s %s [OPTION]...%s%s\n\n", program_invocation_short_name, command->name,
	       has_operands ? " " : "", has_operands ? command->operands : "");
	print_wrapped(command->summary, 0);
	printf("\nOptions:\n");
	for (; groups != NULL && groups->specs != NULL; groups++)
		for (const struct option_spec *spec = groups->specs; spec->name != NULL; spec++)
			print_option(spec);
	print_entry("--help", "show this text", OPTION_COLUMNS);
	if (command->examples != NULL)
		print_examples(command->examples);
}

void help_print_program(const char *summary, const struct command *const *commands)
{
	const char *program = program_invocation_short_name;

	printf("Usage: %s COMMAND [OPTION]...\n\n", program);
	print_wrapped(summary, 0);
	printf("\nCommands:\n");
	for (const struct command *const *command = commands; *command != NULL; command++)
		print_entry((*command)->name, (*command)->summary, COMMAND_COLUMNS);
	printf("\nOptions:\n");
	print_entry("--help", "show this text; after a command, show its options", COMMAND_COLUMNS);
	print_entry("--version", "show the version", COMMAND_COLUMNS);
	if (commands[0] != NULL && commands[0]->examples != NULL)
		print_examples(commands[0]->examples);
}
