/* The front end of `serve`: a client with a listening NBD socket. It runs on the main loop. */
#pragma once

#include "client/nbd/listener.h"
#include "client/nbd/socket.h"
#include "client/restart.h"
#include "client/serve/devices.h"
#include "client/serve/inheritance.h"

enum serve_state {                /* what it waits for */
	SERVE_STARTING,           /* the session */
	SERVE_SERVING,            /* a stop, a restart, growth or a new device */
	SERVE_TUNING,             /* the kernel, to change the scheduler of nbd-client's devices */
	SERVE_GROWING,            /* the kernel, to resize nbd-client's devices */
	SERVE_CHECKING_SUCCESSOR, /* the checks before a restart */
	SERVE_HANDING_OVER,       /* the requests in flight; then the successor runs */
	SERVE_WARNING_OF_STOP,    /* the search for the users of nbd-client's devices */
	SERVE_STOPPED,            /* nothing: the listener is told to stop */
	SERVE_STATE_COUNT
};

struct serve {
	/* Set by the command. */
	struct client client;
	struct process process;
	struct nbd_socket_settings socket;
	struct unix_socket listening; /* `fd` is -1 unless it is activated or inherited */
	bool is_background;
	bool is_restarted;
	struct serve_inheritance
		inheritance; /* from the predecessor, and later for the successor */

	/* The rest is private to serve.c. */
	enum serve_state state;
	struct blocking_call step;
	struct nbd_listener *listener;
	char real_socket[PATH_MAX]; /* empty until it exists */
	bool is_ready;
	struct served_devices devices; /* for the running step */
	struct served_devices untuned;
	uint64_t old_size, size; /* of the export, before and after the latest growth */
	struct restart_requests restart;
	struct task *stopped;
	struct task new_peers, handed_over, announced;
};

/* Runs the client until it stops, and returns the exit status. */
int serve_run(struct serve *serve);
