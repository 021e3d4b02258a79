#pragma once

#include "common/cli/control_client.h"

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

/* For `stop` and `restart`, which act on one client that the user must name. */
struct running_client {
	struct socket_path socket;
	int process_fd; /* readable once it has ended; -1 if that cannot be known */
	bool serves;    /* a device or a socket */
};

int running_client_parse(const struct command *command, int argc, char **argv,
			 const struct option_group *groups, struct control_target *program,
			 struct error *error);
int running_client_find(const struct control_target *program, struct running_client *client,
			struct error *error);
