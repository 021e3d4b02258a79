/*
 * Admits a store's requests from all loops, first come first served. It keeps a read-modify-write
 * apart from every other change to its blocks, and bounds the helper threads in use. A request
 * waits in a list, so no thread waits with it.
 */
#include "server/store/request.h"

static_assert(HELPER_SLOTS == 32, "busy_slots has a bit for each");

static bool overlaps_any(struct list *holders, const struct request *request)
{
	list_for_each(op, holders, struct disk_op, node) {
		const struct request *holder = request_of(op);

		if (holder->claim_start < request->claim_end &&
		    request->claim_start < holder->claim_end)
			return true;
	}
	return false;
}

static bool may_enter(struct gate *gate, const struct request *request)
{
	if (request->needs_helper && gate->busy_slots == UINT32_MAX)
		return false;
	if (request->claim == CLAIM_NONE)
		return true;
	if (overlaps_any(&gate->excluding, request))
		return false;
	return request->claim == CLAIM_SHARED || !overlaps_any(&gate->sharing, request);
}

static void admit(struct gate *gate, struct request *request)
{
	if (request->needs_helper) {
		request->helper_slot = (uint8_t)__builtin_ctz(~gate->busy_slots);
		gate->busy_slots |= BIT(request->helper_slot);
	}
	if (request->claim != CLAIM_NONE)
		list_append(request->claim == CLAIM_SHARED ? &gate->sharing : &gate->excluding,
			    &op_of(request)->node);
}

static bool needs_nothing(const struct request *request)
{
	return request->claim == CLAIM_NONE && !request->needs_helper;
}

bool gate_enter(struct gate *gate, struct request *request, void (*admitted)(struct task *task))
{
	if (needs_nothing(request))
		return true;
	request->task.run = admitted;
	pthread_mutex_lock(&gate->lock);
	bool is_admitted = list_is_empty(&gate->waiting) && may_enter(gate, request);

	if (is_admitted)
		admit(gate, request);
	else
		list_append(&gate->waiting, &op_of(request)->node);
	pthread_mutex_unlock(&gate->lock);
	return is_admitted;
}

void gate_leave(struct gate *gate, struct request *request)
{
	if (needs_nothing(request))
		return;
	pthread_mutex_lock(&gate->lock);
	list_remove(&op_of(request)->node);
	if (request->needs_helper)
		gate->busy_slots &= ~BIT(request->helper_slot);
	list_for_each(op, &gate->waiting, struct disk_op, node) {
		struct request *next = request_of(op);

		if (!may_enter(gate, next))
			break;
		list_remove(&op->node);
		admit(gate, next);
		loop_post(next->disk->loop, &next->task);
	}
	pthread_mutex_unlock(&gate->lock);
}
