#include "common/cli/service.h"

#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/host.h"
#include "common/base/log.h"
#include "common/base/thread.h"
#include "common/cli/control.h"
#include "common/cli/log_output.h"

/* What a program does to its process at start, and the library must leave alone. */

void program_init(void)
{
	struct rlimit limit;

	log_set_default_sink(&log_output);
	/* With an arena for each thread, helpers would keep the memory of old links. */
	mallopt(M_ARENA_MAX, 1);
	if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(RLIMIT_MEMLOCK, &limit);
	}
}

/* --cpus, which both programs share. */

/* Goes by the main thread, which is never confined. */
static cpu_set_t usable_part(const cpu_set_t *cpus)
{
	cpu_set_t usable = {0};

	sched_getaffinity(getpid(), sizeof(usable), &usable);
	CPU_AND(&usable, &usable, cpus);
	return usable;
}

int option_cpus(const struct option_spec *spec, const char *text, void *field, struct error *error)
{
	cpu_set_t cpus = {0};

	if (strchr(text, ' ') != NULL)
		return error_set(error, -EINVAL,
				 "'%s' has a space in it; write a list such as 0-7,16", text);
	if (strcmp(text, "all") != 0 && !cpus_add_list(&cpus, text))
		return error_set(error, -EINVAL,
				 "'%s' is not a list of CPUs; give one such as 0-7,16, or all",
				 text);

	cpu_set_t usable = usable_part(&cpus);

	if (!CPU_EQUAL(&usable, &cpus))
		return error_set(error, -EINVAL,
				 "'%s' has a CPU that this process may not use; check 'lscpu', "
				 "and any taskset, CPUAffinity= or cpuset",
				 text);
	*(const char **)field = text;
	return 0;
}

static cpu_set_t default_cpus(void)
{
	cpu_set_t near = cpus_near_cards("*");
	cpu_set_t cpus = usable_part(&near);
	unsigned count = (unsigned)CPU_COUNT(&cpus);

	if (count == 0 || count == host_cpu_count())
		return (cpu_set_t){0};
	log_info("I/O keeps to the CPUs near the RDMA card, %u of %u; --cpus chooses others", count,
		 host_cpu_count());
	return cpus;
}

void placement_apply(const char *list, bool uses_rdma)
{
	cpu_set_t cpus = {0};

	if (list == NULL && uses_rdma)
		cpus = default_cpus();
	else if (list != NULL && strcmp(list, "all") != 0)
		cpus_add_list(&cpus, list);
	thread_confine_new(&cpus);
}

#define FIELD(name) .offset = offsetof(struct service_settings, name)

const struct option_spec service_options[] = {
	{"wait", "TIME", "keep trying at start for a missing address, server or lease",
	 option_duration, FIELD(wait)},
	{"run", "COMMAND", "run it once ready, and exit with its status", option_text, FIELD(run)},
	{"pidfile", "FILE", "written once ready", option_text, FIELD(pidfile), .is_path = true},
	{"control", "SOCKET", "the control socket, in place of the default one", option_text,
	 FIELD(control), .is_path = true},
	{"state-dir", "DIR", "where leases are remembered", option_text, FIELD(state_dir),
	 .is_path = true},
	{0},
};

static void set_exit_status(struct service *service, int status)
{
	if (service->exit_status == EXIT_OK)
		service->exit_status = status;
}

void service_fail(struct service *service, const struct error *error)
{
	log_error("%s", error->text);
	set_exit_status(service, EXIT_FAILED);
}

void service_notify(const char *state)
{
	int err = sd_notify(false, state);

	if (err < 0)
		log_warning("cannot notify systemd: %s; check the unit's NotifyAccess=",
			    strerror(-err));
}

static int send_status(struct blocking_call *call, struct error *error)
{
	service_notify(container_of(call, struct service, status.call)->status.sent);
	return 0;
}

static void send_newest_status(struct service *service);

static void on_status_sent(struct blocking_call *call, int result, const struct error *error)
{
	struct service *service = container_of(call, struct service, status.call);

	send_newest_status(service);
	wait_group_done(&service->status.sending, service->main_loop);
}

/* sd_notify() blocks while systemd is stuck, and systemd may be waiting for our own disk. */
static void send_newest_status(struct service *service)
{
	struct service_status *status = &service->status;

	if (status->call.is_running || strcmp(status->sent, status->newest) == 0)
		return;
	text_copy(status->sent, sizeof(status->sent), status->newest);
	wait_group_add(&status->sending);
	blocking_call_start(&status->call, service->main_loop, send_status, on_status_sent);
}

void service_show_status(struct service *service, const char *text)
{
	char escaped[sizeof(service->status.newest) - sizeof("STATUS=")];

	text_escape(escaped, sizeof(escaped), text);
	text_format(service->status.newest, sizeof(service->status.newest), "STATUS=%s", escaped);
	send_newest_status(service);
}

static void ask_to_stop(struct service *service)
{
	if (service->stop_count++ == 0)
		service_notify("STOPPING=1");
	service->events->stop(service);
}

static void stop_for_signal(struct service *service, int signal_number)
{
	log_info("stopping on SIG%s", sigabbrev_np(signal_number));
	ask_to_stop(service);
}

static void reap_child(struct service *service)
{
	int status;

	if (service->child <= 0 || waitpid(service->child, &status, WNOHANG) != service->child)
		return;
	service->child = 0;
	set_exit_status(service, WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
	ask_to_stop(service);
}

/*
 * A second signal forces the stop, which can drop unflushed data. But systemd repeats SIGTERM when
 * a stop takes long, and adds SIGHUP when it ends a login, and neither must force it.
 */
static bool is_repeat_by_systemd(const struct service *service, const struct signalfd_siginfo *info)
{
	return service->stop_count > 0 && (info->ssi_signo == SIGHUP || info->ssi_pid == 1);
}

static void on_signals(struct watch *watch, unsigned events)
{
	struct service *service = container_of(watch, struct service, signals);
	struct signalfd_siginfo info;

	while (read(service->signal_fd, &info, sizeof(info)) == sizeof(info)) {
		service->is_stopped_by_init |= info.ssi_signo == SIGTERM && info.ssi_pid == 1;
		if (info.ssi_signo == SIGCHLD)
			reap_child(service);
		else if (info.ssi_signo != SIGTERM && info.ssi_signo != SIGINT &&
			 info.ssi_signo != SIGHUP)
			service->other_signal(service, (int)info.ssi_signo);
		else if (info.ssi_signo == SIGHUP && service->events->reload != NULL)
			service->events->reload(service);
		else if (service->child > 0)
			kill(service->child, (int)info.ssi_signo); /* we stop once it exits */
		else if (!is_repeat_by_systemd(service, &info))
			stop_for_signal(service, (int)info.ssi_signo);
	}
}

static bool is_ignored(int signal_number)
{
	struct sigaction action;

	return sigaction(signal_number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

static int catch_signals(struct service *service, struct error *error)
{
	sigset_t *caught = &service->caught;

	sigemptyset(caught);
	sigaddset(caught, SIGTERM);
	sigaddset(caught, SIGINT);
	sigaddset(caught, SIGCHLD);
	if (service->events->reload != NULL || !is_ignored(SIGHUP)) /* nohup */
		sigaddset(caught, SIGHUP);
	signal(SIGCHLD, SIG_DFL);
	pthread_sigmask(SIG_BLOCK, caught, NULL);
	service->signal_fd = signalfd(-1, caught, SFD_NONBLOCK | SFD_CLOEXEC);
	if (service->signal_fd < 0)
		return error_set(error, -errno, "cannot catch signals: %s; check 'ulimit -n'",
				 strerror(errno));
	service->signals.ready = on_signals;
	watch_start(&service->signals, service->main_loop, service->signal_fd, POLLIN);
	return 0;
}

void service_catch_signal(struct service *service, int number)
{
	sigaddset(&service->caught, number);
	pthread_sigmask(SIG_BLOCK, &service->caught, NULL);
	signalfd(service->signal_fd, &service->caught, 0);
}

static void raise_descriptor_limit(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(RLIMIT_NOFILE, &limit);
	}
}

int service_state_directory(const struct service_settings *settings,
			    struct state_directory *directory, struct error *error)
{
	int err = state_directory_init(directory, settings->state_dir, error);

	directory->setting_name = "--state-dir";
	return err < 0 ? error_prefix(error, err, "--state-dir") : 0;
}

int service_open(struct service *service, const struct service_settings *settings,
		 const struct service_events *events, struct error *error)
{
	*service = (struct service){.settings = *settings, .events = events, .signal_fd = -1};
	raise_descriptor_limit();

	int err = log_start_writer(error);

	if (err == 0)
		err = service_state_directory(settings, &service->state, error);
	if (err == 0)
		err = loop_create(&service->main_loop, error);
	return err < 0 ? err : catch_signals(service, error);
}

int service_listen(struct service *service, const char *role,
		   const struct control_handler *handlers, void *context, struct error *error)
{
	const char *given = service->settings.control;
	struct socket_path path;
	int err = given != NULL ? 0 : control_directory_reserve(role, &path, error);

	if (err == 0)
		err = control_open(&service->control, service->main_loop,
				   given != NULL ? given : path.text, handlers, context, error);
	if (err == 0 || given != NULL)
		return err;
	log_warning("running with no control socket, out of reach of 'status': %s", error->text);
	return 0;
}

int service_close(struct service *service)
{
	control_close(&service->control);
	if (service->has_pidfile)
		unlink(service->settings.pidfile);
	watch_stop(&service->signals);
	wait_group_await(&service->status.sending, service->main_loop);
	fd_close(&service->signal_fd);
	loop_destroy(service->main_loop);
	log_flush();
	return service->exit_status;
}

/* A mistyped --pidfile must not overwrite an image. */
static bool may_replace_with_pidfile(const char *path)
{
	struct stat status;
	char text[32];

	if (lstat(path, &status) != 0)
		return true;
	return S_ISREG(status.st_mode) && host_read_text(path, text, sizeof(text)) == 0 &&
	       status.st_size <= (off_t)strspn(text, "0123456789") + 1;
}

static int write_pidfile(const char *path, bool is_trial, struct error *error)
{
	struct file_draft draft = {
		.path = path, .mode = 0644, .has_rivals = true, .is_volatile = true};
	char text[16];

	if (!may_replace_with_pidfile(path))
		return error_set(error, -EEXIST,
				 "%s exists and is not a pid file; choose another --pidfile", path);
	text_format(text, sizeof(text), "%d\n", getpid());

	int err = file_draft_write(&draft, text, strlen(text));

	if (err == 0 && fchmod(draft.fd, draft.mode) < 0)
		err = -errno;
	if (is_trial)
		file_draft_discard(&draft);
	else
		err = file_draft_commit(&draft, err);
	fd_close(&draft.fd);
	if (err == 0)
		return 0;
	return error_set(error, err,
			 "cannot write %s: %s; fix its directory, or choose another --pidfile",
			 path, strerror(-err));
}

int service_check_pidfile(const struct service_settings *settings, struct error *error)
{
	return settings->pidfile != NULL ? write_pidfile(settings->pidfile, true, error) : 0;
}

/* The variable goes in through env(1), since setenv() is not safe beside threads. */
static int spawn_command(struct service *service, char *assignment, struct error *error)
{
	char env[] = "env", shell[] = "/bin/sh", option[] = "-c";
	char *arguments[] = {env, assignment, shell, option, (char *)service->settings.run, NULL};
	posix_spawnattr_t attributes;
	sigset_t none, ignored;

	sigemptyset(&none);
	sigemptyset(&ignored);
	sigaddset(&ignored, SIGPIPE);
	sigaddset(&ignored, SIGXFSZ);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setsigdefault(&attributes, &ignored);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

	int err = -posix_spawn(&service->child, "/usr/bin/env", NULL, &attributes, arguments,
			       environ);

	posix_spawnattr_destroy(&attributes);
	if (err < 0)
		return error_set(error, err,
				 "cannot start the --run command: %s; check 'ulimit -u'",
				 strerror(-err));
	return 0;
}

int service_ready(struct service *service, const char *variable, const char *value,
		  struct error *error)
{
	char assignment[PATH_MAX];

	log_flush();
	if (service->settings.pidfile != NULL) {
		int err = write_pidfile(service->settings.pidfile, false, error);

		if (err < 0)
			return err;
		service->has_pidfile = true;
	}
	service_notify("READY=1");
	text_format(assignment, sizeof(assignment), "%s=%s", variable, value);
	return service->settings.run != NULL ? spawn_command(service, assignment, error) : 0;
}

struct pause {
	struct timer timer;
	struct loop *loop;
};

static void end_pause(struct timer *timer)
{
	loop_stop(container_of(timer, struct pause, timer)->loop);
}

bool service_pause(struct service *service, uint64_t duration)
{
	struct pause pause = {.timer.expired = end_pause, .loop = service->main_loop};

	/* The loop's clock has stood still while we were outside it. */
	timer_start(&pause.timer, pause.loop, clock_now() - loop_now(pause.loop) + duration);
	loop_run(pause.loop);
	timer_stop(&pause.timer);
	return service->stop_count == 0;
}

struct shell_word shell_word(const char *text)
{
	static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
				    "0123456789%+,-./:=@_";
	struct shell_word word = {""};

	if (text[0] != '\0' && text[strspn(text, plain)] == '\0') {
		text_copy(word.text, sizeof(word.text), text);
		return word;
	}
	text_append(word.text, sizeof(word.text), "'");
	for (; *text != '\0'; text++)
		if (*text == '\'')
			text_append(word.text, sizeof(word.text), "'\\''");
		else
			text_append(word.text, sizeof(word.text), "%c", *text);
	text_append(word.text, sizeof(word.text), "'");
	return word;
}
