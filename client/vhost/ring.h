/*
 * A split virtqueue, from the device's side. The guest can change any byte of it at any time, so
 * each value is read once and then checked. A failure's text is what the guest has got wrong.
 */
#pragma once

#include <linux/vhost_types.h>
#include <linux/virtio_ring.h>

#include "client/vhost/memory.h"

enum {
	RING_SIZE_MAX = 32768
};

/* One ring's part of the in-flight area, which the VMM keeps for our successor. */
struct inflight_table {
	uint64_t features;
	uint16_t version; /* 0 until it is first used */
	uint16_t size;
	uint16_t last_batch_head;
	uint16_t used_index; /* behind the ring's while the last batch is still marked */
	struct inflight_entry {
		uint8_t is_in_flight;
		uint8_t padding[5];
		uint16_t next; /* in the batch */
		uint64_t counter;
	} entries[];
};

size_t inflight_table_bytes(unsigned ring_size);

struct ring {
	/* Set by the owner. */
	struct guest_memory *memory;
	uint16_t size; /* a power of two */
	struct vhost_vring_addr addresses;
	uint16_t next_available;
	bool has_event_index;
	struct inflight_table *inflight; /* may be NULL */

	struct vring_desc *descriptors; /* NULL while the ring is not mapped */
	struct vring_avail *available;
	struct vring_used *used;
	uint16_t next_used, published_used;
	uint64_t counter;
};

/* Before the start, and after each change of the addresses or the memory. */
int ring_map(struct ring *ring, struct error *error);

static inline bool ring_is_mapped(const struct ring *ring)
{
	return ring->descriptors != NULL;
}

/* Fills `heads` with what a predecessor left in flight, oldest first, and returns their count. */
unsigned ring_start(struct ring *ring, uint16_t *heads);

/* Returns how many chains wait, or fails. */
int ring_count_available(const struct ring *ring, struct error *error);
/* The head of the first of those. */
int ring_peek(const struct ring *ring, uint16_t *head, struct error *error);
void ring_take(struct ring *ring, uint16_t head);
/* Asks for a kick at the next chain. False if one has come already. */
bool ring_await_kick(struct ring *ring);

void ring_complete(struct ring *ring, uint16_t head, uint32_t written_bytes);
/* Shows the completions to the guest. Returns whether it wants an interrupt for them. */
bool ring_publish(struct ring *ring);

/* A place in a chain of descriptors. A copy of it is a bookmark. */
struct chain {
	uint64_t address; /* with `length`, the rest of the present descriptor */
	uint32_t length;
	uint16_t flags, next;
	uint64_t table_address; /* of an indirect table, once the chain has entered one */
	uint32_t table_size;
	uint32_t steps_left;
};

struct chain_shape {
	uint32_t readable_bytes, writable_bytes;
	uint64_t last_address; /* of the last writable byte */
};

struct chain chain_begin(const struct ring *ring, uint16_t head);
/* Checks a whole chain. */
int chain_measure(const struct ring *ring, struct chain chain, struct chain_shape *shape,
		  struct error *error);
/* Moves on by `length` bytes. */
int chain_access(const struct ring *ring, struct chain *chain, enum guest_access access, void *data,
		 uint32_t length, struct error *error);
