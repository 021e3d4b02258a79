/* An operation on its way through a backend. The outline is at the top of disk.c. */
#pragma once

#include "server/backend/source.h"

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

/*
 * Admits a backend's requests from all loops. A request first takes a pool slot if it needs one,
 * which bounds the threads in use. It then locks its range, which keeps a read-modify-write apart
 * from every other change to those blocks. Both are first come, first served, and a request that
 * waits for a slot blocks no range. Waiting requests are in a list, so they occupy no thread.
 *
 * Each disk lists its own shared ranges, and a read-modify-write looks through all those lists. So
 * while there is none, a write of whole blocks stores to nothing that the loops share.
 */

enum {
	/* The pool threads that one backend may hold up. */
	POOL_SLOTS = 32,
	/* Of those, the ones that trims and the like must leave to reads and writes. */
	PAYLOAD_SLOTS = 8,
};

struct range_lock {
	atomic_uint exclusive_count; /* requests, admitted or not; changes under the lock */
	pthread_mutex_t lock;        /* is taken before a disk's */
	struct list payloads_awaiting_slot, others_awaiting_slot;
	struct list awaiting_range;
	struct list disks; /* of shared_ranges */
	struct list excluding;
	uint32_t busy_slots;  /* a bit for each */
	unsigned other_count; /* of those, held by requests with no payload */
};

void range_lock_init(struct range_lock *range_lock);
void range_lock_destroy(struct range_lock *range_lock);

void range_lock_add_disk(struct range_lock *range_lock, struct shared_ranges *ranges);
void range_lock_remove_disk(struct range_lock *range_lock, struct shared_ranges *ranges);

/*
 * Takes the request's range, and a pool slot if it needs one. If that gives false, the request
 * waits, and `admitted` runs as its task once it has both.
 */
bool range_lock_enter(struct range_lock *range_lock, struct request *request,
		      void (*admitted)(struct task *task));
void range_lock_leave(struct range_lock *range_lock, struct request *request);

/*
 * Flushes. One request leads: in the blocking pool it takes along all that are waiting, from any
 * loop, and syncs once for them. Those that arrive meanwhile wait for the next leader, since the
 * sync under way may have missed their writes.
 */

struct syncer {
	struct source *source;
	pthread_mutex_t turn; /* held for the whole of a sync */
	pthread_mutex_t lock; /* guards the rest */
	struct list waiting;
	bool has_leader;
};

void syncer_init(struct syncer *syncer, struct source *source);
void syncer_destroy(struct syncer *syncer);

/* Blocks. */
int sync_now(struct syncer *syncer);

/* The disk interface over an open source. */

/* `setup` has the loop and the shared parts. */
struct disk *source_disk_open(const struct source_disk *setup);
void source_disk_advise(struct disk *interface, const struct disk_hints *hints);
/* Blocks. With O_DIRECT, `bounce` is as in source.h. */
int source_perform(struct source *source, struct disk_op *op, uint8_t *bounce);
void source_disk_close(struct disk *interface);
