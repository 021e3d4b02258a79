/*
 * The disk interface. Front ends and server I/O queues call it; the client's queues and the
 * server's backends and filters implement it. A disk belongs to one loop. Operations in flight are
 * not ordered.
 */
#pragma once

#include <stdint.h>

#include "common/base/list.h"

/* A disk's sizes in bytes, as Linux shows them in /sys/block/NAME/queue. 0 means that it has none.
 */

struct block_limits {
	uint32_t logical_block_size; /* a file has none: its contents may be made for any */
	uint32_t physical_block_size;
	uint32_t minimum_io_size;
	uint32_t optimal_io_size;
	uint32_t discard_granularity;
};

/* The numbers are those of the wire protocol. */
enum disk_command {
	DISK_READ = 0,
	DISK_WRITE = 1,
	DISK_FLUSH = 2, /* makes durable all that has completed, on any disk of the export */
	DISK_TRIM = 3,  /* a hint */
	DISK_ZERO = 4,
	DISK_CACHE = 5, /* a hint */
	DISK_EXTENTS = 6,
	DISK_COMMAND_COUNT
};

enum disk_flag {
	DISK_FUA = BIT(0),       /* write, trim, zero: complete only once durable */
	DISK_NO_HOLE = BIT(1),   /* zero: keep the range allocated */
	DISK_FAST_ZERO = BIT(2), /* zero: rather fail with -ENOTSUP than write zeroes */
};

enum disk_extent_flag {
	DISK_EXTENT_HOLE = BIT(0),
	DISK_EXTENT_ZERO = BIT(1),
};

struct disk_extent {
	uint32_t length;
	uint32_t flags;
};

enum {
	DISK_EXTENTS_MAX = 512
};

struct disk_op {
	enum disk_command command;
	unsigned flags;
	/* The caller keeps the range within the export, and not empty. A flush has none. */
	uint64_t offset;
	uint32_t length;
	/*
	 * Extents: going in, the room at `data` (1 to DISK_EXTENTS_MAX); coming out, how many are
	 * there. At least one; they start at `offset` and may end before the range does.
	 */
	uint32_t extent_count;
	/* Page-aligned, unless the disk is a client's. With the op, it is the disk's until done()
	 * is called. */
	void *data;
	/* Called once, on the disk's loop, never from within disk_submit(). */
	void (*done)(struct disk_op *op, int result);

	/* For the disk's own use, so that it need not allocate. */
	struct list node;
	uint64_t scratch[17];
};

struct disk {
	/* Never refuses: what cannot start yet waits. */
	void (*submit)(struct disk *disk, struct disk_op *op);
};

static inline void disk_submit(struct disk *disk, struct disk_op *op)
{
	disk->submit(disk, op);
}

static inline bool disk_op_has_payload(const struct disk_op *op)
{
	return op->command == DISK_READ || op->command == DISK_WRITE;
}

/* The work in an operation, as bytes: the smallest costs about as much as a page. */
static inline uint32_t disk_op_load(const struct disk_op *op)
{
	return (uint32_t)max_u64(disk_op_has_payload(op) ? op->length : 0, 4 * KIB);
}

static inline bool disk_command_modifies(enum disk_command command)
{
	return command == DISK_WRITE || command == DISK_TRIM || command == DISK_ZERO;
}
