/*
 * Which disk a session is on, and whether it may go on there. This compares the targets at the
 * start, opens the connections that have found the export, and judges the server's answers by what
 * the session has seen. What a refusal means for I/O is the session's to say.
 */
#pragma once

#include "client/session/lease.h"
#include "client/session/session.h"

/* What a session has seen of its export, and whether a server agrees with that. */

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
int resume_record_map(const char *path, unsigned request_count, struct resume_record **mapped,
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

/* No request may go to an adopted instance before its contents have been accepted. */

/* Returns false if they are accepted with no reads. */
bool resume_check_plan_reads(struct resume_check *check, struct sample_check *reads,
			     unsigned depth);
int resume_check_accept_contents(struct resume_check *check, const struct sample_check *reads,
				 struct error *error);

/*
 * At start, hears from every target before any is opened, so that no race chooses among targets
 * that lead to different disks.
 */

struct target_answer {
	struct address_text target;
	bool is_in; /* it has answered, or failed, since the first one answered */
	struct id export;
	struct id instance;         /* none until it has answered */
	struct id earlier_instance; /* its answer before it was asked again */
	uint64_t size;
};

struct target_check {
	struct loop *loop;
	struct task *ended;
	bool is_open;
	struct timer deadline; /* runs from the first answer */
	unsigned path_count;
	struct target_answer answers[WIRE_PATHS_MAX];
};

void target_check_end(struct target_check *check);
bool target_check_is_open(const struct target_check *check);

void target_check_note_failure(struct target_check *check, unsigned path);

struct negotiation {
	/* The session's, set before negotiation_start(). */
	const struct client_session_settings *settings;
	struct multipath *multipath;
	struct volume *volume;

	struct id session_id;
	uint64_t generation; /* counts the OPENs */
	struct target_check target_check;
	struct resume_check resume_check;
	struct lease_file lease_file;
	bool defers_lease;
};

/* Defers `review` when the target check ends by itself. */
void negotiation_start(struct negotiation *negotiation, const struct lease_file_setup *lease_setup,
		       struct task *review);
/* Opens the waiting connections, once the targets are compared and a writer has its lease file. */
void negotiation_review(struct negotiation *negotiation, bool has_successor);

/* For a session that has deferred its lease. */
void negotiation_become_writer(struct negotiation *negotiation);

/* For the events of connections. The first export that is accepted fills in the volume. */

int negotiation_note_found(struct negotiation *negotiation, unsigned index,
			   const struct found_export *found, struct error *error);
int negotiation_note_opened(struct negotiation *negotiation, const struct open_request *request,
			    const struct opened_export *opened, struct error *error);
