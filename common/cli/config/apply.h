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
 * Sets every option of the section except those in `flags`, which may be NULL. Settings borrow
 * their text from `files`. Rewrites each entry as a flag would spell it: a switch becomes on or
 * off, and a relative path gets the directory of its config file in front.
 */
int config_apply(struct config_files *files, const struct config_section *section,
		 const struct option_group *groups, const struct command_words *flags,
		 struct error *error);

/* Makes `path` absolute, without resolving symbolic links. `files` owns the result. */
int config_absolute_path(struct config_files *files, const char *path, const char **absolute,
			 struct error *error);
