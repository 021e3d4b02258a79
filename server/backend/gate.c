/*
 * Admits a store's requests from all loops. A request first takes a helper slot if it needs one,
 * which bounds the threads in use, and then its claim, which keeps a read-modify-write apart from
 * every other change to its blocks. Each is first come first served, and one that waits for a slot
 * holds up nobody's claim. A request waits in a list, so no thread waits with it.
 */
#include "server/backend/request.h"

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

static bool may_claim(struct gate *gate, const struct request *request)
{
	return !overlaps_any(&gate->excluding, request) &&
	       (request->claim == CLAIM_SHARED || !overlaps_any(&gate->sharing, request));
}

static void claim(struct gate *gate, struct request *request)
{
	list_append(request->claim == CLAIM_SHARED ? &gate->sharing : &gate->excluding,
		    &op_of(request)->node);
}

static bool claim_or_wait(struct gate *gate, struct request *request)
{
	if (request->claim == CLAIM_NONE)
		return true;

	bool is_free = list_is_empty(&gate->awaiting_claim) && may_claim(gate, request);

	if (is_free)
		claim(gate, request);
	else
		list_append(&gate->awaiting_claim, &op_of(request)->node);
	return is_free;
}

static bool take_slot(struct gate *gate, struct request *request)
{
	bool is_other = !disk_op_has_payload(op_of(request));

	if (gate->busy_slots == UINT32_MAX ||
	    (is_other && gate->other_count == HELPER_SLOTS - PAYLOAD_SLOTS))
		return false;
	request->helper_slot = (uint8_t)__builtin_ctz(~gate->busy_slots);
	gate->busy_slots |= BIT(request->helper_slot);
	gate->other_count += is_other;
	return true;
}

/* A slot that comes free is handed on at once, so one that is free has nobody waiting for it. */
static bool take_slot_or_wait(struct gate *gate, struct request *request)
{
	struct disk_op *op = op_of(request);

	if (!request->needs_helper || take_slot(gate, request))
		return true;
	list_append(disk_op_has_payload(op) ? &gate->payloads_awaiting_slot
					    : &gate->others_awaiting_slot,
		    &op->node);
	return false;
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
	bool is_admitted = take_slot_or_wait(gate, request) && claim_or_wait(gate, request);

	pthread_mutex_unlock(&gate->lock);
	return is_admitted;
}

static void hand_on_claims(struct gate *gate)
{
	list_for_each(op, &gate->awaiting_claim, struct disk_op, node) {
		struct request *next = request_of(op);

		if (!may_claim(gate, next))
			break;
		list_remove(&op->node);
		claim(gate, next);
		loop_post(next->disk->loop, &next->task);
	}
}

static bool hand_on_slot(struct gate *gate, struct list *waiting)
{
	struct disk_op *op = list_first(waiting, struct disk_op, node);

	if (op == NULL || !take_slot(gate, request_of(op)))
		return false;
	list_remove(&op->node);
	if (claim_or_wait(gate, request_of(op)))
		loop_post(request_of(op)->disk->loop, &request_of(op)->task);
	return true;
}

/* The others go first, since they have a limit of their own and payloads have none. */
static void free_slot(struct gate *gate, struct request *request)
{
	gate->busy_slots &= ~BIT(request->helper_slot);
	gate->other_count -= !disk_op_has_payload(op_of(request));
	if (!hand_on_slot(gate, &gate->others_awaiting_slot))
		hand_on_slot(gate, &gate->payloads_awaiting_slot);
}

void gate_leave(struct gate *gate, struct request *request)
{
	if (needs_nothing(request))
		return;
	pthread_mutex_lock(&gate->lock);
	list_remove(&op_of(request)->node);
	hand_on_claims(gate);
	if (request->needs_helper)
		free_slot(gate, request);
	pthread_mutex_unlock(&gate->lock);
}
