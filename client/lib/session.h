/*
 * The session: one session with an export, over one or more paths, across reconnects. It starts
 * no threads. All calls and events are on the main loop.
 */
#pragma once

#include "client/lib/lease_state.h"
#include "client/lib/path.h"
#include "client/lib/resume_check.h"
#include "client/lib/survey.h"
#include "client/lib/volume.h"
#include "common/cli/options.h"

struct client_session_settings {
	struct destination destinations[WIRE_PATHS_MAX];
	char export_names[WIRE_PATHS_MAX][EXPORT_NAME_BYTES];
	unsigned path_count;
	enum path_policy policy;
	char holder[WIRE_HOLDER_BYTES]; /* our name, for the server's messages */
	bool is_read_only;
	bool is_takeover;
	/* If set: carry on the session that an earlier client had with this export, or fail. */
	struct id resume;
	uint64_t resume_epoch, resume_size; /* with that: its lease, and the size of its device */
	uint64_t wait;
	uint64_t reconnect_timeout;
	enum toggle encrypt;

	unsigned queue_count;
	bool needs_all_queues; /* else the server may grant fewer */
	unsigned queue_depth;
	size_t pool_bytes; /* for each queue */
	struct queue_params queue_params;
};

struct client_session_events {
	/* Once, unless remote_stop() comes first. After a failure, stop it. */
	void (*started)(void *context, int result, const struct error *error);
	/* Its state or the volume's size has changed. May be NULL. */
	void (*changed)(void *context);
};

/* What it runs on: the real thing, or a simulation. */
struct client_session_world {
	struct loop *main_loop;
	struct loop *const *workers; /* one for each queue */
	const struct state_store *state_store;
	const struct client_session_events *events;
	void *context;
};

enum client_session_state {
	CLIENT_SESSION_STARTING,     /* no path has been up yet */
	CLIENT_SESSION_LIVE,         /* at least one is */
	CLIENT_SESSION_RECONNECTING, /* none is, and I/O waits */
	CLIENT_SESSION_FAILED,       /* I/O fails, for good */
};

enum client_session_stop_step { /* what a session that is stopping waits for */
	STOP_NOT_ASKED,
	STOP_FLUSHING,
	STOP_LEAVING, /* the server to confirm that the lease is free */
	STOP_CLOSING, /* its paths */
	STOP_QUEUES,
};

struct client_session {
	struct client_session_settings settings;
	struct client_session_world world;
	struct volume volume; /* valid once started */
	enum client_session_state state;
	uint64_t since;
	int last_code;
	struct error last_error; /* the latest failure; in REMOTE_FAILED, the final one */
	uint64_t reconnect_count;
	struct timer give_up; /* --wait, and then --reconnect-timeout */
	struct task review;

	struct id id;
	uint64_t generation;
	struct survey survey;
	struct resume_check resume_check;
	struct queue queues[VOLUME_QUEUES_MAX];
	struct path paths[WIRE_PATHS_MAX];
	struct list unfenced; /* closed connections whose I/O queues hold requests */

	struct lease_state lease_state; /* the job's, while that runs */
	struct job lease_state_job;
	bool has_lease_state;
	bool is_lease_state_busy;
	int lease_state_result;
	struct error lease_state_error;

	struct timer flush_timer;
	uint64_t written_at_last_tick;
	struct disk_op flush;
	struct task send_flush, flush_done;
	bool is_flushing;
	int flush_result;

	enum client_session_stop_step stop_step;
	bool keeps_lease;
	bool is_lease_free;
	struct timer leave_timer;
	unsigned stopped_queue_count;
	struct task queue_stopped;
	struct task *stopped;
};

int client_session_start(const struct client_session_settings *settings,
			 const struct client_session_world *world, struct client_session **started,
			 struct error *error);

/* It counts from the start of an outage, so 0 ends one that is under way. */
void client_session_set_reconnect_timeout(struct client_session *session, uint64_t timeout);

/* Fails pending and later I/O, for good. */
void client_session_fail(struct client_session *session, int code, const struct error *error);

/*
 * For a session whose disks are idle: flushes, frees the lease unless a successor is to resume it,
 * closes the paths and defers `stopped`. An outage delays the flush as it does any other.
 */
void client_session_stop(struct client_session *session, bool keeps_lease, struct task *stopped);

/* Frees a stopped remote. Fails if it had failed, which means that writes may have been lost. */
int client_session_destroy(struct client_session *session, struct error *error);

/* For its paths. */

void client_session_review(struct client_session *session);
void client_session_note_failure(struct client_session *session, int code,
				 const struct error *error);
void client_session_note_size(struct client_session *session, uint64_t size);
void client_session_note_lease_free(struct client_session *session);
unsigned client_session_paths_up(const struct client_session *session);
bool client_session_may_connect(const struct client_session *session);
/* Whether OPEN can be sent: the survey must be over, and a writer needs its lease state. */
bool client_session_may_open(const struct client_session *session);
