/* The text of --help, on stdout. */
#pragma once

#include "common/cli/options.h"

void help_print_program(const char *summary, const struct command *const *commands);
void help_print_command(const struct command *command, const struct option_group *groups);
