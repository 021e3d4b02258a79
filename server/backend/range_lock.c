#include "server/backend/request.h"

static_assert(POOL_SLOTS == 32, "busy_slots has a bit for each");

static bool overlaps_any(struct list *holders, const struct request *request)
{
	list_for_each(op, holders, struct disk_op, node) {
		const struct request *holder = request_of(op);

		if (holder->range_start < request->range_end &&
		    request->range_start < holder->range_end)
			return true;
	}
	return false;
}

static bool overlaps_shared(struct range_lock *range_lock, const struct request *request)
{
	list_for_each(ranges, &range_lock->disks, struct shared_ranges, node) {
		pthread_mutex_lock(&ranges->lock);
		bool overlaps = overlaps_any(&ranges->holders, request);

		pthread_mutex_unlock(&ranges->lock);
		if (overlaps)
			return true;
	}
	return false;
}

static bool is_range_free(struct range_lock *range_lock, const struct request *request)
{
	return !overlaps_any(&range_lock->excluding, request) &&
	       (request->range_mode == RANGE_SHARED || !overlaps_shared(range_lock, request));
}

static void lock_range(struct range_lock *range_lock, struct request *request)
{
	struct shared_ranges *own = &request->disk->shared_ranges;

	if (request->range_mode == RANGE_EXCLUSIVE) {
		list_append(&range_lock->excluding, &op_of(request)->node);
		return;
	}
	pthread_mutex_lock(&own->lock);
	list_append(&own->holders, &op_of(request)->node);
	pthread_mutex_unlock(&own->lock);
}

static void unlock_shared_range(struct request *request)
{
	pthread_mutex_lock(&request->disk->shared_ranges.lock);
	list_remove(&op_of(request)->node);
	pthread_mutex_unlock(&request->disk->shared_ranges.lock);
}

static bool lock_or_wait(struct range_lock *range_lock, struct request *request)
{
	if (request->range_mode == RANGE_UNLOCKED)
		return true;

	bool is_free =
		list_is_empty(&range_lock->awaiting_range) && is_range_free(range_lock, request);

	if (is_free)
		lock_range(range_lock, request);
	else
		list_append(&range_lock->awaiting_range, &op_of(request)->node);
	return is_free;
}

static bool take_slot(struct range_lock *range_lock, struct request *request)
{
	bool is_other = !disk_op_has_payload(op_of(request));

	if (range_lock->busy_slots == UINT32_MAX ||
	    (is_other && range_lock->other_count == POOL_SLOTS - PAYLOAD_SLOTS))
		return false;
	request->pool_slot = (uint8_t)__builtin_ctz(~range_lock->busy_slots);
	range_lock->busy_slots |= BIT(request->pool_slot);
	range_lock->other_count += is_other;
	return true;
}

/* A released slot goes straight to a waiter, so taking a free one overtakes nobody. */
static bool take_slot_or_wait(struct range_lock *range_lock, struct request *request)
{
	struct disk_op *op = op_of(request);

	if (!request->needs_pool || take_slot(range_lock, request))
		return true;
	list_append(disk_op_has_payload(op) ? &range_lock->payloads_awaiting_slot
					    : &range_lock->others_awaiting_slot,
		    &op->node);
	return false;
}

static bool needs_nothing(const struct request *request)
{
	return request->range_mode == RANGE_UNLOCKED && !request->needs_pool;
}

static bool needs_only_a_shared_range(const struct request *request)
{
	return request->range_mode == RANGE_SHARED && !request->needs_pool;
}

/*
 * An exclusive request is counted before it looks through the disks' lists. So either it finds
 * this request there, or this one finds it counted.
 */
static bool try_share(struct range_lock *range_lock, struct request *request)
{
	struct shared_ranges *own = &request->disk->shared_ranges;

	pthread_mutex_lock(&own->lock);
	bool is_free = range_lock->exclusive_count == 0;

	if (is_free)
		list_append(&own->holders, &op_of(request)->node);
	pthread_mutex_unlock(&own->lock);
	return is_free;
}

bool range_lock_enter(struct range_lock *range_lock, struct request *request,
		      void (*admitted)(struct task *task))
{
	if (needs_nothing(request) ||
	    (needs_only_a_shared_range(request) && try_share(range_lock, request)))
		return true;
	request->task.run = admitted;
	pthread_mutex_lock(&range_lock->lock);
	range_lock->exclusive_count += request->range_mode == RANGE_EXCLUSIVE;

	bool is_admitted =
		take_slot_or_wait(range_lock, request) && lock_or_wait(range_lock, request);

	pthread_mutex_unlock(&range_lock->lock);
	return is_admitted;
}

static void hand_on_ranges(struct range_lock *range_lock)
{
	list_for_each(op, &range_lock->awaiting_range, struct disk_op, node) {
		struct request *next = request_of(op);

		if (!is_range_free(range_lock, next))
			break;
		list_remove(&op->node);
		lock_range(range_lock, next);
		loop_post(next->disk->loop, &next->task);
	}
}

static bool hand_on_slot(struct range_lock *range_lock, struct list *waiting)
{
	struct disk_op *op = list_first(waiting, struct disk_op, node);

	if (op == NULL || !take_slot(range_lock, request_of(op)))
		return false;
	list_remove(&op->node);
	if (lock_or_wait(range_lock, request_of(op)))
		loop_post(request_of(op)->disk->loop, &request_of(op)->task);
	return true;
}

/* Requests with no payload go first. Their own limit keeps them from starving reads and writes. */
static void free_slot(struct range_lock *range_lock, struct request *request)
{
	range_lock->busy_slots &= ~BIT(request->pool_slot);
	range_lock->other_count -= !disk_op_has_payload(op_of(request));
	if (!hand_on_slot(range_lock, &range_lock->others_awaiting_slot))
		hand_on_slot(range_lock, &range_lock->payloads_awaiting_slot);
}

void range_lock_leave(struct range_lock *range_lock, struct request *request)
{
	if (needs_nothing(request))
		return;
	if (request->range_mode == RANGE_SHARED)
		unlock_shared_range(request);
	/* Only an exclusive request waits for a shared range. */
	if (needs_only_a_shared_range(request) && range_lock->exclusive_count == 0)
		return;
	pthread_mutex_lock(&range_lock->lock);
	if (request->range_mode == RANGE_EXCLUSIVE)
		list_remove(&op_of(request)->node);
	hand_on_ranges(range_lock);
	if (request->needs_pool)
		free_slot(range_lock, request);
	range_lock->exclusive_count -= request->range_mode == RANGE_EXCLUSIVE;
	pthread_mutex_unlock(&range_lock->lock);
}

void range_lock_add_disk(struct range_lock *range_lock, struct shared_ranges *ranges)
{
	pthread_mutex_init(&ranges->lock, NULL);
	list_init(&ranges->holders);
	pthread_mutex_lock(&range_lock->lock);
	list_append(&range_lock->disks, &ranges->node);
	pthread_mutex_unlock(&range_lock->lock);
}

void range_lock_remove_disk(struct range_lock *range_lock, struct shared_ranges *ranges)
{
	pthread_mutex_lock(&range_lock->lock);
	list_remove(&ranges->node);
	pthread_mutex_unlock(&range_lock->lock);
	pthread_mutex_destroy(&ranges->lock);
}

void range_lock_init(struct range_lock *range_lock)
{
	pthread_mutex_init(&range_lock->lock, NULL);
	list_init(&range_lock->payloads_awaiting_slot);
	list_init(&range_lock->others_awaiting_slot);
	list_init(&range_lock->awaiting_range);
	list_init(&range_lock->disks);
	list_init(&range_lock->excluding);
}

void range_lock_destroy(struct range_lock *range_lock)
{
	pthread_mutex_destroy(&range_lock->lock);
}
