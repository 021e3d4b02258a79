/*
 * Decides whether a loop stays awake for its next event. With a short queue, being woken costs more
 * than the request does. With a long one the CPU is better left to others, and so it is when events
 * come too seldom to be caught. A spin is counted in turns: like a wake-up, it then costs more time
 * on a slower CPU.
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
	unsigned miss_sleeps; /* what the latest spins that caught nothing have come to */
	uint64_t banned_until;
};

void spinner_init(struct spinner *spinner, enum spin_policy policy);
void spinner_note_load(struct spinner *spinner, uint64_t bytes);
/* True if the CPU should now be offered to other threads, which may be the ones awaited. */
bool spinner_end_turn(struct spinner *spinner, uint64_t now);
void spinner_note_yield(struct spinner *spinner, uint64_t began, uint64_t ended);
