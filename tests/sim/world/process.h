/*
 * A simulated process: loops that take their turns when the seed says, blocking jobs, and the
 * memory that the product allocated, so that it can be killed at any moment and audited when it
 * exits.
 */
#pragma once

#include "common/loop/workers.h"
#include "tests/sim/world/world.h"

enum {
	PROCESS_WORKERS_MAX = 3
};

enum ending {
	ENDING_EXIT, /* by itself, so it must have released everything */
	ENDING_KILL,
	ENDING_POWER_LOSS, /* as a kill, but no kernel is left to tell its peers */
};

/* Something of the world's that a process holds: a link, a store, a record, a mapping. */
struct holding {
	struct list node;
	const char *what;
	/* Takes it from a process that has died. */
	void (*reclaim)(struct holding *holding, enum ending ending);
};

struct process {
	char name[16];
	unsigned host; /* which cables it uses */
	struct loop *main_loop;
	struct loop *workers[PROCESS_WORKERS_MAX];
	unsigned worker_count;
	unsigned job_count;
	uint64_t stalled_until;
	struct list holdings;
	struct list mappings;
	void *allocations; /* a tsearch() tree */
};

/* Whose code is running; NULL for the world's. */
extern struct process *current_process;

struct process *process_create(const char *name, unsigned host, unsigned worker_count);
/* Only from the world's code. */
void process_end(struct process *process, enum ending ending);

/* Whether no job is running and no task is waiting. */
bool process_is_idle(const struct process *process);

/* As SIGSTOP does. */
void process_stall(struct process *process, uint64_t duration);
/* Holds up one of its threads. */
void process_stall_one_loop(struct process *process, uint64_t duration);

void process_hold(struct holding *holding, const char *what,
		  void (*reclaim)(struct holding *holding, enum ending ending));

/* As a descriptor's readiness: the task runs early in a later turn. task_cancel() withdraws it. */
void loop_signal(struct loop *loop, struct task *task);
/* Whether the code now running is on that loop's thread. */
bool loop_is_current(const struct loop *loop);

/* memory.c */
void process_release_memory(struct process *process, enum ending ending);
