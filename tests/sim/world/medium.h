/*
 * The export's bytes, as a volatile cache over a disk. It remembers every change, so that it can
 * tell what was where when, what is durable, and what a power loss takes.
 */
#pragma once

#include "tests/sim/world/world.h"

enum {
	MEDIUM_BLOCKS_MAX = 24
};

/* Counts changes from 1. Moment N is just after change N. */
typedef uint32_t moment;

struct medium {
	uint8_t *bytes;
	uint32_t block_bytes, block_count;
	moment now;
	moment durable[MEDIUM_BLOCKS_MAX]; /* each block is safe as it was then */
	/* Hears of each block that somebody has written. */
	void (*written)(unsigned block, uint64_t value);
	/* Set these after medium_begin(). */
	bool is_volatile;
	void (*orphan_written)(void); /* one-sided, to pages that the export has dropped */
};

extern struct medium medium;

void medium_begin(uint32_t block_bytes, uint32_t block_count,
		  void (*written)(unsigned block, uint64_t value));

/* A block is one 64-bit value, repeated. */
void block_fill(void *block, uint64_t value);
/* Fails the run if it is a mixture. */
uint64_t block_value(const void *block);

/* For after a write to any memory; it ignores what lies outside the medium. */
void medium_note_write(void *data, size_t size);
void medium_make_durable(unsigned first_block, unsigned block_count, moment as_of);
bool medium_is_durable(unsigned block);
bool medium_held_since(unsigned block, uint64_t value, moment since);

/* Puts a block back to some value not older than its durable one. Gives that value's moment. */
moment medium_forget(unsigned block);
/* Puts every block back as it was at that moment. Returns whether `block` has changed. */
bool medium_roll_back(moment to, unsigned block);
void medium_erase(void);
