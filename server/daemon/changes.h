/* The changes that can be made to a server. Each calls `done` once, at its end. */
#pragma once

#include "server/daemon/change.h"

/*
 * startup.c: opens the config's exports, and waits for them where that may help. It borrows the
 * config until its end. Fails with -ECANCELED if the manager is stopped.
 */
void manager_start(struct manager *manager, struct config *config, change_done_fn *done,
		   void *context);

/* reload.c: reads the config files and the key file again. It waits for the server to be ready. */
void manager_reload(struct manager *manager, change_done_fn *done, void *context);
/* The same for the key file alone, of a server that has one. */
void manager_reload_keys(struct manager *manager, change_done_fn *done, void *context);

/* requests.c: add, remove, set, resize, move and evict. It borrows `request` until its end. */
void manager_request(struct manager *manager, json_object *request, change_done_fn *done,
		     void *context);

/* move.c: for a record that is serving. At the end, its `move` is NULL and it has a `result`. */
void record_move(struct record *record, const char *target, bool overwrites);

/* How long a start keeps trying, since the failure may pass. */
struct patience {
	uint64_t began;
	uint64_t busy_until; /* -EBUSY may be a late handover until then */
	bool has_said_why;
};

#define START_RETRY_PAUSE (50 * MILLISECOND)

/* Whether to try again. If so, the failure is the manager's obstacle. */
bool patience_lasts(struct manager *manager, struct patience *patience, uint64_t limit, int code,
		    const struct error *error);
uint64_t patience_limit(const struct manager *manager, int code);
