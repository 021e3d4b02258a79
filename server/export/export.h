/* An export: a stack of disks under a name, with its sessions and its state. It runs on the main
 * loop. */
#pragma once

#include "common/base/list.h"
#include "server/export/health.h"
#include "server/export/settings.h"

/* The exports that clients can ask a server for, whether or not they are served now. */

struct export;

/* Its owner links it into the server's list. */
struct export_entry {
	struct list node;
	const struct export_settings *settings;
	struct export *export; /* set from the export's start until its backend is being closed */
};

#define export_entry_for_each(item, table) list_for_each(item, table, struct export_entry, node)

/* Declares `item`, for each export that is open. A `break` goes on to the next one. */
#define export_table_for_each(item, table)                                                         \
	export_entry_for_each(item##_entry, table)                                                 \
		for (struct export *item = item##_entry->export; item != NULL; item = NULL)

/* NULL if there is none. */
static inline struct export_entry *export_entry_find(const struct list *table, const char *name)
{
	export_entry_for_each(entry, table)
		if (strcmp(entry->settings->name, name) == 0)
			return entry;
	return NULL;
}

/* NULL unless it is open. */
static inline struct export *export_table_find(const struct list *table, const char *name)
{
	const struct export_entry *entry = export_entry_find(table, name);

	return entry != NULL ? entry->export : NULL;
}

/* Each names what the export waits for. It only ever moves down this list. */
enum export_phase {
	EXPORT_NEW,       /* to be started */
	EXPORT_SERVING,   /* nothing */
	EXPORT_FINISHING, /* the requests in flight */
	EXPORT_SYNCING,   /* the sync that it will tell its clients of */
	EXPORT_PARTING,   /* its clients to hang up, and all holds to be released */
	EXPORT_CLOSING,   /* the last sync, and the save that marks its state as clean */
	EXPORT_PHASE_COUNT
};

/* How an export ends. */
enum export_end {
	EXPORT_STOPPED,
	EXPORT_REMOVED,
	EXPORT_DISCARDED, /* for a new one: as if it had never been opened */
};

/* What others may know of an export. */
struct export_info {
	enum export_phase phase;
	struct export_view view;
	struct export_settings settings; /* those in force */
};

/* How it is doing. The texts are the export's, and are empty where all is well. */
struct export_status {
	uint64_t since; /* it started, failed, became slow or quick, moved, or began to close */
	bool is_slow;
	const struct source_place *place;
	struct backend_space space;
	const char *save_failure;
	uint64_t delayed_count; /* of requests that a limit has held back */
};

typedef void export_retired_fn(void *context, int result, const struct error *error);

/* Its life. */

/* Blocks. Takes the backend, even on failure, and makes its state durable before any write. */
int export_open(struct server_env *env, const struct export_settings *settings,
		struct backend *backend, struct export **opened, struct error *error);
/* Clients find it through the entry from now on. */
void export_start(struct export *export, struct export_entry *entry);
/*
 * For one that is new or serving. Finishes what is in flight, syncs, dismisses the clients and
 * frees the export. It calls `retired` last, and never from within this call.
 */
void export_retire(struct export *export, enum export_end end, export_retired_fn *retired,
		   void *context);

/* An export that is held stays open, even if it is retired meanwhile. */
void export_hold(struct export *export);
void export_release(struct export *export);

/* Its clients. */

enum access_grade export_access_grade(const struct export *export, const struct conn *conn);
/* Answers an OPEN. On success, one of its sessions has taken over the connection. */
int export_admit(struct export *export, struct conn *conn, const struct wire_open *open,
		 size_t size, struct error *error);
/* Ends a session for good, and frees its lease. False if there is no such session. */
bool export_evict(struct export *export, const struct id *session);
/* True until that session's last write has landed, and the state has been saved or failed to. */
bool export_is_evicting(const struct export *export, const struct id *session);

/* Changes. */

/* Fails if those of the options cannot change now, as to fewer writers than hold a lease. */
int export_check_settings(const struct export *export, const struct export_settings *settings,
			  unsigned options, struct error *error);
/*
 * Takes over all that can change now, which leaves out read-only for a backend that is. The caller
 * then dismisses the clients that the new settings refuse.
 */
void export_apply_settings(struct export *export, const struct export_settings *settings);

/* The steps of a move, in order. Each may be followed by export_end_move(). */

/* Puts the write tracker in the path, and recalls all grants. */
struct write_tracker *export_begin_move(struct export *export);
/* In a pause, also waits for all that uses the backend. True once the last write has landed. */
bool export_settle(struct export *export, enum tracker_mode mode);
/* Saves the new source as the export's, or with NULL takes that back. Takes `file` if it has none.
 */
void export_save_move(struct export *export, const struct backend *backend, const char *source,
		      struct state_file *file);
/* 0 once that is durable; -EINPROGRESS until then; otherwise why the last try has failed. */
int export_move_saved(const struct export *export, struct error *error);
/* Still in the pause. The old backend is the caller's to close, once TRACKER_OFF has settled. */
void export_change_backend(struct export *export, struct backend *backend,
			   const struct export_settings *settings);
/* After TRACKER_OFF has settled, if the backend has changed. */
void export_end_move(struct export *export);

/* Questions. */

const struct export_info *export_info(const struct export *export);
struct export_status export_status(const struct export *export);
const struct session_table *export_sessions(const struct export *export);
/* Fails if acknowledged writes may be gone. */
int export_check_intact(const struct export *export, struct error *error);

static inline const char *export_name(const struct export *export)
{
	return export_info(export)->settings.name;
}

static inline struct backend *export_backend(const struct export *export)
{
	return export_info(export)->view.disks.backend;
}

static inline bool export_is_serving(const struct export *export)
{
	return export_info(export)->phase == EXPORT_SERVING;
}
