/* The client's process: what keeps it running for as long as its users need it. */
#pragma once

#include "client/daemon/settings.h"

struct process {
	int parent_fd;          /* while a parent waits to hear that we are ready; else 0 */
	char inherited_oom[16]; /* oom_score_adj */
};

/* Call these before any thread or RDMA resource exists. */

/*
 * Returns in a child, which systemd will not end along with the job that started it. The parent
 * exits with the child's status so far at process_ready(), or when the child ends. A successor is
 * in the background already.
 */
int process_fork(struct process *process, bool is_successor, struct error *error);
/*
 * Makes the settings' paths absolute, for a successor too, and moves to "/". `socket` points to the
 * value of the option `socket_option`, or is NULL.
 */
void process_leave_directory(struct client_settings *settings, const char *socket_option,
			     const char **socket);
/*
 * Reclaim may wait for write-back to our disk, so our allocations must not wait for reclaim's I/O,
 * and killing us would free nothing. Fails without CAP_SYS_RESOURCE.
 */
int process_protect_from_oom(struct process *process);

/* As service_ready(). A client in the background then leaves the terminal, and logs to syslog. */
int process_ready(struct process *process, struct service *service, const char *variable,
		  const char *value, struct error *error);

/* These block, to ask systemd. */

bool process_host_is_shutting_down(void);
/* Leaves a job that has ended, in which systemd would follow its SIGTERM with SIGKILL. */
void process_escape_kill(void);

/* Blocks. `arguments` begins with the program's path. Returns whether it exited with 0. */
bool process_run_program(const char *const *arguments);
