/* Decides whether a session may go on with the server that it has just reached. No I/O. */
#pragma once

#include "client/lib/queue.h"

struct resume_check {
	struct id export;   /* none until the first look-up */
	struct id instance; /* none until the first OPENED */
	struct id cache;
	uint64_t epoch;
	struct checkpoint checkpoint; /* the latest seen, which a server must know to let us in */
	uint64_t size;
	struct flush_tracker flush_tracker;
	bool is_synced_by_stop; /* that instance has synced every write, and takes no more */
};

/* Whether acknowledged writes would be lost with the server's power. */
bool resume_check_is_dirty(const struct resume_check *resume_check);

/* For one from the instance that has been adopted. Paths may bring them out of order. */
void resume_check_note_checkpoint(struct resume_check *resume_check,
				  const struct wire_checkpoint *given);

/* Both fail with -ESTALE and the reason, changing nothing. */

int resume_check_check_export(const struct resume_check *resume_check, const struct id *export,
			      struct error *error);
/* If the instance is a new one, no I/O queue to the old one may be attached. */
int resume_check_adopt(struct resume_check *resume_check, const struct wire_opened *opened,
		       struct error *error);
