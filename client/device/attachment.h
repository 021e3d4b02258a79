/*
 * The front end of `attach`: a client with a block device. setup.c has the steps that block, and
 * attachment.c runs them, one at a time, off the main loop.
 */
#pragma once

#include "client/client.h"
#include "client/device/lockfile.h"
#include "client/device/process.h"

enum attachment_state {
	ATTACHMENT_UNBOUND,
	ATTACHMENT_SERVING,
	ATTACHMENT_BUSY, /* a step is under way */
	ATTACHMENT_RELEASED,
};

struct attachment;

struct attachment_step {
	int (*work)(struct attachment *attachment, struct error *error); /* in the blocking pool */
	void (*done)(struct attachment *attachment, int result, const struct error *error);
};

struct attachment {
	/* Set by the command, with the binding's device and carried_fd. */
	struct client client;
	struct process process;
	const char *name; /* NULL for the export's */
	bool has_index;   /* else any free device will do */
	bool is_background;
	bool is_restarted;
	int lockfile_fd;

	struct front_end front_end;
	struct kernel_device kdev;
	struct device_lockfile lockfile;
	bool is_published; /* from then on, the index and the name stay as they are */
	struct device_name linked_name;
	uint64_t epoch;       /* the session's, for a thread of the blocking pool to read */
	uint64_t size;        /* the last that the device was told */
	uint64_t device_size; /* the last that it took */

	enum attachment_state state;
	const struct attachment_step *step;
	struct job job;
	int step_result;
	struct error step_error;

	/* Wishes, granted between steps. */
	struct task *stopped;
	bool should_restart;
	bool is_forced; /* a stop does not wait for the device's users */

	bool has_reported_user;
	int signal_fd;
	struct watch signals;
	struct timer user_timer, force_timer;
	struct task suspended;
};

/* Gives the exit status. */
int attachment_run(struct attachment *attachment);

/* Before connecting: checks the device and the name, and plans a resume for a device taken back. */
int attachment_plan(struct attachment *attachment, struct client_session_settings *settings,
		    struct error *error);
int attachment_bind(struct attachment *attachment, struct error *error);
/* Names the device, and reads from a new one. */
int attachment_publish(struct attachment *attachment, struct error *error);
/* Checks all that a restart needs, and that can be checked while the old client serves. */
int attachment_check_successor(struct attachment *attachment, struct error *error);
int attachment_remove(struct attachment *attachment, struct error *error);
/* Fails with -EBUSY, naming the user, or with -EAGAIN while udev looks into the device. */
int attachment_remove_if_unused(struct attachment *attachment, struct error *error);
