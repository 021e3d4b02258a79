#include "client/daemon/process.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <systemd/sd-bus.h>
#include <systemd/sd-daemon.h>
#include <systemd/sd-login.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/cli/config.h"
#include "common/cli/log_output.h"

#define RUNTIME_VARIABLE "RDMA_NBD_RUNTIME_DIR"
#define SOCKET_PATH_BYTES sizeof(((struct sockaddr_un *)NULL)->sun_path)
#define SOCKET_NAME_BYTES sizeof("/client-4194304-99.sock")
#define OOM_SCORE_PATH "/proc/self/oom_score_adj"

#define SYSTEMD "org.freedesktop.systemd1"
#define SYSTEMD_PATH "/org/freedesktop/systemd1"
#define SCOPE_PREFIX "rdma-nbd-client-"
#define SCOPE_START_TIMEOUT (25 * SECOND)
#define SCOPE_STOP_TIMEOUT (60 * SECOND)

enum {
	SCOPE_PAUSE_US = 10 * 1000
};

/* systemd. */

/* Through root's private socket, which needs no D-Bus daemon, and still works during a shutdown. */
static int connect_to_systemd(sd_bus **bus)
{
	int err = sd_bus_new(bus);

	if (err >= 0)
		err = sd_bus_set_address(*bus, "unix:path=/run/systemd/private");
	return err < 0 ? err : sd_bus_start(*bus);
}

static bool property_is(sd_bus *bus, const char *path, const char *interface, const char *name,
			const char *expected)
{
	char *value = NULL;
	bool is_equal = sd_bus_get_property_string(bus, SYSTEMD, path, interface, name, NULL,
						   &value) >= 0 &&
			strcmp(value, expected) == 0;

	free(value);
	return is_equal;
}

bool process_host_is_shutting_down(void)
{
	sd_bus *bus = NULL;
	bool is_stopping =
		connect_to_systemd(&bus) >= 0 &&
		property_is(bus, SYSTEMD_PATH, SYSTEMD ".Manager", "SystemState", "stopping");

	sd_bus_close_unref(bus);
	return is_stopping;
}

/* A unit's main process is killed wherever it is, and a forking unit lasts only as long as that. */
static bool is_main_process(sd_bus *bus, const char *unit)
{
	char *path = NULL;
	uint32_t main_pid = 0;

	if (sd_bus_path_encode(SYSTEMD_PATH "/unit", unit, &path) < 0)
		return false;
	sd_bus_get_property_trivial(bus, SYSTEMD, path, SYSTEMD ".Service", "MainPID", NULL, 'u',
				    &main_pid);

	bool is_main = (pid_t)main_pid == getpid() ||
		       property_is(bus, path, SYSTEMD ".Service", "Type", "forking");

	free(path);
	return is_main;
}

static bool is_in_unit(const char *pattern)
{
	char *unit = NULL;
	bool is_match = sd_pid_get_unit(0, &unit) >= 0 && fnmatch(pattern, unit, FNM_EXTMATCH) == 0;

	free(unit);
	return is_match;
}

/* At shutdown the scope stops after remote disks' users and before the network, with no kill. */
static int enter_own_scope(sd_bus *bus)
{
	struct id unique = id_random();
	uint64_t deadline = clock_now() + SCOPE_START_TIMEOUT;
	char name[64];

	text_format(name, sizeof(name), SCOPE_PREFIX "%.8s.scope", id_text(&unique).text);

	/* clang-format off */
	int err = sd_bus_call_method(
		bus, SYSTEMD, SYSTEMD_PATH, SYSTEMD ".Manager", "StartTransientUnit", NULL, NULL,
		"ssa(sv)a(sa(sv))", name, "fail", 7,
		"Description", "s", "rdma-nbd client",
		"PIDs", "au", 1, (uint32_t)getpid(),
		"After", "as", 2, "network.target", "rdma-nbd-server.service",
		"Before", "as", 2, "remote-fs-pre.target", "remote-fs.target",
		"SendSIGKILL", "b", false,
		"TimeoutStopUSec", "t", (uint64_t)(SCOPE_STOP_TIMEOUT / MICROSECOND),
		"CollectMode", "s", "inactive-or-failed", 0);
	/* clang-format on */

	for (; err >= 0 && !is_in_unit(name); usleep(SCOPE_PAUSE_US))
		if (clock_now() > deadline)
			err = -ETIMEDOUT;
	return err;
}

/* systemd ends a job's or a login's processes with it. A scope of the user's own making stays. */
static int leave_job(struct error *error)
{
	sd_bus *bus = NULL;
	char *unit = NULL;

	if (geteuid() != 0 || sd_booted() <= 0 || !is_in_unit("@(*.service|session-*.scope)"))
		return 0;

	int err = sd_pid_get_unit(0, &unit);

	if (err >= 0)
		err = connect_to_systemd(&bus);
	if (err >= 0 && !is_main_process(bus, unit))
		err = enter_own_scope(bus);
	if (err < 0)
		error_set(
			error, err,
			"systemd would end the client along with %s, and gives it no scope of its "
			"own (%s); use rdma-nbd-disk@.service or rdma-nbd-serve@.socket",
			unit ?: "its job", strerror(-err));
	sd_bus_close_unref(bus);
	free(unit);
	return err < 0 ? err : 0;
}

void process_escape_kill(void)
{
	struct error error;

	if (leave_job(&error) < 0)
		log_limited(LOG_LEVEL_WARNING, "%s", error.text);
}

bool process_run_program(const char *const *arguments)
{
	pid_t child;
	int status = -1;

	if (posix_spawn(&child, arguments[0], NULL, NULL, (char *const *)arguments, environ) == 0)
		waitpid(child, &status, 0);
	return status == 0;
}

/* The background. */

static _Noreturn void await_child(pid_t child, int fd)
{
	uint8_t status_so_far;
	int status = 0;

	if (read(fd, &status_so_far, 1) == 1)
		_exit(status_so_far);
	waitpid(child, &status, 0);
	if (WIFSIGNALED(status))
		log_error("the client was ended by signal %d before it was ready; see dmesg",
			  WTERMSIG(status));
	_exit(WIFEXITED(status) && WEXITSTATUS(status) != 0 ? WEXITSTATUS(status) : EXIT_FAILED);
}

int process_fork(struct process *process, bool is_successor, struct error *error)
{
	int fds[2];

	if (is_successor) {
		log_use_syslog();
		return 0;
	}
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
	if (geteuid() != 0 && is_in_unit("!(user@*).service"))
		log_warning("only root's client can leave the systemd service that starts it, and "
			    "this one ends with it; use rdma-nbd-serve@.socket to outlast that");

	int err = leave_job(error);

	if (is_in_unit(SCOPE_PREFIX "*"))
		unsetenv("NOTIFY_SOCKET");
	return err;
}

static void enter_background(struct process *process, uint8_t exit_status)
{
	int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);

	prctl(PR_SET_PDEATHSIG, 0);
	setsid();
	log_use_syslog();
	for (int fd = STDIN_FILENO; null_fd >= 0 && fd <= STDERR_FILENO; fd++)
		dup2(null_fd, fd);
	fd_close(&null_fd);
	if (write(process->parent_fd, &exit_status, 1) < 0)
		log_warning("the command that started the client has ended early; stop the client "
			    "if it is unwanted");
	fd_close(&process->parent_fd);
}

/* The working directory. */

/* On failure the path stays as it is. `size` limits the new path, with its terminator. */
static int make_absolute(const char **path, size_t size, struct config_files *texts,
			 struct error *error)
{
	const char *absolute;

	if (*path == NULL || **path == '\0' || **path == '/')
		return 0;

	int err = config_absolute_path(texts, *path, &absolute, error);

	if (err == 0 && strlen(absolute) >= size)
		err = error_set(error, -ENAMETOOLONG,
				"the whole path of %s is too long; give a short, absolute one",
				*path);
	if (err == 0)
		*path = absolute;
	return err;
}

static int make_options_absolute(struct client_settings *settings, const char *socket_option,
				 const char **socket, struct error *error)
{
	const struct {
		const char *name;
		const char **path;
		size_t size;
	} options[] = {
		{"key", &settings->route.security.key, PATH_MAX},
		{"pidfile", &settings->service.pidfile, PATH_MAX},
		{"state-dir", &settings->service.state_dir, PATH_MAX},
		{"control", &settings->service.control, SOCKET_PATH_BYTES},
		{socket_option, socket, SOCKET_PATH_BYTES},
	};
	int err = 0;

	for (size_t i = 0; i < ARRAY_LENGTH(options) && err == 0; i++) {
		if (options[i].path == NULL)
			continue;

		const char *given = *options[i].path;

		err = make_absolute(options[i].path, options[i].size, &settings->texts, error);
		if (*options[i].path != given)
			client_settings_rewrite_option(settings, options[i].name, *options[i].path);
	}
	return err;
}

void process_leave_directory(struct client_settings *settings, const char *socket_option,
			     const char **socket)
{
	const char *runtime = getenv(RUNTIME_VARIABLE);
	struct error error;
	int err = make_options_absolute(settings, socket_option, socket, &error);

	if (err == 0)
		err = make_absolute(&runtime, SOCKET_PATH_BYTES - SOCKET_NAME_BYTES,
				    &settings->texts, &error);
	if (err == 0 && runtime != NULL)
		setenv(RUNTIME_VARIABLE, runtime, 1);
	if (err == 0 && chdir("/") < 0)
		err = error_set(&error, -errno, "cannot change to /: %s; check its permissions",
				strerror(errno));
	if (err < 0)
		log_warning("the client keeps its working directory busy: %s", error.text);
}

/* Memory. */

int process_protect_from_oom(struct process *process)
{
	int flusher_result = prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0) == 0 ? 0 : -errno;
	int err = host_read_text(OOM_SCORE_PATH, process->inherited_oom,
				 sizeof(process->inherited_oom));

	if (err == 0)
		err = host_write_text(OOM_SCORE_PATH, "-1000");
	return err < 0 ? err : flusher_result;
}

int process_ready(struct process *process, struct service *service, const char *variable,
		  const char *value, struct error *error)
{
	bool starts_command = service->settings.run != NULL;

	/* The command would inherit the protection. If these fail, there is none. */
	if (starts_command) {
		prctl(PR_SET_IO_FLUSHER, 0, 0, 0, 0);
		host_write_text(OOM_SCORE_PATH, process->inherited_oom);
	}

	int err = service_ready(service, variable, value, error);

	if (starts_command)
		process_protect_from_oom(process);
	if (err == 0 && process->parent_fd > 0)
		enter_background(process, (uint8_t)service->exit_status);
	return err;
}
