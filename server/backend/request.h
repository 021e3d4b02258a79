/* An operation on its way through a backend. The outline is at the top of disk.c. */
#pragma once

#include "server/backend/place.h"

/* The requests of one disk that hold a range as RANGE_SHARED. */
struct shared_ranges {
	pthread_mutex_t lock;
	struct list holders;
	struct list node;
};

/* One loop's disk. What it points to is shared by all disks of the backend. */
struct source_disk {
	struct disk disk;
	struct source *source;
	struct range_lock *range_lock;
	struct syncer *syncer;
	uint8_t *bounce_buffers; /* for O_DIRECT: one for each pool slot */
	struct loop *loop;
	struct shared_ranges shared_ranges;
	struct list submitted;
	struct task start_task;
	struct disk_hints hints;
	int buffer_index;        /* of hints.buffer in the loop's ring, or -1 */
	uint64_t offloads_until; /* a call has blocked the loop, so make none before this time */
};

enum range_mode {
	RANGE_UNLOCKED,
	RANGE_SHARED,    /* changes whole blocks */
	RANGE_EXCLUSIVE, /* reads blocks and writes them back */
};

/* Lives in the op's scratch space. */
struct request {
	struct source_disk *disk;
	struct completion completion;
	struct job job;
	struct task task; /* brings it back to its own loop */
	enum range_mode range_mode;
	uint64_t range_start, range_end;
	uint32_t done_bytes;
	int result;
	bool needs_pool;
	bool carries_fua; /* the disk is told, so no sync need follow */
	bool has_failed_fua;
	uint8_t pool_slot;
	uint16_t part_count; /* in the ring, if it has been split */
};

static_assert(sizeof(struct request) <= sizeof(((struct disk_op *)0)->scratch),
	      "a request must fit in its op");

static inline struct request *request_of(struct disk_op *op)
{
	return (struct request *)op->scratch;
}

static inline struct disk_op *op_of(struct request *request)
{
	return container_of(request, struct disk_op, scratch);
}

/* From any thread: continues with `run` on the request's loop. */
static inline void request_post(struct request *request, void (*run)(struct task *task))
{
	request->task.run = run;
	loop_post(request->disk->loop, &request->task);
}

static inline bool needs_sync(const struct disk_op *op)
{
	return op->command == DISK_FLUSH ||
	       (disk_command_modifies(op->command) && (op->flags & DISK_FUA));
}

/* Hands the op back to its caller. Nothing is durable in a file that has been deleted. */
static inline void request_finish(struct request *request, int result)
{
	struct disk_op *op = op_of(request);
	const struct source *source = request->disk->source;
	bool has_failed =
		source_has_failed(source) ||
		(needs_sync(op) && !source->backend.is_read_only && place_is_deleted(source));

	op->done(op, has_failed ? -EIO : result);
}
