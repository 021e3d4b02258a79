/*
 * A client's session with one export, over one or more paths, across reconnects. It is the only
 * part of the client that decides whether I/O waits, goes on or fails. It starts no threads. All
 * calls and events are on the main loop.
 */
#pragma once

#include "client/session/ctrl_conn.h"
#include "client/session/path.h"
#include "client/session/queue.h"
#include "common/base/util.h"
#include "common/json/report.h"
#include "common/state/store.h"

/* What a session is started with. */

#define RECONNECT_TIMEOUT_DEFAULT (600 * SECOND)

enum {
	QUEUE_DEPTH_DEFAULT = 128
};

struct resume_record;

struct client_session_settings {
	struct destination destinations[WIRE_PATHS_MAX];
	char export_names[WIRE_PATHS_MAX][EXPORT_NAME_BYTES];
	unsigned path_count;
	enum path_policy policy;
	char holder[WIRE_HOLDER_BYTES]; /* our name, for the server's messages */
	bool is_read_only;
	bool is_shared; /* as a reader, it accepts that another client writes */
	bool is_takeover;
	bool defers_lease; /* it only reads until client_session_take_lease() */
	/* If set: carry on the session that an earlier client had with this export, or fail. */
	struct id resume;
	uint64_t resume_epoch, resume_size; /* with that: its lease, and the size of its device */
	struct resume_record *record;       /* NULL if no successor is to resume this session */
	bool is_successor; /* with `resume`: its users wait, so it starts as it would reconnect */
	uint64_t wait;
	uint64_t reconnect_timeout;
	enum toggle encrypt;

	unsigned queue_count;
	bool needs_all_queues; /* else the server may grant fewer */
	unsigned queue_depth;
	size_t pool_bytes; /* for each queue */
	struct queue_params queue_params;
};

/* Names this host and process as the holder, and sets the defaults. */
void client_session_settings_init(struct client_session_settings *settings);

/* Blocks, to resolve `source`, which may be NULL. A `tos` of -1 means the default. */
int destination_init(struct destination *destination, const struct address *address,
		     const char *source, int tos, const struct keyring *keyring,
		     struct error *error);

/* Shrinks the queues until they fit into what is left of the memlock limit, with a warning. */
int client_session_settings_fit_memlock(struct client_session_settings *settings,
					struct error *error);

/*
 * Blocks. Keeps the session's samples in that file, which should be in memory, for a successor that
 * gives the same path. Only for the session's one running process, once it has sized its queues.
 */
int client_session_settings_keep_record(struct client_session_settings *settings, const char *path,
					struct error *error);

struct client_session;

struct client_session_events {
	/* Once, unless client_session_stop() comes first. After a failure, stop it. */
	void (*started)(void *context, int result, const struct error *error);
	/* Its state or the volume's size has changed. May be NULL. */
	void (*changed)(void *context);
	/* The end of client_session_register() or _unregister(). May be NULL if those are unused.
	 */
	void (*registered)(void *context, int result, const struct error *error);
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
	/* The steps of a stop, once all is flushed. The status keeps the state before them. */
	CLIENT_SESSION_LEAVING,  /* waits for the server to free the lease */
	CLIENT_SESSION_CLOSING,  /* waits for its paths */
	CLIENT_SESSION_DRAINING, /* waits for its queues */
	CLIENT_SESSION_STOPPED,
};

/* What the pointers lead to holds until the main loop turns again. */
struct client_session_status {
	enum client_session_state state;
	uint64_t since;
	int last_code;
	const struct error *last_error; /* the latest failure; once FAILED, the final one */
	struct id id;
	const char *export_name;
	uint64_t epoch;
	const char *lease_file; /* NULL if it has none */
	bool is_dirty;          /* acknowledged writes are not yet known to be durable */
	bool is_synced_by_stop;
	uint64_t reconnect_timeout;
	uint64_t reconnect_count;
	enum path_policy policy;
	unsigned path_count, paths_up;
	struct path_status paths[WIRE_PATHS_MAX];
};

int client_session_start(const struct client_session_settings *settings,
			 const struct client_session_world *world, struct client_session **started,
			 struct error *error);

/* Valid once it has started. */
struct volume *client_session_volume(struct client_session *session);
struct client_session_status client_session_status(const struct client_session *session);
void client_session_sum_io(const struct client_session *session, struct queue_totals *totals);

/* It counts from the start of an outage, so 0 ends one that is under way. */
void client_session_set_reconnect_timeout(struct client_session *session, uint64_t timeout);

/*
 * The new path is checked as any that comes back: it carries I/O only once it leads to the same
 * export and history. A target that names no export gets the session's. Harmless if it has it.
 */
int client_session_add_target(struct client_session *session, const struct target *target,
			      const struct transport *transport, struct error *error);
/* Its requests are fenced and sent again, as after a failure. */
int client_session_remove_target(struct client_session *session, const struct target *target,
				 struct error *error);

/*
 * One at a time, and not after client_session_stop(). On success, the event `registered` follows.
 * Requests that still use a buffer after it is unregistered go on through a copy.
 */
int client_session_register(struct client_session *session, struct buffer buffer,
			    struct error *error);
int client_session_unregister(struct client_session *session, const void *base,
			      struct error *error);

/* Connects anew, as a writer. Nothing may write before the status has an epoch. */
void client_session_take_lease(struct client_session *session, bool is_takeover);

/*
 * Tells the server that this process is about to exec a successor, so that it does not warn of a
 * lost client. Defers `announced` once the lease file is up to date, and the server has answered or
 * no path is up.
 */
void client_session_announce_restart(struct client_session *session, struct task *announced);

/* Fails pending and later I/O, for good. */
void client_session_fail(struct client_session *session, int code, const struct error *error);

/*
 * For a session whose disks are idle: flushes, frees the lease unless a successor is to resume it,
 * closes the paths and defers `stopped`. An outage delays the flush as it does any other.
 */
void client_session_stop(struct client_session *session, bool keeps_lease, struct task *stopped);

/* Frees a stopped session. Fails if it had failed, which means that writes may have been lost. */
int client_session_destroy(struct client_session *session, struct error *error);

/* A session in words: its status report, and the lines that it logs at the start. */

/* The caller owns it. Its fields are a public interface: see docs/status.md. */
json_object *client_session_report(struct client_session *session, bool is_stopping);
void client_session_log_start(struct client_session *session);

struct target_text {
	char text[sizeof(struct address_text) + EXPORT_NAME_BYTES];
};

/* ADDRESS/EXPORT, for that path of a session that has started. */
struct target_text client_session_target_text(const struct client_session_status *status,
					      unsigned index);
