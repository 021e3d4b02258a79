/*
 * The front end of `attach`: a client with a block device. attachment.c is the state machine, on
 * the main loop. Most states run one of the steps in setup.c, in the blocking pool.
 */
#pragma once

#include "client/device/lockfile.h"
#include "client/device/names.h"
#include "client/restart.h"

enum attachment_state {                /* what it waits for */
	ATTACHMENT_UNBOUND,            /* the session to start; or the stop, after a failed bind */
	ATTACHMENT_BINDING,            /* the driver to create the device, or to take it back */
	ATTACHMENT_PUBLISHING,         /* the device's links, and a first read */
	ATTACHMENT_SERVING,            /* a stop, a restart, growth or a new time-out */
	ATTACHMENT_GROWING,            /* the driver to take the new size */
	ATTACHMENT_SETTING_TIMEOUT,    /* the driver to take the new time-out */
	ATTACHMENT_CHECKING_SUCCESSOR, /* the checks before a restart */
	ATTACHMENT_SUSPENDING,         /* the driver to pause I/O; then the successor runs */
	ATTACHMENT_REMOVING_IF_UNUSED, /* the driver to remove the device, unless it has a user */
	ATTACHMENT_AWAITING_USERS,     /* a timer, to try that again */
	ATTACHMENT_REMOVING,           /* the driver to remove the device, even under its users */
	ATTACHMENT_RELEASED,           /* nothing: the device is gone */
	ATTACHMENT_STATE_COUNT
};

struct attachment {
	/* Set by the command, as are kdev's device, connections and sockets. */
	struct client client;
	struct process process;
	const char *name; /* NULL for the export's */
	bool has_index;   /* otherwise any free device will do */
	bool is_background;
	bool is_restarted;
	int lockfile_fd;

	/* A running step may change these. Once published, the index and the name are final. */
	struct kernel_device kdev;
	struct device_lockfile lockfile;
	struct device_name linked_name;
	uint64_t epoch;          /* the session's, copied for the steps */
	uint64_t requested_size; /* the last size that was given to the driver */

	/* The rest is private to attachment.c. */
	enum attachment_state state;
	struct blocking_call step;
	struct front_end front_end;
	bool is_published;
	bool is_ready;
	uint64_t device_size; /* the last size that the driver accepted */

	/* What has been asked for. It is acted on between steps. */
	struct restart_requests restart;
	struct task *stopped;
	bool is_forced; /* a stop does not wait for the device's users */

	bool has_logged_user;
	int signal_fd;
	struct watch signals;
	struct timer user_timer, force_timer;
	struct task suspended, announced;
};

/* Runs the client until it stops, and returns the exit status. */
int attachment_run(struct attachment *attachment);

/* The steps, which block. */

/* Before connecting: checks the device and the name, and plans a resume for a device taken back. */
int attachment_plan(struct attachment *attachment, struct client_session_settings *settings,
		    struct error *error);
int attachment_bind(struct attachment *attachment, struct error *error);
/* Creates the device's links, and checks that a new device can be read. */
int attachment_publish(struct attachment *attachment, struct error *error);
int attachment_remove(struct attachment *attachment, struct error *error);
/* Fails with -EBUSY, naming the user, or with -EAGAIN while udev has the device open. */
int attachment_remove_if_unused(struct attachment *attachment, struct error *error);
