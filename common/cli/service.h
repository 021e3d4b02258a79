/* What every long-running command has: a main loop, signals, a control socket and a pid file. */
#pragma once

#include <signal.h>
#include <sys/types.h>

#include "common/cli/control.h"
#include "common/cli/options.h"
#include "common/state/store.h"

/* What a program does to its process at start, and the library must leave alone. */

/* Logs to stderr, and raises the soft memlock limit to the hard one. */
void program_init(void);

/*
 * --cpus, which both programs share. It places the workers and the blocking pool. They are the
 * first to touch buffers and a card's queues, so the kernel puts those on the same NUMA node.
 */

#define CPUS_HELP "CPUs for I/O, such as 0-7,16 or all (default: near the RDMA card)"

option_parse_fn option_cpus; /* const char * */

/* Before any thread starts. `list` is from option_cpus(), or NULL for the default. */
void placement_apply(const char *list, bool uses_rdma);

struct service_settings {
	const char *run;
	const char *pidfile;
	const char *control;
	const char *state_dir;
	uint64_t wait;
};

extern const struct option_spec service_options[];

#define POLL_HELP "always spin for events, or with =off never (default: briefly, on a short queue)"

static inline enum spin_policy spin_policy_of(enum toggle poll)
{
	return poll == TOGGLE_DEFAULT ? SPIN_BRIEFLY : poll == TOGGLE_ON ? SPIN_ALWAYS : SPIN_NEVER;
}

struct service;

struct service_events {
	/* For each SIGTERM or SIGINT, and the end of --run; stop_count says how many so far. */
	void (*stop)(struct service *service);
	/* For SIGHUP. If NULL, SIGHUP calls stop(). */
	void (*reload)(struct service *service);
};

/* The line that `systemctl status` shows. */
struct service_status {
	char newest[800];
	char sent[800]; /* belongs to `call` while that runs */
	struct blocking_call call;
	struct wait_group sending;
};

struct service {
	struct service_settings settings;
	const struct service_events *events;
	struct loop *main_loop;
	struct state_directory state;
	struct control control;
	struct service_status status;
	int signal_fd;
	sigset_t caught;
	struct watch signals;
	void (*other_signal)(struct service *service, int number);
	pid_t child;
	bool has_pidfile;
	unsigned stop_count;
	bool is_stopped_by_init; /* process 1 has sent SIGTERM */
	int exit_status;         /* the first that is not 0 */
};

/* The state directory that the settings name, with errors that name --state-dir. */
int service_state_directory(const struct service_settings *settings,
			    struct state_directory *directory, struct error *error);

/* Call this before any thread starts. Call service_close() even if it fails. */
int service_open(struct service *service, const struct service_settings *settings,
		 const struct service_events *events, struct error *error);
/* Returns the exit status. */
int service_close(struct service *service);

/* Has service->other_signal() called for this signal. */
void service_catch_signal(struct service *service, int number);

/* Opens the control socket of a "server" or a "client". Only a failed --control is fatal. */
int service_listen(struct service *service, const char *role,
		   const struct control_handler *handlers, void *context, struct error *error);

/* Blocks. Checks that the pid file could be written, and leaves an existing one alone. */
int service_check_pidfile(const struct service_settings *settings, struct error *error);

/* Writes the pid file, tells systemd, and starts --run with `variable` set. */
int service_ready(struct service *service, const char *variable, const char *value,
		  struct error *error);

/* Logs the error and makes the exit status 1. The caller must still stop the service. */
void service_fail(struct service *service, const struct error *error);

/* Outside loop_run(): runs the loop for a while. False if a stop has been asked for. */
bool service_pause(struct service *service, uint64_t duration);

/* Sends a line such as "RELOADING=1" to systemd, if that started us. */
void service_notify(const char *state);
/* Sets the line that `systemctl status` shows, without blocking. */
void service_show_status(struct service *service, const char *text);

/* `text`, quoted for a shell if it needs to be. */
struct shell_word {
	char text[PATH_MAX + 64];
};

struct shell_word shell_word(const char *text);
