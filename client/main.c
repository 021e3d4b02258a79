#include <fcntl.h>
#include <unistd.h>

#include "client/commands.h"

/*
 * A file that took the number of a closed stdout or stderr would get our messages, and be replaced
 * when we go into the background. The stand-ins face the wrong way, so using them still fails.
 */
static void reserve_standard_descriptors(void)
{
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0)
			open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
}

int main(int argc, char **argv)
{
	static const struct command *const commands[] = {
		&serve_command,         &attach_command,
		&detach_command,        &restart_command,
		&client_status_command, &client_set_command,
		&list_command,          &bench_command,
		&doctor_command,        NULL,
	};

	reserve_standard_descriptors();
	return commands_run("Use a disk that rdma-nbd-server exports.", commands, argc, argv);
}
