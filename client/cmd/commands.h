#pragma once

#include "common/cli/options.h"

extern const struct command serve_command;
extern const struct command client_status_command;
extern const struct command client_set_command;
extern const struct command attach_command;
extern const struct command detach_command;
extern const struct command stop_command;
extern const struct command restart_command;
extern const struct command list_command;
extern const struct command bench_command;
extern const struct command client_doctor_command;
