/*
 * Admits a backend's requests from all loops. A request first takes a pool slot if it needs one,
 * which bounds the threads in use. It then locks its range, which keeps a read-modify-write apart
 * from every other change to those blocks. Both are first come, first served, and a request that
 * waits for a slot blocks no range. Waiting requests are in a list, so they occupy no thread.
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
	pthread_mutex_t lock;
	struct list payloads_awaiting_slot, others_awaiting_slot;
	struct list awaiting_range;
	struct list sharing;
	struct list excluding;
	uint32_t busy_slots;  /* a bit for each */
	unsigned other_count; /* of those, held by requests with no payload */
};

void range_lock_init(struct range_lock *range_lock);
void range_lock_destroy(struct range_lock *range_lock);

/*
 * Takes the request's range, and a pool slot if it needs one. If that gives false, the request
 * waits, and `admitted` runs as its task once it has both.
 */
bool range_lock_enter(struct range_lock *range_lock, struct request *request,
		      void (*admitted)(struct task *task));
void range_lock_leave(struct range_lock *range_lock, struct request *request);
