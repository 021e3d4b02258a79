#pragma once

#include "common/cli/options.h"

extern const struct command export_command;
extern const struct command server_status_command;
extern const struct command keygen_command;
extern const struct command doctor_command;
