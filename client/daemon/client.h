/*
 * The life cycle of a running client: start, resume, restart and stop. It owns the session and its
 * workers, and drives one front end, which makes the volume available to its users.
 */
#pragma once

#include "client/daemon/incoming.h"
#include "client/daemon/process.h"
#include "client/daemon/settings.h"
#include "client/daemon/successor.h"
#include "common/loop/workers.h"

/* These do what the commands `restart` and `stop --force` do. */
#define SIGNAL_RESTART SIGUSR1
#define SIGNAL_FORCE_STOP SIGUSR2

enum {
	CLIENT_POOL_BYTES_DEFAULT = 8 << 20
};

/* Who asks for a stop. That decides what counts as a user. */
enum stop_cause {
	STOP_BY_COMMAND, /* any connected program is a user */
	STOP_BY_SIGNAL,
	STOP_BY_SYSTEMD,  /* idle md and device-mapper devices on top are removed */
	STOP_BY_SHUTDOWN, /* idle file systems are unmounted too */
};

struct client;

/* The hooks are listed in the order of their calls. Any but start() and stop() may be NULL. */
struct front_end {
	/*
	 * Before the session starts, on the main thread. Checks what open() will need, since a
	 * takeover cannot be undone. Sets settings->resume if an earlier client's users may wait.
	 */
	int (*prepare)(struct client *client, struct client_session_settings *settings,
		       struct error *error);

	/* Steps, which run in the blocking pool, one at a time, and may read client->snapshot. */

	/* Creates the device or socket, or takes it back. start() follows if it succeeds. */
	int (*open)(struct client *client, struct error *error);
	/* After start(). Makes it known to users, and sets client->address. */
	int (*publish)(struct client *client, struct error *error);
	/* From client->size. A failure is only logged. */
	int (*grow)(struct client *client, uint64_t size, struct error *error);
	/* After client_tune(), a new time-out or the session's failure. Likewise. */
	int (*tune)(struct client *client, struct error *error);
	/*
	 * Fails with -EBUSY while it is in use, naming the user, or with -EAGAIN if that passes by
	 * itself. Otherwise it keeps new users out until close(). A successor may call it first.
	 */
	int (*claim)(struct client *client, enum stop_cause cause, struct error *error);
	/* On every stop, even without open(). Cuts off any users that there still are. */
	int (*close)(struct client *client, struct error *error);

	/* These run on the main loop. */

	void (*start)(struct client *client);
	/* The session's state has changed. */
	void (*changed)(struct client *client);
	/* Adds fields, such as "device", to the status report. */
	void (*describe)(struct client *client, json_object *report);
	/* After close(). Finishes what is in flight, then posts `done`. */
	void (*stop)(struct client *client, struct task *done);
	/* For a restart: leaves the users waiting, then posts `done`. save() follows. */
	void (*suspend)(struct client *client, struct task *done);
	void (*save)(struct client *client, struct handover *handover);

	/* Last, outside the loop. Unless `has_ended`, a later client may resume the session. */
	void (*finish)(struct client *client, bool has_ended);

	const char *variable; /* that gives --run the address */
	/* Its users would wait for ever, so it starts on a lost session too, to give them errors.
	 */
	bool reports_failed_resume;
};

enum client_state {        /* what it waits for */
	CLIENT_CONNECTING, /* the session to start */
	CLIENT_OPENING,    /* open() */
	CLIENT_PUBLISHING, /* publish() */
	CLIENT_SERVING,    /* a reason for one of the states below */
	CLIENT_GROWING,    /* grow() */
	CLIENT_TUNING,     /* tune() */
	CLIENT_CLAIMING,   /* claim() */
	CLIENT_SUSPENDING, /* suspend() */
	CLIENT_ANNOUNCING, /* the server, to hear of the restart; then the successor runs */
	CLIENT_CLOSING,    /* close() */
	CLIENT_DRAINING,   /* stop() */
	CLIENT_LEAVING,    /* the session's last flush */
	CLIENT_STATE_COUNT
};

/* Calls on the control socket that wait for one outcome. */
struct waiting_calls {
	unsigned count;
	struct control_call *calls[CONTROL_WORKING_CALLS_MAX];
};

struct client {
	/* Set by the command. */
	struct client_settings settings;
	const struct front_end *front_end;
	void *front_end_state;
	size_t pool_bytes; /* wished for each queue */
	struct process process;
	bool is_successor;
	struct handover handover; /* the predecessor's */

	/* Set by the front end. */
	struct error start_context;   /* may be empty; goes before the cause of a failed start */
	struct error earlier_failure; /* may be empty; the session to resume has failed so */
	char record_path[PATH_MAX];   /* may be empty; keeps the samples for a later client */
	char address[512];            /* the device's path, or the socket's URI */

	/* For the front end to read. */
	struct service service;
	struct client_session *session;
	struct volume *volume;
	struct client_session_status snapshot; /* as of the start of the running step */
	uint64_t size;                         /* that the users see */
	bool has_started;                      /* start() has been called */
	bool is_published;
	bool is_resumed, has_failed_to_resume;
	struct incoming incoming;
	bool is_stop_asked; /* by a user, and not by a failure */

	/* The rest is private to client/daemon. */
	enum client_state state;
	struct blocking_call step;
	struct task review, state_done;
	struct keyring *keyring;
	struct workers workers;
	bool has_record;
	bool is_connected;
	bool needs_tuning;
	uint64_t tuned_epoch;  /* as of the last tune() */
	uint64_t offered_size; /* the last that grow() was given */

	struct trial trial;
	struct waiting_calls restart_calls;
	bool is_successor_proven;

	struct waiting_calls stop_calls;
	uint64_t stop_calls_deadline;
	enum stop_cause stop_cause;
	bool is_stopping;
	bool is_forced;  /* the stop does not wait for users */
	bool is_claimed; /* it has none */
	bool has_logged_user;
	struct timer claim_timer, force_timer;
};

/* Runs until it is stopped, and gives the exit status. */
int client_run(struct client *client);

/* For a failure that matters only after a later kill: a successor logs it, and serves its users. */
int client_spare_successor(const struct client *client, int err, const struct error *error);

/* The rest is for the main loop. */

/* Stops once the front end has no users. Harmless if it is stopping already. */
void client_stop(struct client *client);
/* Stops without waiting for users. `error` makes the exit status 1, and may be NULL. */
void client_abort(struct client *client, const struct error *error);
/* Has the front end's tune() called. */
void client_tune(struct client *client);

/* These answer `call`, which may be NULL, with the outcome. */
void client_ask_restart(struct client *client, struct control_call *call);
void client_ask_stop(struct client *client, bool is_forced, struct control_call *call);

void client_set_reconnect_timeout(struct client *client, uint64_t timeout);

/* What a running client answers on its control socket. Each handler's context is the client. */
extern const struct control_handler client_handlers[];
