/* An export's disks: a backend at the bottom, and any filters on top of it. */
#pragma once

#include "server/backend/backend.h"
#include "server/filter/filter.h"

enum {
	FILTERS_MAX = 4
};

/* Any thread may read it. Only `is_filtering`, and in a move `backend`, ever change. */
struct disk_stack {
	struct backend *_Atomic backend;
	struct filter *filters[FILTERS_MAX]; /* lowest first */
	unsigned filter_count;
	atomic_bool is_filtering; /* if not, operations go straight to the backend */
};

/* One I/O queue's disks, one for each filter. All calls are on that queue's loop. */
struct filter_disks {
	const struct disk_stack *stack;
	struct disk *disks[FILTERS_MAX];
};

/* Returns the top disk. Operations that pass every filter arrive at `bottom`. */
struct disk *filter_disks_open(struct filter_disks *disks, const struct disk_stack *stack,
			       struct disk *bottom, const struct filter_user *user);
void filter_disks_note_done(struct filter_disks *disks, const struct disk_op *op);
void filter_disks_cancel(struct filter_disks *disks);
/* Only when all are idle, and not from within an op's done(). */
void filter_disks_close(struct filter_disks *disks);
