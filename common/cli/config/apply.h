/* Gives a config file's settings to the tables that serve the command line. */
#pragma once

#include "common/cli/config/config_file.h"
#include "common/cli/options.h"

/* The words of a command line. Its flags win over a file. */
struct command_words {
	char *const *values;
	int count;
};

/* The index of the last --NAME or --NAME=VALUE, or 0. */
int command_words_find(const struct command_words *words, const char *name);

/*
 * Sets every option but those in `flags`, which may be NULL. Settings borrow their text from
 * `files`. Each entry is left as a flag would spell it: switches on or off, and paths, which are
 * relative to their file's directory, complete.
 */
int config_apply(struct config_files *files, const struct config_section *section,
		 const struct option_group *groups, const struct command_words *flags,
		 struct error *error);

/* `path` from the root, with symbolic links kept. */
int config_absolute_path(struct config_files *files, const char *path, const char **absolute,
			 struct error *error);
