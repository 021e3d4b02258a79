#include "common/cli/options.h"

#include <argp.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/base/util.h"
#include "common/json/report.h"

struct suggestion {
	const char *typed;
	const char *best; /* NULL while no candidate is close */
	unsigned distance;
};

/* Finds the word that was probably meant. */

enum {
	WORD_BYTES_MAX = 40
};

/* How many letters must be added, dropped, changed or swapped with a neighbour. */
static unsigned edit_distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
	uint8_t cost[WORD_BYTES_MAX + 1][WORD_BYTES_MAX + 1];

	for (size_t i = 0; i <= a_length; i++) {
		for (size_t j = 0; j <= b_length; j++) {
			uint64_t best = i + j;

			if (i > 0 && j > 0)
				best = min_u64(min_u64(cost[i - 1][j], cost[i][j - 1]) + 1,
					       cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
			if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
				best = min_u64(best, cost[i - 2][j - 2] + 1);
			cost[i][j] = (uint8_t)best;
		}
	}
	return cost[a_length][b_length];
}

static void suggestion_consider(struct suggestion *suggestion, const char *candidate)
{
	size_t typed_length = strlen(suggestion->typed), length = strlen(candidate);

	if (typed_length > WORD_BYTES_MAX || length > WORD_BYTES_MAX)
		return;

	unsigned distance = edit_distance(suggestion->typed, typed_length, candidate, length);
	bool is_part = typed_length >= 3 && strstr(candidate, suggestion->typed) != NULL;
	bool is_close = is_part || distance <= (length + 1) / 3;

	if (is_close && (suggestion->best == NULL || distance < suggestion->distance)) {
		suggestion->best = candidate;
		suggestion->distance = distance;
	}
}

/* The text of --help, on stdout. */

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

static void help_print_command(const struct command *command, const struct option_group *groups)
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

static void help_print_program(const char *summary, const struct command *const *commands)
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

int option_switch(const struct option_spec *spec, const char *text, void *field,
		  struct error *error)
{
	if (strcmp(text, "on") != 0 && strcmp(text, "off") != 0)
		return error_set(error, -EINVAL, "'%s' is not valid; give on or off", text);
	*(bool *)field = strcmp(text, "on") == 0;
	return 0;
}

int option_toggle(const struct option_spec *spec, const char *text, void *field,
		  struct error *error)
{
	bool is_on = false;
	int err = option_switch(spec, text, &is_on, error);

	if (err == 0)
		*(enum toggle *)field = is_on ? TOGGLE_ON : TOGGLE_OFF;
	return err;
}

int option_text(const struct option_spec *spec, const char *text, void *field, struct error *error)
{
	if (text[0] == '\0')
		return error_set(error, -EINVAL, "the value is empty; give %s", spec->value);
	*(const char **)field = text;
	return 0;
}

int option_number(const struct option_spec *spec, const char *text, void *field,
		  struct error *error)
{
	uint64_t number;
	int err =
		number_parse(text, spec->lowest, min_u64(spec->highest, UINT_MAX), &number, error);

	if (err == 0)
		*(unsigned *)field = (unsigned)number;
	return err;
}

int option_size(const struct option_spec *spec, const char *text, void *field, struct error *error)
{
	uint64_t bytes;
	int err = size_parse(text, &bytes, error);

	if (err < 0)
		return err;
	if (bytes < spec->lowest)
		return error_set(error, -EINVAL, "'%s' is too small; give at least %s", text,
				 size_text(spec->lowest).text);
	if (spec->highest != 0 && bytes > spec->highest)
		return error_set(error, -EINVAL, "'%s' is too large; give at most %s", text,
				 size_text(spec->highest).text);
	*(uint64_t *)field = bytes;
	return 0;
}

int option_duration(const struct option_spec *spec, const char *text, void *field,
		    struct error *error)
{
	uint64_t duration;
	int err = duration_parse(text, &duration, error);

	if (err < 0)
		return err;
	if (duration < spec->lowest)
		return error_set(error, -EINVAL, "'%s' is too short; give at least %s", text,
				 duration_text(spec->lowest).text);
	if (spec->highest != 0 && duration > spec->highest)
		return error_set(error, -EINVAL, "'%s' is too long; give at most %s", text,
				 duration_text(spec->highest).text);
	*(uint64_t *)field = duration;
	return 0;
}

int option_choice(const struct option_spec *spec, const char *text, void *field,
		  struct error *error)
{
	const char *choice = spec->value;

	for (int number = 0; *choice != '\0'; number++) {
		size_t length = strcspn(choice, "|");

		if (length == strlen(text) && strncmp(choice, text, length) == 0) {
			*(int *)field = number;
			return 0;
		}
		choice += length + (choice[length] == '|');
	}
	return error_set(error, -EINVAL, "'%s' is not valid; give one of %s", text, spec->value);
}

/* An option, and the field that it fills. */
struct setting {
	const struct option_spec *spec;
	void *field;
};

/* Messages put `dashes` before a name. */
static int setting_find(const struct option_group *groups, const char *dashes, const char *name,
			struct setting *setting, struct error *error)
{
	struct suggestion suggestion = {.typed = name};

	for (; groups != NULL && groups->specs != NULL; groups++) {
		for (const struct option_spec *spec = groups->specs; spec->name != NULL; spec++) {
			if (strcmp(spec->name, name) == 0) {
				*setting = (struct setting){spec, (char *)groups->settings +
									  spec->offset};
				return 0;
			}
			suggestion_consider(&suggestion, spec->name);
		}
	}
	if (suggestion.best != NULL)
		error_set(error, -ENOENT, "there is no option '%s%s'; did you mean '%s%s'?", dashes,
			  name, dashes, suggestion.best);
	else
		error_set(error, -ENOENT, "there is no option '%s%s'; see --help for the names",
			  dashes, name);
	return -ENOENT;
}

/* NULL text means that no value was given. */
static int setting_apply(const struct option_group *groups, const char *dashes, const char *name,
			 const char *text, struct error *error)
{
	struct setting setting;
	int err = setting_find(groups, dashes, name, &setting, error);

	if (err < 0)
		return err;
	if (text == NULL && setting.spec->value != NULL)
		return error_set(error, -EINVAL, "%s%s needs a value; give %s", dashes, name,
				 setting.spec->value);
	err = setting.spec->parse(setting.spec, text != NULL ? text : "on", setting.field, error);
	return err < 0 ? error_prefix(error, err, "%s%s", dashes, name) : 0;
}

int options_apply(const struct option_group *groups, const char *name, const char *text,
		  struct error *error)
{
	return setting_apply(groups, "", name, text, error);
}

enum {
	KEY_OPTION = 0x100 /* argp's key for every option: not a letter, so it has no short form */
};

struct command_line {
	const struct option_group *groups;
	int next_word; /* the first that argp has not yet reported */
	struct operands operands;
	int result;
	struct error error;
};

static bool is_long_option(const char *word)
{
	return strncmp(word, "--", 2) == 0;
}

/* Goes by the name as typed, since argp would accept "--f" as an abbreviation of "--force". */
static int take_option(const struct option_group *groups, const char *word, const char *value,
		       struct error *error)
{
	char name[128];

	if (!is_long_option(word))
		return error_set(
			error, -EINVAL,
			"there is no option '%s', as all begin with --; see --help for the names",
			word);
	text_format(name, sizeof(name), "%.*s", (int)strcspn(word + 2, "="), word + 2);
	/* In "--key --read-only" the value was forgotten. */
	if (value != NULL && strchr(word, '=') == NULL && is_long_option(value))
		value = NULL;
	return setting_apply(groups, "--", name, value, error);
}

static error_t on_word(int key, char *value, struct argp_state *state)
{
	struct command_line *line = state->input;

	if (key == ARGP_KEY_ARG)
		line->operands.values[line->operands.count++] = value;
	else if (key == KEY_OPTION || (key == ARGP_KEY_ERROR && line->result == 0))
		line->result = take_option(line->groups, state->argv[line->next_word], value,
					   &line->error);
	else
		return ARGP_ERR_UNKNOWN;
	line->next_word = state->next;
	return -line->result;
}

/* Gathers the operands at the start of argv, behind the command's name. */
static void parse_words(struct command_line *line, int argc, char **argv)
{
	struct argp_option options[OPTIONS_MAX + 1] = {0};
	unsigned count = 0;

	for (const struct option_group *group = line->groups; group != NULL && group->specs != NULL;
	     group++) {
		for (const struct option_spec *spec = group->specs; spec->name != NULL; spec++) {
			assert(count < OPTIONS_MAX);
			options[count++] = (struct argp_option){
				spec->name, KEY_OPTION, .arg = "VALUE",
				.flags = spec->value == NULL ? OPTION_ARG_OPTIONAL : 0};
		}
	}

	error_t code = argp_parse(&(struct argp){options, .parser = on_word}, argc, argv,
				  ARGP_IN_ORDER | ARGP_SILENT, NULL, line);

	if (code != 0 && line->result == 0)
		line->result =
			error_set(&line->error, -code,
				  "cannot read the command line: %s; see --help", strerror(code));
}

static bool is_help(const char *word)
{
	return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

static int finish_output(void)
{
	if (fflush(stdout) == 0 && !ferror(stdout))
		return EXIT_OK;
	log_error("cannot write the output: %s; check where it goes", strerror(errno));
	return EXIT_FAILED;
}

static int print_version(void)
{
	printf("%s %s\n", program_invocation_short_name, VERSION);
	return finish_output();
}

/* These two work even if the rest of the line is wrong, so they are looked for before argp runs. */
static void answer_help_or_version(const struct command *command, int argc, char **argv,
				   const struct option_group *groups)
{
	for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++) {
		if (strcmp(argv[i], "--version") == 0)
			exit(print_version());
		if (is_help(argv[i])) {
			help_print_command(command, groups);
			exit(finish_output());
		}
	}
}

struct operands command_parse(const struct command *command, int argc, char **argv,
			      const struct option_group *groups, unsigned operands_min,
			      unsigned operands_max)
{
	struct command_line line = {groups, .next_word = 1, .operands.values = argv + 1};
	const char *program = program_invocation_short_name;

	answer_help_or_version(command, argc, argv, groups);
	parse_words(&line, argc, argv);
	if (line.result == 0 && line.operands.count < operands_min)
		line.result = error_set(&line.error, -EINVAL, "'%s' needs %s; see '%s %s --help'",
					command->name, command->operands, program, command->name);
	if (line.result == 0 && line.operands.count > operands_max)
		line.result = error_set(&line.error, -EINVAL,
					"'%s' is one argument too many; see '%s %s --help'",
					line.operands.values[operands_max], program, command->name);
	if (line.result < 0)
		exit(command_misused(command, &line.error));
	return line.operands;
}

/* JSON. It is looked for first, so that it applies even if the rest of the line is wrong. */

static bool prints_json;

void commands_offer_json(int argc, char **argv)
{
	for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
		if (strcmp(argv[i], "--json") == 0 || strncmp(argv[i], "--json=", 7) == 0)
			prints_json = strcmp(argv[i], "--json=off") != 0;
}

static int parse_json(const struct option_spec *spec, const char *text, void *field,
		      struct error *error)
{
	return option_switch(spec, text, &prints_json, error);
}

const struct option_spec json_options[] = {
	{"json", NULL, "print the result, or the failure, as JSON", parse_json, .offset = 0},
	{0},
};

bool command_prints_json(void)
{
	return prints_json;
}

void command_print_json(json_object *object)
{
	puts(json_object_to_json_string_ext(object, JSON_C_TO_STRING_NOSLASHESCAPE));
	(void)fflush(stdout);
	json_object_put(object);
}

void command_print_failure(const struct error *error)
{
	if (!prints_json)
		return;

	json_object *failure = json_object_new_object();

	report_put_text(failure, "error", error->text);
	command_print_json(failure);
}

int command_misused(const struct command *command, const struct error *error)
{
	command_failed(error);
	return EXIT_USAGE;
}

int command_failed(const struct error *error)
{
	log_error("%s", error->text);
	command_print_failure(error);
	return EXIT_FAILED;
}

static int run_named(const struct command *const *commands, int argc, char **argv)
{
	struct suggestion suggestion = {.typed = argv[0]};
	struct error error;

	for (; *commands != NULL; commands++) {
		if (strcmp((*commands)->name, argv[0]) == 0)
			return (*commands)->run(*commands, argc, argv);
		suggestion_consider(&suggestion, (*commands)->name);
	}
	if (suggestion.best != NULL)
		error_set(&error, -EINVAL, "there is no command '%s'; did you mean '%s'?", argv[0],
			  suggestion.best);
	else if (argv[0][0] == '-')
		error_set(&error, -EINVAL, "a command must come before '%s'; see '%s --help'",
			  argv[0], program_invocation_short_name);
	else
		error_set(&error, -EINVAL, "there is no command '%s'; see '%s --help'", argv[0],
			  program_invocation_short_name);
	return command_misused(NULL, &error);
}

/*
 * A file that took the number of a closed stdout or stderr would get our messages, and be replaced
 * when we go into the background. /dev/null is opened in the wrong direction, so that using a
 * closed descriptor still fails.
 */
static void reserve_standard_descriptors(void)
{
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0)
			open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
}

int commands_run(const char *summary, const struct command *const *commands, int argc, char **argv)
{
	static char help_option[] = "--help";

	reserve_standard_descriptors();
	/* A closed pipe or a file size limit then gives an error that we can report. */
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);

	if (argc < 2) {
		log_error("a command is missing; see '%s --help'", program_invocation_short_name);
		return EXIT_USAGE;
	}
	if (strcmp(argv[1], "--version") == 0)
		return print_version();
	if (strcmp(argv[1], "help") == 0 && argc > 2)
		return run_named(commands, 2, (char *[]){argv[2], help_option, NULL});
	if (strcmp(argv[1], "help") == 0 || is_help(argv[1])) {
		help_print_program(summary, commands);
		return finish_output();
	}
	return run_named(commands, argc - 1, argv + 1);
}
