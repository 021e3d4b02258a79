/* A writer's saved state: what gets it its own lease back after a restart. Every call blocks. */
#pragma once

#include "common/state/fields.h"

struct ticket {
	struct record *record; /* NULL if there is none */
	bool is_new;
	struct id token;
	uint64_t run;
	uint64_t epoch;
	struct id cache;
};

/*
 * Takes a ticket for this export that no running client holds, and counts a new run in it. To
 * resume there must be one; else one is made.
 */
int ticket_take(struct ticket *ticket, const struct keeper *keeper, const struct id *export,
		bool is_resume, struct error *error);
int ticket_save(const struct ticket *ticket, struct error *error);
/* Destroy it once no lease can be held with it. */
void ticket_put_back(struct ticket *ticket, bool should_destroy);
