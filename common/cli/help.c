#include "common/cli/help.h"

#include <argp.h>
#include <stdio.h>
#include <string.h>

enum {
	/* argp sorts its entries by name within a group, so each entry gets a group of its own. */
	FIRST_GROUP = 1,
	LAST_GROUP = -1,
};

static void print_examples(const char *lines)
{
	printf("\nExamples:\n");
	while (*lines != '\0') {
		int length = (int)strcspn(lines, "\n");

		printf("  %.*s\n", length, lines);
		lines += length + (lines[length] == '\n');
	}
}

/* The examples do not go through argp, which would wrap them. */
static void print_help(const struct argp *argp, char *name, const char *examples)
{
	argp_help(argp, stdout, ARGP_HELP_SHORT_USAGE | ARGP_HELP_PRE_DOC | ARGP_HELP_LONG, name);
	if (examples != NULL)
		print_examples(examples);
}

void help_print_command(const struct command *command, const struct option_group *groups)
{
	struct argp_option options[OPTIONS_MAX + 2] = {0};
	int count = 0;
	char name[128];

	for (; groups != NULL && groups->specs != NULL; groups++) {
		for (const struct option_spec *spec = groups->specs; spec->name != NULL; spec++) {
			bool is_toggle = spec->parse == option_toggle;

			assert(count < OPTIONS_MAX);
			options[count] = (struct argp_option){
				.name = spec->name,
				.arg = is_toggle ? "on|off" : spec->value,
				.flags = is_toggle ? OPTION_ARG_OPTIONAL : 0,
				.doc = spec->help,
				.group = FIRST_GROUP + count,
			};
			count++;
		}
	}
	options[count] = (struct argp_option){"help", .doc = "show this text", .group = LAST_GROUP};
	text_format(name, sizeof(name), "%s %s", program_invocation_short_name, command->name);
	print_help(&(struct argp){options, .args_doc = command->operands, .doc = command->summary},
		   name, command->examples);
}

void help_print_program(const char *summary, const struct command *const *commands)
{
	struct argp_option entries[OPTIONS_MAX + 3] = {0};
	int count = 0;

	for (; commands[count] != NULL; count++) {
		assert(count < OPTIONS_MAX);
		entries[count] = (struct argp_option){commands[count]->name, .flags = OPTION_DOC,
						      .doc = commands[count]->summary,
						      .group = FIRST_GROUP + count};
	}
	entries[count] = (struct argp_option){
		"help", .doc = "show this text; after a command, show its options",
		.group = LAST_GROUP};
	entries[count + 1] =
		(struct argp_option){"version", .doc = "show the version", .group = LAST_GROUP};
	print_help(&(struct argp){entries, .args_doc = "COMMAND", .doc = summary},
		   program_invocation_short_name, count > 0 ? commands[0]->examples : NULL);
}
