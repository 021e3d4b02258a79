#include "client/device/deadline.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

struct outcome {
	int result;
	struct error error;
};

/* Whoever started us may wait for our output to end, so the child keeps none of it open. */
static _Noreturn void run_child(deadline_work_fn *work, const void *argument, int fd)
{
	int outcome_fd = STDERR_FILENO + 1, null_fd = open("/dev/null", O_RDWR);
	struct outcome outcome = {0};

	for (int standard = STDIN_FILENO; standard <= STDERR_FILENO; standard++)
		dup2(null_fd, standard);
	dup2(fd, outcome_fd);
	fcntl(outcome_fd, F_SETFD, FD_CLOEXEC);
	closefrom(outcome_fd + 1);
	outcome.result = work(argument, &outcome.error);
	_exit(write(outcome_fd, &outcome, sizeof(outcome)) < 0);
}

static int await_outcome(pid_t child, int fd, unsigned seconds, struct error *error)
{
	struct outcome outcome;

	if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, (int)seconds * 1000) <= 0)
		return -ETIME;

	ssize_t count = read(fd, &outcome, sizeof(outcome));

	waitpid(child, NULL, 0);
	if (count != sizeof(outcome))
		return error_set(error, -ECHILD,
				 "a helper process was killed; see dmesg, and try again");
	*error = outcome.error;
	return outcome.result;
}

int deadline_run(deadline_work_fn *work, const void *argument, unsigned seconds,
		 struct error *error)
{
	int fds[2] = {-1, -1};
	pid_t child = pipe2(fds, O_CLOEXEC) == 0 ? fork() : -1;
	int err = child < 0 ? -errno : 0;

	if (child == 0)
		run_child(work, argument, fds[1]);
	fd_close(&fds[1]);
	if (err < 0)
		error_set(error, err, "cannot start a helper process: %s; check 'ulimit -%c'",
			  strerror(-err), err == -EMFILE ? 'n' : 'u');
	else
		err = await_outcome(child, fds[0], seconds, error);
	fd_close(&fds[0]);
	return err;
}
