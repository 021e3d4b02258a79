/*
 * A restart replaces the client's program with a new binary, in the same process. To the server,
 * the successor is a client that was killed and has come back. Before that, the new binary proves
 * in a trial, as a child process, that it has all that it needs.
 */
#pragma once

#include "client/daemon/settings.h"

enum {
	HANDOVER_SOCKETS_MAX = 80
};

/* What a front end passes to its successor. The descriptors stay open across the exec. */
struct handover {
	char subject[96];
	int lockfile_fd; /* may be -1 */
	unsigned socket_count;
	int socket_fds[HANDOVER_SOCKETS_MAX];
	unsigned socket_flags[HANDOVER_SOCKETS_MAX]; /* the first socket has none */
};

struct trial {
	/* Set by the owner. Called once for each trial, unless that is cancelled. */
	void (*done)(struct trial *trial, int result, const struct error *error);

	struct blocking_call call;
	struct timer deadline; /* runs until it has ended or is cancelled */
	const char *binary, *lease_file;
	char **arguments, **environment;
	char variable[80];
	_Atomic pid_t child;
	atomic_bool is_cancelled;
};

/* In the predecessor. The successor gets its settings, with what `set` has changed. */

int trial_start(struct trial *trial, struct client_settings *settings,
		struct client_session *session, struct service *service, struct error *error);
bool trial_is_running(const struct trial *trial);
/* Kills the child, and does not wait for it. Harmless if none runs. */
void trial_cancel(struct trial *trial);

/* Keeps the process id. */
_Noreturn void successor_run(struct client_settings *settings, struct client_session *session,
			     const struct handover *handover);

/* In the new program, before any thread starts. */

/* For --check. Blocks. Does nothing unless this program runs as a trial. */
int trial_perform(const struct client_settings *settings, struct error *error);
/* Returns whether this program is a successor. */
bool successor_inherit(struct handover *handover);
