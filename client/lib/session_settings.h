/* What a session is started with. */
#pragma once

#include "client/lib/ctrl_conn.h"
#include "client/lib/queue.h"
#include "client/lib/resume_check.h"
#include "common/base/toggle.h"

#define RECONNECT_TIMEOUT_DEFAULT (600 * SECOND)

enum {
	QUEUE_DEPTH_DEFAULT = 128
};

struct client_session_settings {
	struct destination destinations[WIRE_PATHS_MAX];
	char export_names[WIRE_PATHS_MAX][EXPORT_NAME_BYTES];
	unsigned path_count;
	enum path_policy policy;
	char holder[WIRE_HOLDER_BYTES]; /* our name, for the server's messages */
	bool is_read_only;
	bool is_shared; /* as a reader, it accepts that another client writes */
	bool is_takeover;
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
