/* A writer's saved state: what gets it its own lease back after a restart. Every call blocks. */
#pragma once

#include "common/state/state_json.h"
#include "common/wire/wire.h"

struct ticket {
	struct record *record; /* NULL if there is none */
	bool is_new;
	struct id token;
	uint64_t run;
	uint64_t epoch;
	struct id cache;
	struct checkpoint checkpoint;
};

/* Both take a ticket for this export that no running client holds, and count a new run in it. */

/* For a new lease. Makes a ticket if there is none. */
int ticket_take(struct ticket *ticket, const struct keeper *keeper, const struct id *export,
		struct error *error);
/* Only the ticket of that lease will do: one that has served a later writer here is no longer it.
 */
int ticket_resume(struct ticket *ticket, const struct keeper *keeper, const struct id *export,
		  uint64_t epoch, struct error *error);

int ticket_save(const struct ticket *ticket, struct error *error);
/* Destroy it once no lease can be held with it. */
void ticket_put_back(struct ticket *ticket, bool should_destroy);
