/*
 * One record for each export: the settings that it is to have, and how far it has got. Start-up,
 * reloads and commands only edit a record. reconcile(), in record.c, then brings the export there.
 * Records never wait for each other. All of it runs on the main loop.
 */
#pragma once

#include "server/daemon/config.h"
#include "server/daemon/open.h"

struct change;
struct manager;

/* What records need of their surroundings: the real ones, or a simulation. */
struct manager_ops {
	/* These block. As config_read(), drop_in_write() and security_load_for_server(). */
	int (*read_config)(struct config *config, struct error *error);
	int (*write_drop_in)(const char *path, const char *text, struct error *error);
	int (*load_keys)(const struct security_settings *settings, bool may_create,
			 struct keyring **keyring, struct error *error);
	/* An export is served from now on. May be NULL. */
	void (*started)(struct manager *manager, const struct export *export);
};

/* Has a server's records, and the changes to them that are under way. */
struct manager {
	/* The owner sets these, and then calls manager_init() of change.h. */
	const struct manager_ops *ops;
	struct server *server;
	const struct config_origin *origin;
	const struct daemon_settings *settings;
	struct keyring
		*keyring; /* NULL with --no-auth. A reload replaces it; the owner frees it. */

	bool is_ready, is_reloading, is_stopping;
	bool has_main_section; /* as the config last had it */
	struct error obstacle; /* what it waits for at start, or why the last reload failed */
	int stop_result;       /* negative if an export could not be closed cleanly */
	struct list records;
	struct list changes;
	struct list config_queue; /* the first of these changes may use the config files */
	struct task review;       /* of the changes; deferred whenever a record has moved on */
};

enum record_goal {
	GOAL_GONE,
	GOAL_OPEN, /* but not served, until the change that tries it can no longer fail */
	GOAL_SERVED,
};

enum record_state {         /* what it waits for */
	RECORD_CLOSED,      /* another goal */
	RECORD_OPENING,     /* its source and its state file */
	RECORD_UNAVAILABLE, /* the next try */
	RECORD_OPEN,        /* another goal */
	RECORD_SERVING,
	RECORD_MOVING,  /* the end of the move, which watches the goal */
	RECORD_CLOSING, /* its clients and its disk */
	RECORD_STATE_COUNT
};

struct move_progress {
	char target[PATH_MAX];
	uint64_t copied_bytes, total_bytes;
	bool is_cancelled;
};

struct record {
	/* Changes edit these, and then call record_review(). */
	enum record_goal goal;
	struct export_settings wanted;
	struct export_settings *kept; /* what a restart would give it; NULL if it would drop it */
	unsigned temporary;           /* the options that commands have set and not saved */
	bool is_added;                /* by a command, and not saved */
	bool is_defined;              /* by the command line, or a file that is not its drop-in */
	bool has_carried;             /* `add` has given it the settings that it had before */
	bool is_forwarded;            /* a restart follows it from the kept source to the present */
	struct move_progress *move;   /* set for as long as it is to be RECORD_MOVING */
	const struct change *closer;  /* the reload that waits for it to close; or NULL */

	/* Others may read these. */
	enum record_state state;
	uint64_t since;
	struct export *export; /* from RECORD_OPEN until RECORD_CLOSING */
	struct id id;          /* while it is open */
	int result;            /* of the latest open, move or close */
	struct error problem;
	struct source_place place; /* as record_locate() found it */
	struct blocking_call locating;

	struct manager *manager;
	struct list node;
	struct export_entry entry;
	unsigned hold_count;
	struct task review;
	struct timer retry;
	struct blocking_call call;
	struct opening *opening;
	struct export *located;
	bool is_outdated; /* the opening has other settings than are wanted now */
	bool has_failed;  /* since it was last wanted */
};

#define record_for_each(item, manager) list_for_each(item, &(manager)->records, struct record, node)

/* Every export is closed, and every record freed. */
void manager_stop(struct manager *manager);
/* Fails unless it is ready, and not stopping. */
int manager_check_serving(const struct manager *manager, struct error *error);

/* NULL if there is none. A record outlasts its export while the config lists it, or it is held. */
struct record *record_find(const struct manager *manager, const char *name);
/* Finds it, or makes one with no goal. */
struct record *record_get(struct manager *manager, const char *name);
void record_hold(struct record *record);
void record_release(struct record *record);

/* Checks a new export against the server and the other records. */
int record_check_new(const struct manager *manager, const struct export_settings *settings,
		     struct error *error);
/* What can change live does so before this returns. */
void record_want(struct record *record, enum record_goal goal,
		 const struct export_settings *settings);
/* `settings` may be NULL. */
void record_set_kept(struct record *record, const struct export_settings *settings);
void record_review(struct record *record);

/* For one that is unavailable: tries it now. */
void record_retry(struct record *record);
/* For one that has an export: finds out whether its source has been deleted. */
void record_locate(struct record *record);
void record_log_unavailable(const struct record *record);

/* Those that are in force, or else those that are wanted. */
const struct export_settings *record_settings(const struct record *record);
/* For reports. NULL unless it is moving. */
json_object *record_report_move(const struct record *record);
/* Whether it has opened, failed to, or is not wanted. */
bool record_is_settled(const struct record *record);
/* Fails if a restart would undo what a command has done. */
int record_check_kept(const struct record *record, struct error *error);
