/*
 * Which parts of an export are worth pinning. The export is cut into parts of one size, and part N
 * has slot N % WIRE_SLOT_COUNT, here and in each client's table of grants. A part's heat is its
 * recent reads, which workers count while it is staged, and clients once it is granted.
 *
 * All but parts_note_read() is for the main loop.
 */
#pragma once

#include "common/disk/stats.h"
#include "common/wire/wire.h"
#include "server/backend/backend.h"

#define PARTS_TICK (200 * MILLISECOND)
/* A part, or a client, that has had no read for this long gives its pins back. */
#define PIN_IDLE_TIME (10 * SECOND)

enum part_state {
	PART_UNMAPPED,
	PART_MAPPING,   /* in a job, which finds out whether it is cached */
	PART_OFFERED,   /* connections may pin it */
	PART_WITHDRAWN, /* waits for them to unpin it */
	PART_UNMAPPING, /* in a job */
	PART_STATE_COUNT
};

struct part {
	enum part_state state;
	uint64_t offset;
	uint32_t bytes;
	void *base;
	unsigned holder_count; /* connections that have it pinned, or are about to */
	float heat;
	float earlier_heat; /* without the reads of the latest tick */
	uint64_t last_read;
	uint64_t offered_time;
	bool holes_are_cached; /* see map_part() */
	struct list job_node;
};

/* What all exports of a server may pin together. A part counts once, however many hold it. */
struct pin_budget {
	uint64_t limit_bytes; /* --pin-budget */
	uint64_t
		reclaimable_bytes; /* the memory that the kernel could free, were it not for pins */
	uint64_t offered_bytes;    /* mapping or offered */
	uint64_t taken_bytes;      /* those, and what is withdrawn but still pinned */
	struct list users;         /* of struct parts */
};

struct parts {
	struct pin_budget *budget; /* NULL if everything is to be pinned */
	struct list budget_node;
	struct task *withdrawn; /* deferred when a part has been withdrawn */
	struct loop *loop;
	unsigned part_shift;
	uint64_t size;       /* of the export */
	unsigned slot_count; /* that an export of this size uses */
	struct part *slots;
	counter *samples; /* for each slot: a part's number, and its staged reads in this tick */
	unsigned offered_count;
	uint64_t last_read;
	unsigned read_count; /* since the export was last idle */
	bool wants_scan;     /* of all parts, and not just the hot ones */
	uint64_t scan_time;  /* of the latest; 0 if there has been none in this spell of load */
};

void pin_budget_init(struct pin_budget *budget, uint64_t limit_bytes);
/* Less than the limit when memory is short. */
uint64_t pin_budget_allowed_bytes(const struct pin_budget *budget);
/* Withdraws the coldest parts of any export, until the rest is allowed. */
void pin_budget_shed(struct pin_budget *budget);

void parts_init(struct parts *parts, const struct backend *backend, struct pin_budget *budget,
		struct loop *loop, struct task *withdrawn);
void parts_destroy(struct parts *parts);
/* Only while none is mapped. */
void parts_set_size(struct parts *parts, uint64_t size);

static inline uint64_t parts_part_bytes(const struct parts *parts)
{
	return UINT64_C(1) << parts->part_shift;
}

/* From any thread, for a staged read. */
void parts_note_read(struct parts *parts, uint64_t offset, uint32_t length);
/* For the reads that a client reports. */
void parts_add_heat(struct parts *parts, unsigned slot, unsigned weight);
/* Each PARTS_TICK: takes the workers' counts, cools all parts, and withdraws the idle ones. */
void parts_tick(struct parts *parts);
bool parts_are_idle(const struct parts *parts);

/* Moves the parts that are to be mapped to `job`, as PART_MAPPING. */
void parts_choose(struct parts *parts, struct list *job);
/* The same for those that nobody holds any more, as PART_UNMAPPING. */
void parts_collect(struct parts *parts, struct list *job);
/* Takes back a job's parts. One with a `base` is offered, if `may_offer` says so. */
void parts_finish_job(struct parts *parts, struct list *job, bool has_failed,
		      bool (*may_offer)(struct parts *parts, const struct part *part));

/* Withdraws the parts that overlap the range. Returns whether all of them are unpinned. */
bool parts_withdraw(struct parts *parts, uint64_t start, uint64_t end);
