/* What a server remembers of a writable export, so that no restart hides a loss from a client. */
#pragma once

#include "server/export/history.h"
#include "server/export/settings.h"
#include "server/session/lease.h"

enum {
	EXPORT_STATE_BRANCHES_MAX = 64
};

struct export_state {
	struct id boot;  /* of the host, when the export was last opened */
	bool is_clean;   /* it has since been synced and closed */
	struct id cache; /* renewed when the page cache may have died with writes in it */
	/* If the source has another image format's header, no client of ours has written that. */
	bool is_header_foreign;
	struct lease_table writers;
	/* The last checkpoint of each instance that has had a writer, oldest first. */
	struct checkpoint branches[EXPORT_STATE_BRANCHES_MAX];
	unsigned branch_count;
	struct source_history history;
};

/* Whether that checkpoint is part of this history. If not, this is a stale or forked copy. */
bool export_state_includes(const struct export_state *state, const struct checkpoint *checkpoint);

/* Keeps an export's state in its state file. It runs on the main loop, and saves in the pool. */

struct state_writer {
	/* The owner sets these three. */
	const struct export_settings *settings; /* saved too, so that they follow a move */
	struct loop *loop;
	/* A save or a check has ended. `failure` is NULL unless a save has failed. */
	void (*finished)(struct state_writer *writer, const struct error *failure);

	/* Anybody may change this, and then calls state_writer_save(). */
	struct export_state state;

	/* Others may read these. A version counts the changes to the state. */
	uint64_t version, saved_version;
	uint64_t branch_version; /* that of this instance's first checkpoint; 0 until then */
	struct checkpoint saved_checkpoint;
	struct error failure; /* why the last save failed; empty if it did not */

	struct state_file *file;
	struct id id;
	const struct state_store *spare_store;
	bool has_lost_writes, is_saving_loss;
	bool has_saved_load;
	struct blocking_call call;
	uint64_t saving_version;
	struct checkpoint saving_checkpoint;
	json_object *saving_fields;
};

/*
 * Blocks. Loads the state, checks it against the source, and saves it as that of a running server.
 * An export that is read-only or in memory keeps its state only in memory.
 */
int state_writer_load(struct state_writer *writer, const struct server_world *world,
		      struct backend *backend, struct error *error);
/* Blocks. For an export that leaves memory: gives it a state file from now on. */
int state_writer_open_file(const struct state_store *store, const struct id *id,
			   struct state_file **file, struct error *error);
/*
 * Blocks. Reads the state file of an export that is not open, and sets the settings that it
 * carries. Either may be NULL. Fails with -ENOENT if there is no such file, and with -EBUSY if it
 * is in use.
 */
int state_writer_peek(const struct state_store *store, const struct id *id,
		      struct source_history *history, struct export_settings *settings,
		      struct error *error);

/* These block, and end its life. */

/* Notes whether the backend, which has had its last sync, is whole; and saves that. */
int state_writer_save_last(struct state_writer *writer, struct backend *backend,
			   const struct byte_range *recent_writes, struct error *error);
/* Prepares for a move by hand. A read-only export gets a state file, to carry its settings. */
void state_writer_save_removal(struct state_writer *writer, const struct server_world *world,
			       struct backend *backend);
/* With `undoes_load`, the file is as it was before state_writer_load(). */
void state_writer_close(struct state_writer *writer, bool undoes_load);

/* For each change to the state. Returns the version that holds the change. */
uint64_t state_writer_save(struct state_writer *writer);
void state_writer_add_checkpoint(struct state_writer *writer, const struct id *instance);
/* Ends every lease, and notes that their holders may have lost writes. */
void state_writer_note_lost_writes(struct state_writer *writer);
/* Saves again if the last save failed, or if the state file has gone or cannot be written. */
void state_writer_check(struct state_writer *writer);

static inline bool state_writer_has_file(const struct state_writer *writer)
{
	return writer->file != NULL;
}

static inline bool state_writer_is_busy(const struct state_writer *writer)
{
	return writer->call.is_running;
}
