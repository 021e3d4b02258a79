#include "client/lib/grants.h"

#include <stdlib.h>

struct usage_message {
	struct wire_usage head;
	le16 weights[WIRE_SLOT_COUNT];
};

static bool take_offer(struct client_grants *grants, const struct wire_grants *message)
{
	uint32_t shift = from_le32(message->offer.part_shift);
	bool is_writable = wire_has_flag(&message->header, WIRE_GRANTS_WRITABLE);

	if (shift < WIRE_PART_SHIFT_MIN || shift > WIRE_PART_SHIFT_MAX)
		return false;
	if (grants->slots == NULL) {
		grants->slots = allocate(WIRE_SLOT_COUNT * sizeof(*grants->slots));
		grants->reported_weights = allocate(WIRE_SLOT_COUNT * sizeof(uint32_t));
		grants->is_writable = is_writable;
		atomic_store(&grants->part_shift, shift);
	}
	text_copy(grants->why_staged, sizeof(grants->why_staged), message->offer.why_staged);
	return shift == grants->part_shift && is_writable == grants->is_writable;
}

/* A grant needs a slot that is empty, and a recall must name the part that is in its slot. */
static bool take_change(struct client_grants *grants, const struct wire_grant *change)
{
	uint64_t offset = from_le64(change->offset), number = offset >> grants->part_shift;
	uint32_t bytes = from_le32(change->bytes);
	struct grant *grant = &grants->slots[wire_slot_of(number)];

	if (offset != number << grants->part_shift || bytes > BIT(grants->part_shift) ||
	    atomic_load(&grant->tag) != (bytes > 0 ? 0 : number + 1))
		return false;
	if (bytes > 0) {
		grant->address = from_le64(change->address);
		grant->bytes = bytes;
		grant->key = from_le32(change->key);
		grants->slot_count =
			(unsigned)max_u64(grants->slot_count, wire_slot_of(number) + 1);
	}
	atomic_store(&grant->tag, bytes > 0 ? number + 1 : 0);
	return true;
}

int client_grants_update(struct client_grants *grants, const struct wire_grants *message,
			 size_t size, bool *recalls, struct error *error)
{
	const struct wire_grant *changes = (const struct wire_grant *)(message + 1);
	uint32_t count = from_le32(message->count);
	bool is_sane = !grants->owes_answer && count <= WIRE_GRANTS_MAX &&
		       size >= sizeof(*message) + count * sizeof(*changes) &&
		       take_offer(grants, message);

	/* Recalls go last, so that no slot is filled again while a worker may still read it. */
	for (uint32_t i = 0; is_sane && i < count; i++)
		if (from_le32(changes[i].bytes) > 0)
			is_sane = take_change(grants, &changes[i]);
	*recalls = false;
	for (uint32_t i = 0; is_sane && i < count; i++) {
		if (from_le32(changes[i].bytes) == 0) {
			is_sane = take_change(grants, &changes[i]);
			*recalls = true;
		}
	}
	grants->owes_answer = true;
	return is_sane ? 0
		       : wire_violation(error, "grants that are out of turn, or could not work");
}

static uint64_t add_up_totals(const struct client_grants *grants, struct wire_totals *totals)
{
	uint64_t total_count = 0;

	for (unsigned command = DISK_READ; command <= DISK_WRITE; command++) {
		uint64_t count = 0, bytes = 0;

		for (unsigned i = 0; i < grants->usage_count; i++) {
			count += counter_get(&grants->usages[i]->counts[command]);
			bytes += counter_get(&grants->usages[i]->bytes[command]);
		}
		totals->counts[command] = to_le64(count);
		totals->bytes[command] = to_le64(bytes);
		total_count += count;
	}
	return total_count;
}

static le16 take_new_weight(struct client_grants *grants, unsigned slot)
{
	uint32_t earlier = grants->reported_weights[slot], sum = 0;

	for (unsigned i = 0; i < grants->usage_count; i++)
		sum += atomic_load_explicit(&grants->usages[i]->weights[slot],
					    memory_order_relaxed);
	grants->reported_weights[slot] = sum;
	return to_le16((uint16_t)min_u64(sum - earlier, UINT16_MAX));
}

void client_grants_report(struct client_grants *grants, bool is_answer)
{
	struct usage_message message;

	message.head = (struct wire_usage){
		.header = wire_header(WIRE_USAGE, is_answer ? WIRE_USAGE_ANSWER : 0)};

	uint64_t count = add_up_totals(grants, &message.head.totals);
	unsigned slot_count = count != grants->reported_count ? grants->slot_count : 0;

	if (slot_count == 0 && !is_answer)
		return;
	for (unsigned slot = 0; slot < slot_count; slot++)
		message.weights[slot] = take_new_weight(grants, slot);
	message.head.slot_count = to_le32(slot_count);
	grants->reported_count = count;
	grants->owes_answer &= !is_answer;
	ctrl_msg_send(grants->msgs, &message, sizeof(message.head) + slot_count * sizeof(le16));
}

void client_grants_destroy(struct client_grants *grants)
{
	free(grants->slots);
	free(grants->reported_weights);
}
