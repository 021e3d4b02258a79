/* An export: a stack of disks under a name, with its sessions and its state. It runs on the main
 * loop. */
#pragma once

#include <limits.h>

#include "server/export/export_table.h"
#include "server/export/health.h"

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

/* The settings that `set` can change, as the config last had them. */
struct configured_settings {
	unsigned writers; /* 0 for an export that is in no config */
	struct access_rules access;
	struct rate_limits limits;
};

/* What others may know of an export. */
struct export_info {
	enum export_phase phase;
	struct export_view view;
	char name[EXPORT_NAME_BYTES];
	char source[PATH_MAX];
	bool is_memory; /* its data ends with the server */
	enum export_origin origin;
	/* As they were asked for; these cannot change while it is open. */
	enum data_path data_path;
	enum backend_cache cache;
	const char *given_id; /* or NULL */
	/* These can. */
	bool is_read_only; /* a reload can set it while the backend stays open for writing */
	unsigned writers;
	struct access_rules access;
	struct rate_limits limits;
	struct configured_settings configured;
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
/* Puts it into the table, where clients find it. */
void export_start(struct export *export, struct export_table *table);
/*
 * For one that is new or serving. Finishes what is in flight, syncs, dismisses the clients and
 * frees the export. It calls `retired` last, and never from within this call.
 */
void export_retire(struct export *export, export_retired_fn *retired, void *context);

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

/* Fails if more clients than that hold a lease. */
int export_set_writers(struct export *export, unsigned limit, struct error *error);
/* Limits recall all grants. Fails for an export with --data-path one-sided. */
int export_set_limits(struct export *export, const struct rate_limits *limits, struct error *error);
/* It stays read-only if its backend is. The caller then dismisses its writers. */
void export_set_read_only(struct export *export, bool is_read_only);
/* The caller then dismisses the clients that the new rules refuse. */
void export_set_access(struct export *export, const struct access_rules *access);
/* The config now has these settings for it. Nothing else changes. */
void export_note_config(struct export *export, const struct export_settings *settings);

/* Questions. */

const struct export_info *export_info(const struct export *export);
struct export_status export_status(const struct export *export);
const struct session_table *export_sessions(const struct export *export);
/* Fails if acknowledged writes may be gone. */
int export_check_intact(const struct export *export, struct error *error);

static inline const char *export_name(const struct export *export)
{
	return export_info(export)->name;
}

static inline struct backend *export_backend(const struct export *export)
{
	return export_info(export)->view.disks.backend;
}

static inline bool export_is_serving(const struct export *export)
{
	return export_info(export)->phase == EXPORT_SERVING;
}
