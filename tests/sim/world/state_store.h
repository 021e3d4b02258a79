/* A host's state directory. What is saved survives a power loss. */
#pragma once

#include "common/state/store.h"
#include "tests/sim/world/process.h"

struct sim_state_store {
	struct state_store state_store;
	struct list files;
	uint64_t full_until; /* every save fails until then */
};

void state_store_init(struct sim_state_store *state_store);
/* Deletes every record. None may be open. */
void state_store_wipe(struct sim_state_store *state_store);
/* Adds a copy of every record to `to`, which is empty. */
void state_store_copy(struct sim_state_store *to, const struct sim_state_store *from);
