/*
 * Flushes. One request leads: in the blocking pool it takes along all that are waiting, from any
 * loop, and syncs once for them. Those that arrive meanwhile wait for the next leader, since the
 * sync under way may have missed their writes.
 */
#pragma once

#include "server/backend/request.h"

struct syncer {
	struct source *source;
	pthread_mutex_t turn; /* held for the whole of a sync */
	pthread_mutex_t lock; /* guards the rest */
	struct list waiting;
	bool has_leader;
};

void syncer_init(struct syncer *syncer, struct source *source);
void syncer_destroy(struct syncer *syncer);

/* Blocks. */
int sync_now(struct syncer *syncer);

/* For a sync, or a write that stood for one. From now on all I/O fails. */
void sync_note_failure(struct source *source, int err);

/* Finishes the request with the result of a sync that begins after this call. */
void sync_then_finish(struct request *request);
