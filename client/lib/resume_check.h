/* What a session has seen of its export, and whether a server agrees with that. No I/O. */
#pragma once

#include "client/lib/flush_tracker.h"
#include "client/lib/opening.h"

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
bool resume_check_is_dirty(const struct resume_check *check);

/* For a checkpoint of the adopted instance. Paths may bring them out of order. */
void resume_check_note_checkpoint(struct resume_check *check, const struct checkpoint *checkpoint);
/* Returns whether the export has grown. */
bool resume_check_note_size(struct resume_check *check, uint64_t size);

/* These adopt what a server says, or fail and change nothing. */

int resume_check_adopt_export(struct resume_check *check, const struct id *export,
			      struct error *error);
/* If the instance is a new one, no I/O queue to the old one may be attached. */
int resume_check_adopt_instance(struct resume_check *check, const struct open_request *request,
				const struct opened_export *opened, struct error *error);
