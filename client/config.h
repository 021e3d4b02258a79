/* A disk's config file, for `attach` and `serve`. */
#pragma once

#include "client/settings.h"
#include "common/cli/config/apply.h"

struct client_config {
	struct config_files files;
	bool only_checks;
};

/* --config and --check. */
extern const struct option_spec client_config_options[];

/*
 * Puts the file's targets and settings in the place of --config FILE, if that is on the command
 * line. So `restart` repeats the settings in force, whatever has become of the file. They are
 * checked against `groups`, and the new words belong to `files`.
 */
int client_config_expand(struct config_files *files, const struct option_group *groups, int *argc,
			 char ***argv, struct error *error);

/* For --check: prints the file as it was read, unless a start would fail. Returns the exit status.
 */
int client_config_check(const struct client_config *config, const struct client_settings *settings);
