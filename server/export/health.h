/*
 * An export's periodic work, on the main loop: it watches the source's size, space, path and speed
 * and the state file, and it takes checkpoints. It also does the syncs that no client has asked
 * for.
 */
#pragma once

#include "server/export/session_table.h"

struct source_place {
	enum backend_place kind;
	struct error problem; /* unless it is in place */
};

/* One round of blocking work: what to do beyond the usual, and what was found. */
struct health_job {
	struct blocking_call call;
	bool syncs, adds_checkpoint;
	struct source_place place;
	struct backend_space space;
};

struct health {
	/* The owner sets these. */
	const struct export_view *export;
	const struct session_table *sessions;
	struct state_writer *state_writer;
	struct loop *loop;
	struct task *changed; /* deferred when a job or the timer may have changed something */
	bool watches_path;
	bool is_held; /* it starts no job */

	/* Others may read these. */
	struct source_place place;
	bool is_slow;
	uint64_t changed_time; /* of the last change to either */
	struct backend_space space;

	struct timer timer;
	struct health_job job;
	bool wants_sync, is_sync_final;
	uint64_t known_size;
	uint64_t checkpointed_changes; /* the writes, trims and zeroes as of the last checkpoint */
	uint64_t next_checkpoint_time;
};

/* Blocks. Takes the first measurements. */
void health_init(struct health *health);
/* Logs growth, starts a sync that is wanted, and keeps the timer running while it is needed. */
void health_review(struct health *health);
/* Only when it is not busy. */
void health_stop(struct health *health);

/* A final sync takes a checkpoint without waiting for the next one to be due. */
void health_sync_soon(struct health *health, bool is_final);
bool health_is_busy(const struct health *health);

/* These block. */
void source_locate(struct backend *backend, struct source_place *place);
struct backend_space backend_measure_space(struct backend *backend);
