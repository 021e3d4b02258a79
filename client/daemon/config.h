/* The command line and the config file of `attach` and `serve`. */
#pragma once

#include "client/daemon/client.h"

/* --config and --check. */
extern const struct option_spec client_config_options[];

/*
 * Fills in the settings, and what a predecessor has handed over. `groups` begins with
 * client_config_options. Returns EXIT_OK, or the status to exit with.
 */
int client_parse(struct client *client, const struct command *command, int argc, char **argv,
		 const struct option_group *groups);

/* For --check: prints the file as it was read, unless a start would fail. Gives the exit status. */
int client_check(const struct client_settings *settings);
