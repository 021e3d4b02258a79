/* A running client: the session on its workers, with a front end before it. */
#pragma once

#include "client/settings.h"
#include "client/shield.h"
#include "common/loop/workers.h"

enum {
	CLIENT_POOL_BYTES_DEFAULT = 8 << 20
};

struct client;

/* Called on the main loop. */
struct front_end {
	size_t pool_bytes; /* wished for each queue; a power of two */
	/* May be NULL. Adjusts what the session is started with. */
	int (*prepare)(struct client *client, struct client_session_settings *settings,
		       struct error *error);
	/* The volume can be served. Calls client_ready(), now or later. On failure, no stop()
	 * follows. */
	int (*start)(struct client *client, struct error *error);
	/* May be NULL. The session's state or size, or a setting, has changed. */
	void (*changed)(struct client *client);
	/* May be NULL. Adds fields, such as "device", to the status report. */
	void (*describe)(struct client *client, json_object *report);
	/* Finishes what is in flight, then posts or defers `stopped`. */
	void (*stop)(struct client *client, struct task *stopped);
	/* May be NULL. Answers the call with a refusal, or when the restart begins. */
	void (*restart)(struct client *client, struct control_call *call);
	/* May be NULL. Stops without waiting for the device's users. */
	void (*force_detach)(struct client *client);
};

struct client {
	/* Set by the command, which embeds this in a struct of its own. */
	struct client_settings settings;
	const struct front_end *front_end;
	const struct control_handler *handlers; /* of the control socket */
	bool keeps_lease;                       /* at the end, for a successor to resume */
	bool holds_stop;   /* a first request to stop waits for client_release_stop() */
	bool needs_shield; /* so its absence is worth a warning */

	struct shield shield;
	struct service service;
	struct keyring *keyring;
	struct workers workers;
	struct client_session *session;
	const char *lease_file; /* its path, once the session has started; NULL for a reader */
	bool has_new_targets;   /* the session's are no longer those of the settings */
	bool is_serving;
	bool is_stopping;
	bool is_abandoned; /* a stop has ended the session without the server */
	struct timer held_stop_timer;
	struct task front_end_stopped, session_stopped;
};

/* Runs until it is stopped, and gives the exit status. */
int client_run(struct client *client);

/* Writes the pid file and starts --run, with `variable` set. Stops the client if that fails. */
void client_ready(struct client *client, const char *variable, const char *value);

void client_set_reconnect_timeout(struct client *client, uint64_t timeout);

/* Stops the front end and then the session. Harmless if it is stopping already. */
void client_stop(struct client *client);
void client_release_stop(struct client *client);
/* Ends keeps_lease. */
void client_own_lease(struct client *client);
