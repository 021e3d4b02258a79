/* An export: a named backend, with its rules and its history. It lives on the main loop. */
#pragma once

#include <limits.h>

#include "common/stats.h"
#include "server/access.h"
#include "server/backend/backend.h"
#include "server/export/export_state.h"

struct server;

enum export_origin {
	EXPORT_FROM_COMMAND_LINE,
	EXPORT_FROM_CONFIG,
	EXPORT_ADDED, /* a restart forgets it */
};

struct export_settings {
	const char *name;
	struct backend_settings backend;
	unsigned writers;
	struct access_rules access;
	enum export_origin origin;
};

enum export_phase {
	EXPORT_SERVING,
	EXPORT_FINISHING, /* waits for its conns' requests in flight */
	EXPORT_SYNCING,   /* waits for the sync that it will tell them of */
	EXPORT_PARTING,   /* waits for them to leave */
	EXPORT_CLOSING,   /* waits for the last sync and the clean mark */
};

/* One piece of blocking work at a time. */
struct export_job {
	struct job job;
	bool is_running;
	int result;
	struct error error;
};

/* Counts of requests. */
struct export_activity {
	uint64_t changes, flushes;
};

struct export_place {
	enum backend_place kind;
	struct error trouble; /* unless it is in place */
};

enum {
	EXPORT_EVICTIONS_KEPT = 64
};

struct export
{
	struct server *server;
	struct list node;
	char name[EXPORT_NAME_BYTES];
	char source[PATH_MAX];
	bool dies_with_server; /* a memory export */
	struct id instance;
	struct backend *backend;
	enum data_path data_path; /* as asked for, like the next two */
	enum backend_cache cache;
	struct id given_id; /* a hash of --id */
	bool is_read_only;  /* a reload can set it while the backend stays open for writing */
	enum export_origin origin;
	unsigned writers;
	unsigned config_writers; /* what last took effect from the config file, or 0 */
	struct access_rules access;
	enum export_phase state;
	uint64_t since; /* it last started, failed, became slow or quick, or began to close */
	struct list conns;
	struct io_stats *stats; /* one for each worker */

	/* Sessions that may not come back; the oldest is overwritten. */
	struct id evicted[EXPORT_EVICTIONS_KEPT];
	unsigned eviction_count;

	struct export_state export_state;
	struct state_file *file; /* NULL where no write outlives the server */
	/* These count changes to the history: made, being saved, and durable. */
	uint64_t version, saving_version, saved_version;
	json_object *saving_fields;
	struct export_job save;
	struct error state_trouble; /* why the last save failed; empty if it did not */
	bool state_looks_sound;     /* the save job's, when it only looks */
	struct checkpoint saving_checkpoint, saved_checkpoint;
	uint64_t branch_version; /* in which this instance's branch began; 0 until then */

	struct timer health_timer;
	struct export_job health_job; /* size checks, syncs, and a look at the source's path */
	bool wants_sync, is_syncing;
	struct export_activity checkpointed; /* as of the last checkpoint */
	uint64_t next_checkpoint_time;
	bool is_checkpointing, is_stamping;
	struct backend_stamp found_stamp; /* the health job's, like found_place */
	struct export_place found_place, place;
	uint64_t known_size;
	bool is_fatal_error_known;
	bool is_slow;

	unsigned hold_count; /* outside work that needs it open; review it after each */
	struct task review;
	void (*retired)(void *context, int result, const struct error *error);
	void *retired_context;
};

/* Blocks. Takes the backend, even on failure, and makes its history durable before any write. */
int export_open(struct server *server, const struct export_settings *settings,
		struct backend *backend, struct export **opened, struct error *error);
/* Puts an opened export into service. */
void export_start(struct export *export);

/* Finishes what is in flight, syncs, dismisses the clients and frees the export. */
void export_retire(struct export *export,
		   void (*retired)(void *context, int result, const struct error *error),
		   void *context);

/* Soon, moves on whatever waits for a conn, the history or the backend. */
void export_review(struct export *export);
void export_sync_soon(struct export *export);

/* Ends a session for good, and frees its lease. False if there is no such session. */
bool export_evict(struct export *export, const struct id *session);

/* For an export whose backend is damaged. Gives -ESTALE. */
int export_explain_fatal_error(const struct export *export, struct error *error);

/* Whether this session may be served now; the error is fit to send to it. */
int export_check_serving(const struct export *export, const struct id *session,
			 struct error *error);

void export_run_job(struct export *export, struct export_job *job, void (*work)(struct job *),
		    void (*done)(struct job *));

/* Blocks. */
void export_locate(const struct export *export, struct export_place *place);

/* state_file.c */

/* Blocks. Loads the history, and saves it as that of a running server. */
int export_load_state(struct export *export, struct error *error);
/* For each change to the history. It is durable once `saved_version` has reached `version`. */
void export_save_state(struct export *export);
/* Saves again if the last save failed, or the state file does not look sound. */
void export_check_state_file(struct export *export);
/* Conns hear of it once it is durable. */
void export_add_checkpoint(struct export *export);

/* users.c */

/* The name of a client that is connected or holds a lease, or NULL. */
const char *export_any_user(const struct export *export);
/* Includes a path that is still closing. */
bool export_has_session(const struct export *export, const struct id *session);
/* Fails if more than that hold a lease. */
int export_set_writers(struct export *export, unsigned limit, struct error *error);
