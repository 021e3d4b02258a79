#include "client/vhost/ring.h"

#include <endian.h>
#include <stdatomic.h>
#include <stdlib.h>

static uint16_t load(const uint16_t *field)
{
	return le16toh(__atomic_load_n(field, __ATOMIC_ACQUIRE));
}

static void log_used_write(struct ring *ring, const void *field, size_t length)
{
	uint64_t offset = (uint64_t)((const uint8_t *)field - (uint8_t *)ring->used);

	if (ring->addresses.flags & BIT(VHOST_VRING_F_LOG))
		guest_memory_mark_dirty(ring->memory, ring->addresses.log_guest_addr + offset,
					length);
}

/* Sequentially consistent, so that the guest sees it before we next read the guest's index. */
static void store_used(struct ring *ring, uint16_t *field, uint16_t value)
{
	__atomic_store_n(field, htole16(value), __ATOMIC_SEQ_CST);
	log_used_write(ring, field, sizeof(*field));
}

static void *map_part(const struct ring *ring, uint64_t address, size_t bytes, size_t alignment)
{
	void *part = guest_memory_find_vmm_range(ring->memory, address, bytes);

	return (uintptr_t)part % alignment == 0 ? part : NULL;
}

/* Each of the two lists ends with an event index. */
int ring_map(struct ring *ring, struct error *error)
{
	const struct vhost_vring_addr *at = &ring->addresses;
	size_t size = ring->size;

	ring->descriptors = map_part(ring, at->desc_user_addr, size * sizeof(struct vring_desc),
				     VRING_DESC_ALIGN_SIZE);
	ring->available = map_part(ring, at->avail_user_addr,
				   sizeof(struct vring_avail) + (size + 1) * sizeof(uint16_t),
				   VRING_AVAIL_ALIGN_SIZE);
	ring->used = map_part(ring, at->used_user_addr,
			      sizeof(struct vring_used) + size * sizeof(struct vring_used_elem) +
				      sizeof(uint16_t),
			      VRING_USED_ALIGN_SIZE);
	if (ring->descriptors != NULL && ring->available != NULL && ring->used != NULL)
		return 0;
	ring->descriptors = NULL;
	return error_set(error, -EPROTO, "a ring that is misaligned, or not in shared memory");
}

/* The in-flight area. A kill may come between any two of the stores to it. */

size_t inflight_table_bytes(unsigned ring_size)
{
	return round_up(sizeof(struct inflight_table) + ring_size * sizeof(struct inflight_entry),
			64);
}

static struct inflight_entry *entry_of(const struct ring *ring, unsigned head)
{
	return &ring->inflight->entries[head & (ring->size - 1U)];
}

static void unmark_last_batch(struct ring *ring)
{
	struct inflight_table *table = ring->inflight;
	uint16_t head = table->last_batch_head;

	for (uint16_t left = ring->next_used - table->used_index; left > 0; left--) {
		entry_of(ring, head)->is_in_flight = false;
		head = entry_of(ring, head)->next;
	}
	atomic_signal_fence(memory_order_seq_cst);
	table->used_index = ring->next_used;
}

static int compare_age(const void *a, const void *b, void *ring)
{
	uint64_t first = entry_of(ring, *(const uint16_t *)a)->counter;
	uint64_t second = entry_of(ring, *(const uint16_t *)b)->counter;

	return (first > second) - (first < second);
}

unsigned ring_start(struct ring *ring, uint16_t *heads)
{
	struct inflight_table *table = ring->inflight;
	unsigned count = 0;

	ring->next_used = ring->published_used = load(&ring->used->idx);
	/* Another back end may have turned kicks off. */
	store_used(ring, &ring->used->flags, 0);
	if (table == NULL)
		return 0;
	if (table->version == 0) {
		table->size = ring->size;
		table->used_index = ring->next_used;
		atomic_signal_fence(memory_order_seq_cst);
		table->version = 1;
		return 0;
	}
	unmark_last_batch(ring);
	for (uint16_t head = 0; head < ring->size; head++) {
		if (!entry_of(ring, head)->is_in_flight)
			continue;
		heads[count++] = head;
		ring->counter = max_u64(ring->counter, entry_of(ring, head)->counter);
	}
	qsort_r(heads, count, sizeof(*heads), compare_age, ring);
	ring->next_available = (uint16_t)(ring->next_used + count);
	return count;
}

/* Taking and completing. */

int ring_count_available(const struct ring *ring, struct error *error)
{
	uint16_t count = load(&ring->available->idx) - ring->next_available;

	if (count > ring->size)
		return error_set(error, -EPROTO, "%u requests at once in a ring of %u", count,
				 ring->size);
	return count;
}

int ring_peek(const struct ring *ring, uint16_t *head, struct error *error)
{
	*head = load(&ring->available->ring[ring->next_available & (ring->size - 1U)]);
	if (*head >= ring->size)
		return error_set(error, -EPROTO, "a request that begins outside its ring");
	return 0;
}

void ring_take(struct ring *ring, uint16_t head)
{
	ring->next_available++;
	if (ring->inflight == NULL)
		return;
	entry_of(ring, head)->counter = ++ring->counter;
	atomic_signal_fence(memory_order_seq_cst);
	entry_of(ring, head)->is_in_flight = true;
}

bool ring_await_kick(struct ring *ring)
{
	if (ring->has_event_index)
		store_used(ring, (uint16_t *)&ring->used->ring[ring->size], ring->next_available);
	return le16toh(__atomic_load_n(&ring->available->idx, __ATOMIC_SEQ_CST)) ==
	       ring->next_available;
}

void ring_complete(struct ring *ring, uint16_t head, uint32_t written_bytes)
{
	struct vring_used_elem *element = &ring->used->ring[ring->next_used++ & (ring->size - 1U)];

	*element = (struct vring_used_elem){htole32(head), htole32(written_bytes)};
	log_used_write(ring, element, sizeof(*element));
	if (ring->inflight == NULL)
		return;
	entry_of(ring, head)->next = ring->inflight->last_batch_head;
	ring->inflight->last_batch_head = head;
}

bool ring_publish(struct ring *ring)
{
	uint16_t earlier = ring->published_used;

	if (earlier == ring->next_used)
		return false;
	ring->published_used = ring->next_used;
	store_used(ring, &ring->used->idx, ring->next_used);
	if (ring->inflight != NULL)
		unmark_last_batch(ring);

	const uint16_t *wish = ring->has_event_index ? &ring->available->ring[ring->size]
						     : &ring->available->flags;
	uint16_t value = le16toh(__atomic_load_n(wish, __ATOMIC_SEQ_CST));

	return ring->has_event_index ? vring_need_event(value, ring->next_used, earlier)
				     : !(value & VRING_AVAIL_F_NO_INTERRUPT);
}

/* Chains. */

struct chain chain_begin(const struct ring *ring, uint16_t head)
{
	return (struct chain){.flags = VRING_DESC_F_NEXT, .next = head, .steps_left = ring->size};
}

static int read_descriptor(const struct ring *ring, struct chain *chain, struct error *error)
{
	struct vring_desc copy = {0};
	int err = 0;

	if (!(chain->flags & VRING_DESC_F_NEXT))
		return error_set(error, -EPROTO, "a descriptor chain that ends too early");
	if (chain->next >= (chain->table_size ?: ring->size))
		return error_set(error, -EPROTO, "a descriptor chain that leaves its table");
	if (chain->steps_left-- == 0)
		return error_set(error, -EPROTO, "a descriptor chain that loops");
	if (chain->table_size == 0)
		copy = ring->descriptors[chain->next];
	else
		err = guest_memory_access(ring->memory, GUEST_READ,
					  chain->table_address + chain->next * sizeof(copy), &copy,
					  sizeof(copy), error);
	/* Keep the compiler from reading the guest's bytes again in place of the copy. */
	atomic_signal_fence(memory_order_seq_cst);
	chain->address = le64toh(copy.addr);
	chain->length = le32toh(copy.len);
	chain->flags = le16toh(copy.flags);
	chain->next = le16toh(copy.next);
	return err;
}

static int enter_indirect_table(struct chain *chain, struct error *error)
{
	uint32_t size = chain->length / sizeof(struct vring_desc);

	if (chain->table_size != 0 || (chain->flags & VRING_DESC_F_NEXT))
		return error_set(error, -EPROTO, "an indirect table that is nested or chained");
	if (size == 0 || size > RING_SIZE_MAX || chain->length % sizeof(struct vring_desc) != 0)
		return error_set(error, -EPROTO, "an indirect table of %u bytes", chain->length);
	*chain = (struct chain){.flags = VRING_DESC_F_NEXT,
				.table_address = chain->address,
				.table_size = size,
				.steps_left = size};
	return 0;
}

/* An indirect table counts as an empty descriptor. */
static int step(const struct ring *ring, struct chain *chain, struct error *error)
{
	int err = read_descriptor(ring, chain, error);

	if (err == 0 && (chain->flags & VRING_DESC_F_INDIRECT))
		err = enter_indirect_table(chain, error);
	return err;
}

int chain_measure(const struct ring *ring, struct chain chain, struct chain_shape *shape,
		  struct error *error)
{
	*shape = (struct chain_shape){0};
	while (chain.flags & VRING_DESC_F_NEXT) {
		int err = step(ring, &chain, error);

		if (err == 0)
			err = guest_memory_access(ring->memory, GUEST_CHECK, chain.address, NULL,
						  chain.length, error);
		if (err < 0)
			return err;
		if (chain.length == 0)
			continue;
		if (chain.length > UINT32_MAX - shape->readable_bytes - shape->writable_bytes)
			return error_set(error, -EPROTO, "a request of more than 4 GiB");
		if (chain.flags & VRING_DESC_F_WRITE) {
			shape->writable_bytes += chain.length;
			shape->last_address = chain.address + chain.length - 1;
		} else if (shape->writable_bytes == 0) {
			shape->readable_bytes += chain.length;
		} else {
			return error_set(error, -EPROTO, "a readable buffer after a writable one");
		}
	}
	return 0;
}

int chain_access(const struct ring *ring, struct chain *chain, enum guest_access access, void *data,
		 uint32_t length, struct error *error)
{
	int err = 0;

	for (uint32_t done = 0; done < length && err == 0;) {
		uint32_t part = (uint32_t)min_u64(chain->length, length - done);

		if (part == 0) {
			err = step(ring, chain, error);
			continue;
		}
		if (access == GUEST_WRITE && !(chain->flags & VRING_DESC_F_WRITE))
			return error_set(error, -EPROTO, "a descriptor that changed while in use");
		if (access != GUEST_CHECK)
			err = guest_memory_access(ring->memory, access, chain->address,
						  (uint8_t *)data + done, part, error);
		chain->address += part;
		chain->length -= part;
		done += part;
	}
	return err;
}
