/*
 * The remote disk: one session with an export, over one or more paths, across reconnects. It starts
 * no threads. All calls and events are on the home loop.
 */
#pragma once

#include "client/lib/resume_check.h"
#include "client/lib/path.h"
#include "client/lib/survey.h"
#include "client/lib/lease_state.h"
#include "client/lib/volume.h"
#include "common/cli/options.h"

struct remote_settings {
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
	struct link_shape shape;
};

struct remote_events {
	/* Once, unless remote_stop() comes first. After a failure, stop it. */
	void (*started)(void *context, int result, const struct error *error);
	/* Its state or the volume's size has changed. May be NULL. */
	void (*changed)(void *context);
};

/* What it runs on: the real thing, or a simulation. */
struct remote_world {
	struct loop *home;
	struct loop *const *workers; /* one for each queue */
	const struct keeper *keeper;
	const struct remote_events *events;
	void *context;
};

enum remote_state {
	REMOTE_STARTING,     /* no path has been up yet */
	REMOTE_LIVE,         /* at least one is */
	REMOTE_RECONNECTING, /* none is, and I/O waits */
	REMOTE_FAILED,       /* I/O fails, for good */
};

enum remote_stop_step { /* what a remote that is stopping waits for */
	STOP_NOT_ASKED,
	STOP_FLUSHING,
	STOP_LEAVING, /* the server to confirm that the lease is free */
	STOP_CLOSING, /* its paths */
	STOP_QUEUES,
};

struct remote {
	struct remote_settings settings;
	struct remote_world world;
	struct volume volume; /* valid once started */
	enum remote_state state;
	uint64_t since;
	int last_code;
	struct error last_error; /* the latest failure; in REMOTE_FAILED, the final one */
	uint64_t reconnect_count;
	struct timer give_up; /* --wait, and then --reconnect-timeout */
	struct task review;

	struct id session;
	uint64_t generation;
	struct survey survey;
	struct continuity continuity;
	struct queue queues[VOLUME_QUEUES_MAX];
	struct path paths[WIRE_PATHS_MAX];
	struct list unfenced; /* closed connections whose lanes hold pieces */

	struct ticket ticket; /* the job's, while that runs */
	struct job ticket_job;
	bool has_ticket;
	bool is_ticket_busy;
	int ticket_result;
	struct error ticket_error;

	struct timer flush_timer;
	uint64_t written_at_last_tick;
	struct disk_op flush;
	struct task send_flush, flush_done;
	bool is_flushing;
	int flush_result;

	enum remote_stop_step stop_step;
	bool keeps_lease;
	bool is_lease_free;
	struct timer leave_timer;
	unsigned stopped_queue_count;
	struct task queue_stopped;
	struct task *stopped;
};

int remote_start(const struct remote_settings *settings, const struct remote_world *world,
		 struct remote **started, struct error *error);

/* It counts from the start of an outage, so 0 ends one that is under way. */
void remote_set_reconnect_timeout(struct remote *remote, uint64_t timeout);

/* Fails pending and later I/O, for good. */
void remote_fail(struct remote *remote, int code, const struct error *error);

/*
 * For a remote whose disks are idle: flushes, frees the lease unless a successor is to resume it,
 * closes the paths and defers `stopped`. An outage delays the flush as it does any other.
 */
void remote_stop(struct remote *remote, bool keeps_lease, struct task *stopped);

/* Frees a stopped remote. Fails if it had failed, which means that writes may have been lost. */
int remote_destroy(struct remote *remote, struct error *error);

/* For its paths. */

void remote_review(struct remote *remote);
void remote_note_failure(struct remote *remote, int code, const struct error *error);
void remote_note_size(struct remote *remote, uint64_t size);
void remote_note_lease_free(struct remote *remote);
unsigned remote_paths_up(const struct remote *remote);
bool remote_may_connect(const struct remote *remote);
/* Whether OPEN can be sent: the survey must be over, and a writer needs its ticket. */
bool remote_may_open(const struct remote *remote);
