/* What a server remembers of a writable export, so that no restart hides a loss from a client. */
#pragma once

#include "server/export/history.h"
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

/* Reads the state file, and updates the state for a server that starts now, in `boot`. */
int export_state_load(struct export_state *state, const struct state_file *file,
		      const struct id *boot, struct error *error);
json_object *export_state_fields(const struct export_state *state);

struct checkpoint export_state_latest(const struct export_state *state);
/* Makes the next checkpoint, on the branch of this instance. */
void export_state_advance(struct export_state *state, const struct id *instance);
/* Whether that checkpoint is part of this history. If not, this is a stale or forked copy. */
bool export_state_includes(const struct export_state *state, const struct checkpoint *checkpoint);
