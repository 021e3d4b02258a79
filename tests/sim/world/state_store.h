/* A host's state folder. What is saved survives a power loss. */
#pragma once

#include "common/state/state_store.h"
#include "tests/sim/world/process.h"

struct sim_keeper {
	struct keeper keeper;
	struct list files;
	uint64_t full_until; /* every save fails until then */
};

void keeper_init(struct sim_keeper *keeper);
/* Deletes every record. None may be open. */
void keeper_wipe(struct sim_keeper *keeper);
/* Adds a copy of every record to `to`, which is empty. */
void keeper_copy(struct sim_keeper *to, const struct sim_keeper *from);
