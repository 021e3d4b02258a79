/*
 * Decides whether a loop spins for its next event, or sleeps. With a short queue, a wake-up costs
 * more than the request does, so the loop spins. It sleeps if the queue is long, if events are too
 * rare for a spin to catch, or if other threads need its CPU. A spin is measured in turns of the
 * loop, so on a slower CPU it lasts longer, as a wake-up does.
 */
#pragma once

#include "common/base/util.h"

enum spin_policy {
	SPIN_NEVER,
	SPIN_BRIEFLY,
	SPIN_ALWAYS,
	SPIN_FOR_CALLER, /* always, and it is the caller's business when to yield the CPU */
};

enum {
	SPIN_TURNS = 1024,
	SPIN_TURNS_PER_YIELD = 8,
	SPINS_PER_CHECK = 8, /* of whether other threads need the CPU */
	SPIN_LOAD_BYTES_MAX = 16 * 1024,
	SPIN_SLEEPS_MAX = 255, /* after a heavy load too, since a long queue has quiet moments */
};

struct spinner {
	enum spin_policy policy;
	bool is_spinning;
	bool has_worked; /* in this turn */
	uint64_t load_bytes;
	unsigned idle_turns;
	unsigned sleeps_left; /* before the next spin */
	unsigned miss_sleeps; /* doubles when a spin catches no event, and halves when one does */
	uint64_t banned_until;
	unsigned spin_count;                   /* since the loop last slept */
	uint64_t checked_at, preemption_count; /* of the latest check */
};

void spinner_init(struct spinner *spinner, enum spin_policy policy);
void spinner_note_load(struct spinner *spinner, uint64_t bytes);
/* True if the CPU should now be offered to other threads, which may be the ones awaited. */
bool spinner_end_turn(struct spinner *spinner, uint64_t now);
void spinner_note_yield(struct spinner *spinner, uint64_t began, uint64_t ended);
/* True if the thread's count of involuntary context switches is to be noted now. */
bool spinner_wants_preemptions(const struct spinner *spinner);
void spinner_note_preemptions(struct spinner *spinner, uint64_t count, uint64_t now);
