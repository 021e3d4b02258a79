/* A disk's config file, for `attach` and `serve`. */
#pragma once

#include "common/cli/config/apply.h"

/* --config, for --help. */
extern const struct option_spec client_config_options[];

/*
 * Puts the file's targets and settings in the place of --config FILE, if that is on the command
 * line. So `restart` repeats the settings in force, whatever has become of the file. They are
 * checked against `groups`, and the new words belong to `files`.
 */
int client_config_expand(struct config_files *files, const struct option_group *groups, int *argc,
			 char ***argv, struct error *error);
