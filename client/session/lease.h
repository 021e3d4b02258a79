/* A writer's state file, which gets it its own lease back after a restart. */
#pragma once

#include "common/json/json.h"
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

struct resume_check;

struct lease_file_setup {
	struct loop *main_loop;
	const struct state_store *state_store;
	bool is_resume;
	uint64_t resume_epoch;
	/* After each step that has used the disk. Only the first can fail. */
	void (*done)(void *context, int result, const struct error *error);
	void *context;
};

/* Keeps that state on disk, without making the main loop wait for the disk. */
struct lease_file {
	struct lease_file_setup setup;
	struct resume_check *check;
	struct id export;
	struct lease_state state; /* only read while the call runs, and then only if taken */
	bool is_taken;
	bool last_save_failed, last_save_was_for_successor;
	struct blocking_call call;
};

/* A resume fills `check` in with what the earlier client had seen. */
void lease_file_init(struct lease_file *file, const struct lease_file_setup *setup,
		     struct resume_check *check);

/*
 * Takes the file, or saves what has changed, unless it is busy. An old checkpoint still resumes,
 * so a new serial alone is saved only `for_successor`.
 */
void lease_file_update(struct lease_file *file, bool for_successor);
bool lease_file_is_busy(const struct lease_file *file);
/* NULL until it has been taken. */
const struct lease_state *lease_file_state(const struct lease_file *file);

/* Removes it if no lease can be held with it. */
void lease_file_close(struct lease_file *file, bool is_lease_free);
