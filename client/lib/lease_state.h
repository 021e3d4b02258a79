/* A writer's saved state: what gets it its own lease back after a restart. Every call blocks. */
#pragma once

#include "common/state/state_json.h"
#include "common/wire/wire.h"

struct lease_state {
	struct state_file *file; /* NULL if there is none */
	bool is_new;
	struct id token;
	uint64_t run;
	uint64_t epoch;
	struct id cache;
	struct checkpoint checkpoint;
};

/* Both lock a file for this export that no running client holds, and count a new run in it. */

/* For a new lease. Creates a file if none is free. */
int lease_state_take(struct lease_state *lease_state, const struct state_store *state_store,
		     const struct id *export, struct error *error);
/* Only the file that records this epoch will do. */
int lease_state_resume(struct lease_state *lease_state, const struct state_store *state_store,
		       const struct id *export, uint64_t epoch, struct error *error);

int lease_state_save(const struct lease_state *lease_state, struct error *error);
/* Destroy it once no lease can be held with it. */
void lease_state_put_back(struct lease_state *lease_state, bool should_destroy);
