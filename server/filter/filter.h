/*
 * A filter is a disk that wraps another disk, and decides when each operation goes on to it.
 *
 * One-sided I/O never reaches the server's CPU, so a filter is of use only without it. Whoever puts
 * the filters in the path also calls pins_set_needs_cpu(), which recalls every grant.
 */
#pragma once

#include "common/base/host.h"
#include "common/disk/disk.h"
#include "common/loop/loop.h"
#include "server/backend/backend.h"

struct filter;

/* One I/O queue's use of a filter. */
struct filter_user {
	struct loop *loop;
	struct id session;
	void *context;
	/* Whether an op is below the filters, even one that went round them. */
	bool (*is_busy)(void *context);
	/* If the stack has a new backend, changes over to it. No op may then be below the filters.
	 */
	void (*follow_backend)(void *context);
};

/* Each I/O queue opens a disk of its own, so these run on any worker, several at once. */
struct filter_ops {
	/*
	 * The new disk keeps the contract of disk.h. It may use an op's `node` and `scratch` until
	 * it submits that same op to `below`.
	 */
	struct disk *(*open_disk)(struct filter *filter, struct disk *below,
				  const struct filter_user *user);
	/* The connection is gone, and a fence may wait: complete held ops with -ECANCELED, soon. */
	void (*cancel_disk)(struct disk *disk);
	/* The disk is idle. The caller closes the one below afterwards. */
	void (*close_disk)(struct disk *disk);
	/* The backend has ended an op, even one that went round the filters. May be NULL. */
	void (*note_done)(struct disk *disk, const struct disk_op *op);
};

struct filter {
	const struct filter_ops *ops;
};

/* An export's disks: a backend at the bottom, and any filters on top of it. */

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
