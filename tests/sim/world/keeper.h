/* A host's state folder. What is saved survives a power loss. */
#pragma once

#include "common/state/keeper.h"
#include "tests/sim/world/process.h"

struct sim_keeper {
	struct keeper keeper;
	struct list files;
};

void keeper_init(struct sim_keeper *keeper);
/* Deletes every record. None may be open. */
void keeper_wipe(struct sim_keeper *keeper);
