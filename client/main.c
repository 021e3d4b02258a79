#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "client/cmd/commands.h"
#include "common/cli/service.h"

/*
 * Decodes each \xNN, for our units. The disk "my-vm" may be the unit rdma-nbd-disk@my-vm or, from
 * systemd-escape, @my\x2dvm. Neither of systemd's specifiers serves both: %i keeps the escape, and
 * %I turns a plain dash into a slash.
 */
static void unescape(char *word)
{
	for (char *at = word; (at = strstr(at, "\\x")) != NULL; at++) {
		if (!isxdigit((unsigned char)at[2]) || !isxdigit((unsigned char)at[3]))
			continue;
		*at = (char)strtoul((char[]){at[2], at[3], '\0'}, NULL, 16);
		memmove(at + 1, at + 4, strlen(at + 4) + 1);
	}
}

int main(int argc, char **argv)
{
	static const struct command *const commands[] = {
		&serve_command,
		&attach_command,
		&detach_command,
		&stop_command,
		&restart_command,
		&client_status_command,
		&client_set_command,
		&list_command,
		&bench_command,
		&client_doctor_command,
		NULL,
	};

	program_init();
	if (argc > 1 && strcmp(argv[1], "--unescape") == 0) {
		argc--;
		argv++;
		for (int i = 1; i < argc; i++)
			unescape(argv[i]);
	}
	return commands_run("Use a disk that rdma-nbd-server exports.", commands, argc, argv);
}
