#include "client/daemon/successor.h"

#include <ctype.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/daemon/targets.h"
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/log_output.h"

/* Programs of different releases must agree on these. The first socket is -1 if there is none. */
#define HANDOVER_VARIABLE "RDMA_NBD_RESTART"        /* LOCKFILE_FD FIRST_SOCKET_FD SUBJECT */
#define SOCKETS_VARIABLE "RDMA_NBD_RESTART_SOCKETS" /* " FD FLAGS" for each of the others */
#define TRIAL_VARIABLE "RDMA_NBD_TRIAL"             /* TARGET_INDEX IS_WRITER EXPORT_ID */

#define TRIAL_TIMEOUT (20 * SECOND)

/* A copy of `words` that has `count` more at `place`, for the caller to fill in. */
static char **widen(struct config_files *texts, char *const *words, size_t place, size_t count)
{
	size_t length = words_count(words);
	char **copy = (char **)config_files_allocate(texts, (length + count + 1) * sizeof(char *));

	memcpy(copy, words, place * sizeof(char *));
	memcpy(copy + place + count, words + place, (length + 1 - place) * sizeof(char *));
	return copy;
}

/* Each target names its export, since the server may have gained another by now. */
static void pass_on_settings(struct client_settings *settings,
			     const struct client_session_status *status)
{
	uint64_t timeout = settings->reconnect_timeout;
	char text[32] = "forever", *targets[WIRE_PATHS_MAX];

	if (timeout != FOREVER)
		text_format(text, sizeof(text), "%" PRIu64 "ms", timeout / MILLISECOND);
	client_settings_rewrite_option(settings, "reconnect-timeout", text);
	for (unsigned i = 0; i < status->path_count; i++)
		targets[i] = config_files_format(&settings->texts, "%s",
						 client_session_target_text(status, i).text);
	client_settings_rewrite_targets(settings, (struct operands){targets, status->path_count});
}

/* The trial, in the predecessor. */

/* The child leads a process group, so that a cancel also ends what a wrapper has started. */
static int spawn_child(struct trial *trial, int log_fd, pid_t *child)
{
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
	sigset_t none;

	sigemptyset(&none);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
	posix_spawn_file_actions_adddup2(&actions, log_fd, STDERR_FILENO);

	int err = -posix_spawn(child, trial->binary, &actions, &attributes, trial->arguments,
			       trial->environment);

	posix_spawn_file_actions_destroy(&actions);
	posix_spawnattr_destroy(&attributes);
	return err;
}

/* Quotes the child's last error, if it has logged one. */
static int explain_failure(const struct trial *trial, int err, int log_fd, struct error *error)
{
	char log[4096] = "";
	const char *line =
		pread(log_fd, log, sizeof(log) - 1, 0) > 0 ? strstr(log, "error: ") : NULL;

	if (line == NULL)
		return error_set(error, err, "%s does not run (%s); install a working binary there",
				 trial->binary, strerror(-err));
	line += strlen("error: ");
	return error_set(error, err, "%.*s", (int)strcspn(line, "\n"), line);
}

/* Leaves the child unreaped, so that its id stays ours until the main loop has heard of its end. */
static int run_trial(struct blocking_call *call, struct error *error)
{
	struct trial *trial = container_of(call, struct trial, call);
	siginfo_t end = {0};
	pid_t child = 0;

	if (trial->lease_file != NULL && eaccess(trial->lease_file, W_OK) < 0)
		return error_set(
			error, -errno,
			"a new client could not write %s: %s; fix that, or stop the client "
			"and start another",
			trial->lease_file, strerror(errno));

	int log_fd = memfd_create("trial", MFD_CLOEXEC);
	int err = log_fd < 0 ? -errno : spawn_child(trial, log_fd, &child);

	if (err == 0) {
		trial->child = child;
		if (trial->is_cancelled)
			kill(-child, SIGKILL);
		if (waitid(P_PID, (id_t)child, &end, WEXITED | WNOWAIT) < 0 || end.si_status != 0)
			err = -ENOEXEC;
	}
	if (err < 0)
		explain_failure(trial, err, log_fd, error);
	fd_close(&log_fd);
	return err;
}

static void on_trial_ended(struct blocking_call *call, int result, const struct error *error)
{
	struct trial *trial = container_of(call, struct trial, call);

	if (trial->child > 0)
		waitpid(trial->child, NULL, WNOHANG);
	trial->child = 0;
	timer_stop(&trial->deadline);
	if (!trial->is_cancelled)
		trial->done(trial, result, error);
}

static void on_deadline(struct timer *timer)
{
	struct trial *trial = container_of(timer, struct trial, deadline);
	struct error error;

	trial_cancel(trial);
	error_set(&error, -ETIMEDOUT,
		  "%s has not reached the server within %s; install a working binary there",
		  trial->binary, duration_text(TRIAL_TIMEOUT).text);
	trial->done(trial, -ETIMEDOUT, &error);
}

int trial_start(struct trial *trial, struct client_settings *settings,
		struct client_session *session, struct service *service, struct error *error)
{
	struct client_session_status status = client_session_status(session);
	const struct volume *volume = client_session_volume(session);
	unsigned path = 0;

	if (trial->call.is_running)
		return error_set(error, -EBUSY,
				 "an earlier try of %s has not ended yet; check its file system",
				 settings->binary);
	while (path + 1 < status.path_count && !status.paths[path].is_up)
		path++;
	pass_on_settings(settings, &status);
	text_format(trial->variable, sizeof(trial->variable), TRIAL_VARIABLE "=%u %d %s", path,
		    !volume->is_read_only, id_text(&volume->id).text);
	trial->environment = widen(&settings->texts, environ, 0, 1);
	trial->environment[0] = trial->variable;
	trial->arguments = widen(&settings->texts, settings->arguments, 2, 1);
	trial->arguments[2] = (char *)"--check";
	trial->binary = settings->binary;
	trial->lease_file = status.lease_file != NULL
				    ? config_files_format(&settings->texts, "%s", status.lease_file)
				    : NULL;
	trial->is_cancelled = false;
	trial->deadline.expired = on_deadline;
	timer_start(&trial->deadline, service->main_loop, TRIAL_TIMEOUT);
	blocking_call_start(&trial->call, service->main_loop, run_trial, on_trial_ended);
	return 0;
}

bool trial_is_running(const struct trial *trial)
{
	return trial->call.is_running && !trial->is_cancelled;
}

void trial_cancel(struct trial *trial)
{
	trial->is_cancelled = true;
	timer_stop(&trial->deadline);
	if (trial->child > 0)
		kill(-trial->child, SIGKILL);
}

/* The trial, in the new binary. */

static int try_saving(const struct client_settings *settings, struct error *error)
{
	struct state_directory directory;
	struct state_file *file;
	char name[32];
	int err = service_state_directory(&settings->service, &directory, error);

	text_format(name, sizeof(name), "trial-%d", getppid());
	if (err == 0)
		err = directory.state_store.open(&directory.state_store, name, STATE_FILE_CREATE,
						 &file, error);
	if (err != 0)
		return err;
	err = state_json_save(file, state_json_create(), error);
	file->close(file, true);
	return err;
}

int trial_perform(const struct client_settings *settings, struct error *error)
{
	char *text = getenv(TRIAL_VARIABLE);
	struct listed_export found;
	struct id export;

	if (text == NULL)
		return 0;

	unsigned long index = strtoul(text, &text, 10);
	bool is_writer = strtoul(text, &text, 10) != 0;

	if (index >= settings->target_count || !id_parse(text + strspn(text, " "), &export))
		return error_set(error, -EINVAL,
				 TRIAL_VARIABLE " was not set by a restart; unset it");

	int err = target_look_up(settings, (unsigned)index, &found, error);

	if (err == 0 && !id_equal(&found.id, &export))
		err = error_set_reason(error, REASON_DIFFERENT_EXPORT,
				       "the target now leads to another export; check the server");
	if (err == 0 && is_writer && found.is_read_only)
		err = error_set_reason(
			error, REASON_NOT_ALLOWED,
			"the server would not let a new client write; check its key, "
			"and the export's --allow");
	return err == 0 && is_writer ? try_saving(settings, error) : err;
}

/* The hand-over. */

static void set_inheritable(const struct handover *handover, bool is_inheritable)
{
	fcntl(handover->lockfile_fd, F_SETFD, is_inheritable ? 0 : FD_CLOEXEC);
	for (unsigned i = 0; i < handover->socket_count; i++)
		fcntl(handover->socket_fds[i], F_SETFD, is_inheritable ? 0 : FD_CLOEXEC);
}

void successor_run(struct client_settings *settings, struct client_session *session,
		   const struct handover *handover)
{
	struct client_session_status status = client_session_status(session);
	char first[160], others[64 + 24 * HANDOVER_SOCKETS_MAX] = SOCKETS_VARIABLE "=";
	char **environment = widen(&settings->texts, environ, 0, 2);

	pass_on_settings(settings, &status);
	text_format(first, sizeof(first), HANDOVER_VARIABLE "=%d %d %s", handover->lockfile_fd,
		    handover->socket_count > 0 ? handover->socket_fds[0] : -1, handover->subject);
	for (unsigned i = 1; i < handover->socket_count; i++)
		text_append(others, sizeof(others), " %d %u", handover->socket_fds[i],
			    handover->socket_flags[i]);
	environment[0] = first;
	environment[1] = others;
	set_inheritable(handover, true);
	log_info("restarting as %s", settings->binary);
	log_flush();
	execve(settings->binary, settings->arguments, environment);
	log_error("cannot run %s: %s; starting the old binary again", settings->binary,
		  strerror(errno));
	log_flush();
	execve(OWN_BINARY, settings->arguments, environment);
	log_error("cannot run that either: %s; start a new client", strerror(errno));
	log_flush();
	_exit(EXIT_FAILED);
}

static void add_socket(struct handover *handover, long fd, long flags)
{
	if (fd < 0 || handover->socket_count == HANDOVER_SOCKETS_MAX)
		return;
	handover->socket_fds[handover->socket_count] = (int)fd;
	handover->socket_flags[handover->socket_count++] = (unsigned)flags;
}

bool successor_inherit(struct handover *handover)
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
