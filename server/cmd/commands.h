#pragma once

#include "common/cli/options.h"

extern const struct command export_command;
extern const struct command run_command;
extern const struct command server_status_command;
extern const struct command server_list_command;
extern const struct command add_command;
extern const struct command move_command;
extern const struct command remove_command;
extern const struct command resize_command;
extern const struct command server_set_command;
extern const struct command evict_command;
extern const struct command reload_command;
extern const struct command keys_command;
extern const struct command add_key_command;
extern const struct command revoke_key_command;
extern const struct command keygen_command;
extern const struct command server_doctor_command;
