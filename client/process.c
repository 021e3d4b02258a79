#include "client/process.h"

#include <ctype.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/cli/log_output.h"

/* Programs of different releases must agree on these. The first socket is -1 if there is none. */
#define HANDOVER_VARIABLE "RDMA_NBD_RESTART"        /* LOCKFILE_FD FIRST_SOCKET_FD SUBJECT */
#define SOCKETS_VARIABLE "RDMA_NBD_RESTART_SOCKETS" /* " FD FLAGS" for each of the others */
#define OWN_BINARY "/proc/self/exe"

void process_init(struct process *process, int argc, char **argv)
{
	*process = (struct process){.parent_fd = -1};
	if (readlink(OWN_BINARY, process->binary, sizeof(process->binary) - 1) < 0)
		text_copy(process->binary, sizeof(process->binary), program_invocation_name);
	process->arguments = allocate(((size_t)argc + 2) * sizeof(char *));
	process->arguments[0] = program_invocation_name;
	memcpy(process->arguments + 1, argv, (size_t)argc * sizeof(char *));
}

static size_t count_words(char *const *words)
{
	size_t count = 0;

	while (words[count] != NULL)
		count++;
	return count;
}

/* The last of two flags wins anyway. Earlier ones are dropped so that the line does not grow. */
void process_set_option(struct process *process, const char *name, const char *value)
{
	size_t prefix_length = strlen("--=") + strlen(name);
	size_t flag_size = prefix_length + strlen(value) + 1;
	char *flag = allocate(flag_size);
	char **old = process->arguments;
	size_t count = count_words(old), kept = 0, i = 0;

	text_format(flag, flag_size, "--%s=%s", name, value);
	process->arguments = allocate((count + 2) * sizeof(char *));
	for (; i < count && strcmp(old[i], "--") != 0; i++)
		if (strncmp(old[i], flag, prefix_length) != 0)
			process->arguments[kept++] = old[i];
	process->arguments[kept++] = flag;
	memcpy(process->arguments + kept, old + i, (count - i) * sizeof(char *));
	free((void *)old);
}

/* By address, since an option's value may have the same text. */
static bool is_operand(struct operands operands, const char *word)
{
	for (unsigned i = 0; i < operands.count; i++)
		if (operands.values[i] == word)
			return true;
	return false;
}

void process_set_operands(struct process *process, struct operands given, struct operands words)
{
	char **old = process->arguments;
	size_t kept = 0;

	process->arguments = allocate((count_words(old) + words.count + 1) * sizeof(char *));
	for (size_t i = 0; old[i] != NULL; i++)
		if (!is_operand(given, old[i]))
			process->arguments[kept++] = old[i];
	memcpy(process->arguments + kept, words.values, words.count * sizeof(char *));
	free((void *)old);
}

static _Noreturn void await_child(pid_t child, int fd)
{
	char byte;
	int status = 0;

	if (read(fd, &byte, 1) == 1)
		_exit(EXIT_OK);
	waitpid(child, &status, 0);
	if (WIFSIGNALED(status))
		log_error("the client was ended by signal %d before it was ready; see dmesg",
			  WTERMSIG(status));
	_exit(WIFEXITED(status) && WEXITSTATUS(status) != 0 ? WEXITSTATUS(status) : EXIT_FAILED);
}

int process_fork(struct process *process, struct error *error)
{
	int fds[2];

	/* Whoever started us may be waiting for a pipe or a lock that we inherited. */
	closefrom(STDERR_FILENO + 1);
	signal(SIGCHLD, SIG_DFL);

	pid_t child = pipe2(fds, O_CLOEXEC) == 0 ? fork() : -1;

	if (child < 0)
		return error_set(error, -errno,
				 "cannot go into the background: %s; check 'ulimit -u'",
				 strerror(errno));
	close(fds[child > 0 ? 1 : 0]);
	if (child > 0)
		await_child(child, fds[0]);
	process->parent_fd = fds[1];
	prctl(PR_SET_PDEATHSIG, SIGTERM);
	return 0;
}

void process_enter_background(struct process *process)
{
	int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);

	prctl(PR_SET_PDEATHSIG, 0);
	setsid();
	log_use_syslog();
	for (int fd = STDIN_FILENO; null_fd >= 0 && fd <= STDERR_FILENO; fd++)
		dup2(null_fd, fd);
	fd_close(&null_fd);
	if (process->parent_fd >= 0 && write(process->parent_fd, "", 1) < 0)
		log_warning("the command that started the client has ended early; stop the client "
			    "if it is unwanted");
	fd_close(&process->parent_fd);
}

static void set_inheritable(const struct handover *handover, bool is_inheritable)
{
	fcntl(handover->lockfile_fd, F_SETFD, is_inheritable ? 0 : FD_CLOEXEC);
	for (unsigned i = 0; i < handover->socket_count; i++)
		fcntl(handover->socket_fds[i], F_SETFD, is_inheritable ? 0 : FD_CLOEXEC);
}

static void add_socket(struct handover *handover, long fd, long flags)
{
	if (fd < 0 || handover->socket_count == HANDOVER_SOCKETS_MAX)
		return;
	handover->socket_fds[handover->socket_count] = (int)fd;
	handover->socket_flags[handover->socket_count++] = (unsigned)flags;
}

bool process_inherit(struct handover *handover)
{
	char *text = getenv(HANDOVER_VARIABLE);

	*handover = (struct handover){.lockfile_fd = -1};
	if (text == NULL)
		return false;
	handover->lockfile_fd = (int)strtol(text, &text, 10);
	add_socket(handover, strtol(text, &text, 10), 0);
	text_copy(handover->subject, sizeof(handover->subject), text + strspn(text, " "));
	text = getenv(SOCKETS_VARIABLE);
	while (text != NULL && text[0] == ' ' && isdigit((unsigned char)text[1])) {
		long fd = strtol(text, &text, 10);

		add_socket(handover, fd, strtol(text, &text, 10));
	}
	unsetenv(HANDOVER_VARIABLE);
	unsetenv(SOCKETS_VARIABLE);
	set_inheritable(handover, false);
	return true;
}

static int run_help(const struct process *process)
{
	const char *const arguments[] = {process->binary, process->arguments[1], "--help", NULL};
	posix_spawn_file_actions_t actions;
	pid_t child;
	int status = 0;

	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);

	int err = -posix_spawn(&child, process->binary, &actions, NULL, (char *const *)arguments,
			       environ);

	posix_spawn_file_actions_destroy(&actions);
	if (err == 0 && (waitpid(child, &status, 0) < 0 || status != 0))
		err = -ENOEXEC;
	return err;
}

int process_check_successor(const struct process *process, struct error *error)
{
	int err = run_help(process);

	if (err < 0)
		return error_set(error, err,
				 "%s does not run (%s), so the old client carries on; install a "
				 "working binary there",
				 process->binary, strerror(-err));
	return 0;
}

void process_replace(const struct process *process, const struct handover *handover)
{
	char first[160], others[64 + 24 * HANDOVER_SOCKETS_MAX] = SOCKETS_VARIABLE "=";
	size_t count = count_words(environ);
	char **environment = allocate((count + 3) * sizeof(char *));

	text_format(first, sizeof(first), HANDOVER_VARIABLE "=%d %d %s", handover->lockfile_fd,
		    handover->socket_count > 0 ? handover->socket_fds[0] : -1, handover->subject);
	for (unsigned i = 1; i < handover->socket_count; i++)
		text_append(others, sizeof(others), " %d %u", handover->socket_fds[i],
			    handover->socket_flags[i]);
	memcpy(environment, environ, count * sizeof(char *));
	environment[count] = first;
	environment[count + 1] = others;
	set_inheritable(handover, true);
	log_flush();
	execve(process->binary, process->arguments, environment);
	log_error("cannot run %s: %s; starting the old binary again", process->binary,
		  strerror(errno));
	log_flush();
	execve(OWN_BINARY, process->arguments, environment);
	log_error("cannot run that either: %s; start a new client", strerror(errno));
	log_flush();
	_exit(EXIT_FAILED);
}
