/*
 * Admits a backend's requests from all loops. A request first takes a pool slot if it needs one,
 * which bounds the threads in use. It then locks its range, which keeps a read-modify-write apart
 * from every other change to those blocks. Both are first come, first served, and a request that
 * waits for a slot blocks no range. Waiting requests are in a list, so they occupy no thread.
 *
 * Each disk lists its own shared ranges, and a read-modify-write looks through all those lists. So
 * while there is none, a write of whole blocks stores to nothing that the loops share.
 */
#pragma once

#include "server/backend/request.h"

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
