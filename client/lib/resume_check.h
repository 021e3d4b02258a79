/* What a session has seen of its export, and whether a server agrees with that. */
#pragma once

#include "client/lib/flush_tracker.h"
#include "client/lib/opening.h"
#include "client/lib/samples.h"

/* The part that changes too often for a state file. A successor finds it in shared memory. */
struct resume_record {
	uint64_t format;
	struct id boot;
	struct id export;
	uint64_t run;               /* of the lease file, for the last process that has used this */
	struct id checked_instance; /* the samples are known to hold there */
	uint64_t writer_mark;       /* under which they were taken */
	bool excludes_writers;
	struct sample_table samples;
};

/* Blocks. Maps the file for the rest of the process's life. It is blank after a reboot. */
int resume_record_map(const char *path, unsigned request_count, struct resume_record **record,
		      struct error *error);

struct resume_check {
	struct id export;   /* none until the first look-up */
	struct id instance; /* none until the first OPENED */
	struct id cache;
	uint64_t epoch;
	struct checkpoint checkpoint; /* the latest seen, which a server must know to let us in */
	uint64_t size;
	struct flush_tracker flush_tracker;
	bool is_synced_by_stop; /* that instance has synced every write, and takes no more */
	struct resume_record *record;
	bool owns_record;
	struct sample_set samples;
};

/* `export` is none for a new session. Without `record`, it keeps one of its own. */
void resume_check_init(struct resume_check *check, const struct id *export,
		       struct resume_record *record, unsigned request_count, bool is_shared);
void resume_check_destroy(struct resume_check *check);

/* Whether acknowledged writes would be lost with the server's power. */
bool resume_check_is_dirty(const struct resume_check *check);

/* For a checkpoint of the adopted instance. Paths may bring them out of order. */
void resume_check_note_checkpoint(struct resume_check *check, const struct checkpoint *checkpoint);
/* For a writer's start. If a process has run without the record, the samples are out of date. */
void resume_check_note_run(struct resume_check *check, uint64_t run);
void resume_check_note_writer_mark(struct resume_check *check, uint64_t mark);
/* Returns whether the export has grown. */
bool resume_check_note_size(struct resume_check *check, uint64_t size);

/* These adopt what a server says, or fail and change nothing. */

int resume_check_adopt_export(struct resume_check *check, const struct id *export,
			      struct error *error);
/* If the instance is a new one, no I/O queue to the old one may be attached. */
int resume_check_adopt_instance(struct resume_check *check, const struct open_request *request,
				const struct opened_export *opened, struct error *error);

/* No request may go to an adopted instance before its contents have been accepted. */

/* Returns false if they are accepted with no reads. */
bool resume_check_plan_reads(struct resume_check *check, struct sample_check *reads,
			     unsigned depth);
int resume_check_accept_contents(struct resume_check *check, const struct sample_check *reads,
				 struct error *error);
