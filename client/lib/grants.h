/*
 * The parts of the export that one connection may reach one-sided. The main loop changes the table
 * as the server says, and answers it. The I/O queues look each request up in it, with no lock.
 */
#pragma once

#include "common/stats.h"
#include "common/wire/ctrl_msg.h"

struct grant {
	/* One more than the part's number, or 0. The rest is valid while this is set. */
	_Atomic uint64_t tag;
	uint64_t address;
	uint32_t bytes;
	uint32_t key;
};

/* What one I/O queue has moved one-sided. Only its worker writes here. */
struct grant_usage {
	counter counts[2], bytes[2];               /* by DISK_READ and DISK_WRITE */
	_Atomic uint32_t weights[WIRE_SLOT_COUNT]; /* of the reads in each slot; they wrap */
};

/* A place in the server's memory. */
struct remote_place {
	uint64_t address;
	uint32_t key;
	unsigned slot;
};

/* The owner sets `msgs`, and leaves the rest zeroed. */
struct client_grants {
	struct ctrl_msgs *msgs;
	_Atomic unsigned part_shift; /* 0 until the server's first word, and then it stays */
	bool is_writable;            /* set before that */
	char why_staged[sizeof(((struct wire_offer *)0)->why_staged)];
	struct grant *slots;
	unsigned slot_count; /* up to the last that was ever granted */

	const struct grant_usage *usages[WIRE_QUEUES_MAX];
	unsigned usage_count;
	uint32_t *reported_weights;
	uint64_t reported_count;
	bool owes_answer;
};

/*
 * Applies a GRANTS message. Answer it with client_grants_report(): at once, or if it `recalls`
 * anything, when every one-sided transfer that had begun by then has ended.
 */
int client_grants_update(struct client_grants *grants, const struct wire_grants *message,
			 size_t size, bool *recalls, struct error *error);
/* Sends a USAGE message, if it is an answer or there is news. */
void client_grants_report(struct client_grants *grants, bool is_answer);
void client_grants_destroy(struct client_grants *grants);

/* For a worker. False unless the whole range is in one granted part. */
static inline bool client_grants_find(const struct client_grants *grants, uint64_t offset,
				      uint32_t length, bool is_write, struct remote_place *place)
{
	unsigned shift = atomic_load_explicit(&grants->part_shift, memory_order_acquire);

	if (shift == 0 || (is_write && !grants->is_writable))
		return false;

	uint64_t number = offset >> shift, start = offset - (number << shift);
	const struct grant *grant = &grants->slots[wire_slot_of(number)];

	if (atomic_load_explicit(&grant->tag, memory_order_acquire) != number + 1 ||
	    !range_fits(start, length, grant->bytes))
		return false;
	*place = (struct remote_place){grant->address + start, grant->key, wire_slot_of(number)};
	return true;
}

static inline void grant_usage_add(struct grant_usage *usage, enum disk_command command,
				   unsigned slot, uint32_t length)
{
	uint32_t weight = atomic_load_explicit(&usage->weights[slot], memory_order_relaxed);

	counter_add(&usage->counts[command], 1);
	counter_add(&usage->bytes[command], length);
	atomic_store_explicit(&usage->weights[slot], weight + wire_read_weight(length),
			      memory_order_relaxed);
}
