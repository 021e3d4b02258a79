/* Commands and options as tables, which serve the command line, config files and --help alike. */
#pragma once

#include "common/base/error.h"
#include "common/base/util.h"

enum exit_status {
	EXIT_OK = 0,
	EXIT_FAILED = 1,
	EXIT_USAGE = 2,
};

enum {
	OPTIONS_MAX = 64 /* of one command */
};

struct json_object;
struct option_spec;

/* Stores `text` in `field`. Text is borrowed, and must outlive the settings. */
typedef int option_parse_fn(const struct option_spec *spec, const char *text, void *field,
			    struct error *error);

struct option_spec {
	const char *name;  /* without dashes; NULL ends a table */
	const char *value; /* its name in --help; NULL for a switch, which takes only =on or =off */
	const char *help;
	option_parse_fn *parse;
	size_t offset; /* of the field in the settings */
	uint64_t lowest, highest;
	bool is_path; /* in a config file, a relative value starts at that file's directory */
	const char *non_path_prefix; /* a value with this prefix is not a path */
	/* For a table that is also used to copy and compare settings. */
	size_t size; /* of the field */
	unsigned flags;
};

option_parse_fn option_switch;   /* bool */
option_parse_fn option_toggle;   /* enum toggle */
option_parse_fn option_text;     /* const char *, not empty */
option_parse_fn option_number;   /* unsigned, from lowest to highest */
option_parse_fn option_size;     /* uint64_t */
option_parse_fn option_duration; /* uint64_t */
option_parse_fn option_choice;   /* an enum, numbered as `value` lists them: "a|b|c" */

/* A table and the struct that it fills. An array of groups ends with NULL specs. */
struct option_group {
	const struct option_spec *specs;
	void *settings;
};

/* Sets one option by name. Fails with -ENOENT, and a suggestion, if there is none. */
int options_apply(const struct option_group *groups, const char *name, const char *text,
		  struct error *error);

struct command {
	const char *name;
	const char *operands; /* as --help shows them */
	const char *summary;
	const char *examples; /* lines, each ending in a newline */
	/* argv[0] is the command's name. Returns the exit status. */
	int (*run)(const struct command *command, int argc, char **argv);
};

struct operands {
	char **values;
	unsigned count;
};

/* Exits after --help, and on wrong usage, which includes a wrong number of operands. */
struct operands command_parse(const struct command *command, int argc, char **argv,
			      const struct option_group *groups, unsigned operands_min,
			      unsigned operands_max);

/* These log the sentence, and return the exit status. */
int command_misused(const struct command *command, const struct error *error);
int command_failed(const struct error *error);

/* Before commands_run(). If the command line has --json, a failure is then JSON on stdout too. */
void commands_offer_json(int argc, char **argv);
/* --json, for a command that has no other use for it. */
extern const struct option_spec json_options[];
#define JSON_OPTION_GROUP                                                                          \
	{                                                                                          \
		json_options, (void *)json_options                                                 \
	}
bool command_prints_json(void);
/* One line. Frees the object. */
void command_print_json(struct json_object *object);
/* Only with --json. command_failed() and its like do it themselves. */
void command_print_failure(const struct error *error);

/* All of main(). `commands` ends with NULL. */
int commands_run(const char *summary, const struct command *const *commands, int argc, char **argv);
