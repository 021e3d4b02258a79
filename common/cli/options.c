#include "common/cli/options.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/help.h"
#include "common/cli/suggest.h"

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

struct option {
	const struct option_spec *spec;
	void *field;
};

/* Messages put `dashes` before a name. */
static int option_find(const struct option_group *groups, const char *dashes, const char *name,
		       struct option *option, struct error *error)
{
	struct suggestion suggestion = {.typed = name};

	for (; groups != NULL && groups->specs != NULL; groups++) {
		for (const struct option_spec *spec = groups->specs; spec->name != NULL; spec++) {
			if (strcmp(spec->name, name) == 0) {
				*option = (struct option){spec,
							  (char *)groups->settings + spec->offset};
				return 0;
			}
			suggestion_consider(&suggestion, spec->name);
		}
	}
	error_set(error, -ENOENT, "there is no option '%s%s'", dashes, name);
	if (suggestion.best != NULL)
		text_append(error->text, sizeof(error->text), "; did you mean '%s%s'?", dashes,
			    suggestion.best);
	else if (dashes[0] == '\0')
		text_append(error->text, sizeof(error->text), "; see --help for the names");
	return -ENOENT;
}

/* NULL text means that no value was given. */
static int option_set(const struct option *option, const char *dashes, const char *text,
		      struct error *error)
{
	const struct option_spec *spec = option->spec;

	if (text == NULL && spec->value != NULL)
		return error_set(error, -EINVAL, "%s%s needs a value; give %s", dashes, spec->name,
				 spec->value);

	int err = spec->parse(spec, text != NULL ? text : "on", option->field, error);

	return err < 0 ? error_prefix(error, err, "%s%s", dashes, spec->name) : 0;
}

int options_apply(const struct option_group *groups, const char *name, const char *text,
		  struct error *error)
{
	struct option option;
	int err = option_find(groups, "", name, &option, error);

	return err < 0 ? err : option_set(&option, "", text, error);
}

static bool is_long_option(const char *word)
{
	return strncmp(word, "--", 2) == 0;
}

/* Returns how many words it took. `next` may be NULL. */
static int take_option(const struct option_group *groups, const char *word, const char *next,
		       struct error *error)
{
	if (!is_long_option(word))
		return error_set(error, -EINVAL, "there is no option '%s', as all begin with --",
				 word);

	const char *equals = strchr(word, '=');
	const char *text = equals != NULL ? equals + 1 : NULL;
	struct option option;
	char name[128];

	text_copy(name, min_u64(strcspn(word + 2, "=") + 1, sizeof(name)), word + 2);
	int err = option_find(groups, "--", name, &option, error);

	if (err < 0)
		return err;

	/* In "--key --read-only" the value was forgotten. */
	bool takes_next =
		text == NULL && option.spec->value != NULL && next != NULL && !is_long_option(next);

	err = option_set(&option, "--", takes_next ? next : text, error);
	return err < 0 ? err : 1 + takes_next;
}

/* Gathers the operands at the start of argv, behind the command's name. */
static int take_words(int argc, char **argv, const struct option_group *groups,
		      struct operands *operands, struct error *error)
{
	bool has_options = true;

	*operands = (struct operands){.values = argv + 1};
	for (int i = 1; i < argc;) {
		if (!has_options || argv[i][0] != '-' || argv[i][1] == '\0') {
			operands->values[operands->count++] = argv[i++];
		} else if (strcmp(argv[i], "--") == 0) {
			has_options = false;
			i++;
		} else {
			int taken = take_option(groups, argv[i], i + 1 < argc ? argv[i + 1] : NULL,
						error);

			if (taken < 0)
				return taken;
			i += taken;
		}
	}
	return 0;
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

/* These two work whatever else is on the line. */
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
	struct operands operands;
	struct error error;

	answer_help_or_version(command, argc, argv, groups);
	int err = take_words(argc, argv, groups, &operands, &error);

	if (err == 0 && operands.count < operands_min)
		err = error_set(&error, -EINVAL, "'%s' needs %s", command->name, command->operands);
	if (err == 0 && operands.count > operands_max)
		err = error_set(&error, -EINVAL, "'%s' is one argument too many",
				operands.values[operands_max]);
	if (err < 0)
		exit(command_misused(command, &error));
	return operands;
}

int command_misused(const struct command *command, const struct error *error)
{
	if (strchr(error->text, ';') != NULL)
		log_error("%s", error->text);
	else
		log_error("%s; see '%s %s --help'", error->text, program_invocation_short_name,
			  command->name);
	return EXIT_USAGE;
}

int command_failed(const struct error *error)
{
	log_error("%s", error->text);
	return EXIT_FAILED;
}

static int run_named(const struct command *const *commands, int argc, char **argv)
{
	struct suggestion suggestion = {.typed = argv[0]};

	for (; *commands != NULL; commands++) {
		if (strcmp((*commands)->name, argv[0]) == 0)
			return (*commands)->run(*commands, argc, argv);
		suggestion_consider(&suggestion, (*commands)->name);
	}
	if (suggestion.best != NULL)
		log_error("there is no command '%s'; did you mean '%s'?", argv[0], suggestion.best);
	else if (argv[0][0] == '-')
		log_error("a command must come before '%s'; see '%s --help'", argv[0],
			  program_invocation_short_name);
	else
		log_error("there is no command '%s'; see '%s --help'", argv[0],
			  program_invocation_short_name);
	return EXIT_USAGE;
}

/*
 * A file that took the number of a closed stdout or stderr would get our messages, and be replaced
 * when we go into the background. The stand-ins face the wrong way, so using them still fails.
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
	/* Both conditions then come back from the system call, as errors that can be answered. */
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
