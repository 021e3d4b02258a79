#include "server/pins/parts.h"

#include <stdlib.h>

/* In each tick. Heat then stands for the reads of about the last three seconds. */
#define COOLING (15.0F / 16)
/* Clients report once a second, so a new part's heat says nothing yet. */
#define SETTLING_TIME (3 * SECOND)
#define SCAN_INTERVAL (5 * SECOND)

enum {
	PART_BYTES_MAX = 1 << WIRE_PART_SHIFT_MAX,
	SAMPLE_COUNT_BITS = 20,
	SAMPLE_COUNT_MAX = (1 << SAMPLE_COUNT_BITS) - 1,

	HOT = 4,
	/* Heat that a part loses if it was not cached, so that it is not tried again at once. */
	MISS_PENALTY = 64,
	/* A candidate must have twice the heat of the part that it displaces, and this much more.
	 */
	DISPLACING_MARGIN = 16,
	/* For one tick. They bound what a load that is too cold or too wide can waste. */
	CANDIDATES_MAX = 64,
	DISPLACEMENTS_MAX = 8,

	/* A small export is scanned after its first so many reads, or if so many parts turn hot.
	 */
	SCAN_READ_COUNT = 16,
	SCAN_HOT_COUNT = 4,
};

#define for_each_slot(part, parts)                                                                 \
	for (struct part *part = (parts)->slots; part < (parts)->slots + (parts)->slot_count;      \
	     part++)

static void enter(struct parts *parts, struct part *part, enum part_state state)
{
	static const unsigned may_follow[PART_STATE_COUNT] = {
		[PART_UNMAPPED] = BIT(PART_MAPPING),
		[PART_MAPPING] = BIT(PART_OFFERED) | BIT(PART_WITHDRAWN) | BIT(PART_UNMAPPED),
		[PART_OFFERED] = BIT(PART_WITHDRAWN),
		[PART_WITHDRAWN] = BIT(PART_UNMAPPING),
		[PART_UNMAPPING] = BIT(PART_UNMAPPED),
	};
	const unsigned offered = BIT(PART_MAPPING) | BIT(PART_OFFERED);
	const unsigned taken = offered | BIT(PART_WITHDRAWN);
	struct pin_budget *budget = parts->budget;

	assert(may_follow[part->state] & BIT(state));
	parts->offered_count += state == PART_OFFERED;
	parts->offered_count -= part->state == PART_OFFERED;
	if (budget != NULL) {
		budget->offered_bytes -= offered & BIT(part->state) ? part->bytes : 0;
		budget->offered_bytes += offered & BIT(state) ? part->bytes : 0;
		budget->taken_bytes -= taken & BIT(part->state) ? part->bytes : 0;
		budget->taken_bytes += taken & BIT(state) ? part->bytes : 0;
	}
	part->state = state;
	if (state == PART_WITHDRAWN)
		loop_defer(parts->loop, parts->withdrawn);
}

/* The budget. */

void pin_budget_init(struct pin_budget *budget, uint64_t limit_bytes)
{
	*budget = (struct pin_budget){.limit_bytes = limit_bytes, .reclaimable_bytes = UINT64_MAX};
	list_init(&budget->users);
}

uint64_t pin_budget_allowed_bytes(const struct pin_budget *budget)
{
	return min_u64(budget->limit_bytes, budget->reclaimable_bytes / 2);
}

/* Withdraws the coldest part of any export, if it has less heat and was offered before then. */
static bool withdraw_coldest(struct pin_budget *budget, float heat, uint64_t offered_before)
{
	struct parts *owner = NULL;
	struct part *coldest = NULL;

	list_for_each(parts, &budget->users, struct parts, budget_node) {
		if (parts->offered_count == 0)
			continue;
		for_each_slot(part, parts)
		{
			if (part->state == PART_OFFERED && part->heat < heat &&
			    part->offered_time < offered_before) {
				owner = parts;
				coldest = part;
				heat = part->heat;
			}
		}
	}
	if (coldest != NULL)
		enter(owner, coldest, PART_WITHDRAWN);
	return coldest != NULL;
}

void pin_budget_shed(struct pin_budget *budget)
{
	while (budget->offered_bytes > pin_budget_allowed_bytes(budget) &&
	       withdraw_coldest(budget, (float)UINT64_MAX, FOREVER))
		continue;
}

/* Heat. */

/*
 * Workers may lose each other's counts here, which does no harm. Of the parts that share a slot,
 * the one that has most of the reads prevails.
 */
void parts_note_read(struct parts *parts, uint64_t offset, uint32_t length)
{
	uint64_t number = offset >> parts->part_shift;
	counter *sample = &parts->samples[wire_slot_of(number)];
	uint64_t seen = counter_get(sample), count = seen & SAMPLE_COUNT_MAX;
	unsigned weight = wire_read_weight(length);

	if (seen >> SAMPLE_COUNT_BITS == number)
		counter_set(sample, seen + min_u64(weight, SAMPLE_COUNT_MAX - count));
	else if (count > weight)
		counter_set(sample, seen - weight);
	else
		counter_set(sample, number << SAMPLE_COUNT_BITS | weight);
}

void parts_add_heat(struct parts *parts, unsigned slot, unsigned weight)
{
	parts->slots[slot].heat += (float)weight;
	parts->slots[slot].last_read = parts->last_read = loop_now(parts->loop);
}

static void take_sample(struct parts *parts, unsigned slot)
{
	uint64_t sample = atomic_exchange_explicit(&parts->samples[slot], 0, memory_order_relaxed);
	uint64_t offset = sample >> SAMPLE_COUNT_BITS << parts->part_shift;
	unsigned count = sample & SAMPLE_COUNT_MAX;
	struct part *part = &parts->slots[slot];

	parts->read_count = (unsigned)min_u64(parts->read_count + count, SCAN_READ_COUNT);
	parts->last_read = loop_now(parts->loop);
	if (part->offset != offset && part->state == PART_UNMAPPED && part->heat <= (float)count)
		*part = (struct part){.offset = offset};
	if (part->offset == offset) {
		parts_add_heat(parts, slot, count);
		return;
	}
	/* Reads of another part cool this one, so the more used of the two ends up in the slot. */
	part->heat -= (float)count;
	if (part->state == PART_OFFERED && part->heat < -MISS_PENALTY)
		enter(parts, part, PART_WITHDRAWN);
}

void parts_tick(struct parts *parts)
{
	uint64_t now = loop_now(parts->loop);

	if (parts->budget == NULL)
		return;
	if (parts_are_idle(parts)) {
		parts->read_count = 0;
		parts->scan_time = 0;
		parts->wants_scan = false;
	}
	for_each_slot(part, parts)
	{
		unsigned slot = (unsigned)(part - parts->slots);

		part->heat = now < part->last_read + PIN_IDLE_TIME ? part->heat * COOLING : 0;
		part->earlier_heat = part->heat;
		if (counter_get(&parts->samples[slot]) != 0)
			take_sample(parts, slot);
		if (part->state == PART_OFFERED &&
		    now >= max_u64(part->last_read, part->offered_time) + PIN_IDLE_TIME)
			enter(parts, part, PART_WITHDRAWN);
	}
	parts->wants_scan |= parts->scan_time == 0 && parts->read_count == SCAN_READ_COUNT;
}

bool parts_are_idle(const struct parts *parts)
{
	return parts->last_read == 0 || loop_now(parts->loop) >= parts->last_read + PIN_IDLE_TIME;
}

/* Choosing. */

static bool has_room(const struct parts *parts)
{
	return parts->budget == NULL || parts->budget->taken_bytes + parts_part_bytes(parts) <=
						pin_budget_allowed_bytes(parts->budget);
}

static void add_to_job(struct parts *parts, struct part *part, bool is_hot, struct list *job)
{
	part->bytes = (uint32_t)min_u64(parts->size - part->offset, parts_part_bytes(parts));
	part->holes_are_cached = is_hot;
	enter(parts, part, PART_MAPPING);
	list_append(job, &part->job_node);
}

static int hottest_first(const void *left, const void *right)
{
	const struct part *a = *(struct part *const *)left, *b = *(struct part *const *)right;

	if (a->earlier_heat == b->earlier_heat)
		return a < b ? -1 : 1;
	return a->earlier_heat > b->earlier_heat ? -1 : 1;
}

/* A part must be read again in a later tick, so that one pass over a file pins next to nothing. */
static bool is_candidate(const struct parts *parts, const struct part *part)
{
	return part->state == PART_UNMAPPED && part->earlier_heat >= HOT &&
	       part->heat > part->earlier_heat && part->offset < parts->size;
}

static void choose_hot(struct parts *parts, struct list *job)
{
	uint64_t now = loop_now(parts->loop), settled = now - min_u64(now, SETTLING_TIME);
	struct part *candidates[WIRE_SLOT_COUNT];
	unsigned count = 0, displaced_count = 0;

	for_each_slot(part, parts) if (is_candidate(parts, part)) candidates[count++] = part;
	qsort(candidates, count, sizeof(struct part *), hottest_first);
	for (unsigned i = 0; i < count && i < CANDIDATES_MAX; i++) {
		float beaten_heat = (candidates[i]->earlier_heat - DISPLACING_MARGIN) / 2;

		/* A displaced part frees its room only once it is unpinned, so a later tick takes
		 * that. */
		if (has_room(parts))
			add_to_job(parts, candidates[i], true, job);
		else if (displaced_count++ == DISPLACEMENTS_MAX ||
			 !withdraw_coldest(parts->budget, beaten_heat, settled))
			return;
	}
}

static void choose_all(struct parts *parts, struct list *job)
{
	for_each_slot(part, parts)
	{
		if (part->state == PART_UNMAPPED && has_room(parts)) {
			part->offset = (uint64_t)(part - parts->slots) << parts->part_shift;
			add_to_job(parts, part, false, job);
		}
	}
}

void parts_choose(struct parts *parts, struct list *job)
{
	if (parts->budget == NULL) {
		choose_all(parts, job);
		return;
	}
	choose_hot(parts, job);
	if (parts->wants_scan && parts->size <= parts->budget->limit_bytes) {
		parts->scan_time = loop_now(parts->loop);
		choose_all(parts, job);
	}
	parts->wants_scan = false;
}

void parts_collect(struct parts *parts, struct list *job)
{
	for_each_slot(part, parts)
	{
		if (part->state == PART_WITHDRAWN && part->holder_count == 0) {
			enter(parts, part, PART_UNMAPPING);
			list_append(job, &part->job_node);
		}
	}
}

void parts_finish_job(struct parts *parts, struct list *job, bool has_failed,
		      bool (*may_offer)(struct parts *parts, const struct part *part))
{
	uint64_t now = loop_now(parts->loop);
	unsigned hot_count = 0;

	for (struct part *part; (part = list_pop(job, struct part, job_node)) != NULL;) {
		if (part->base == NULL) {
			if (part->state == PART_MAPPING && part->holes_are_cached && !has_failed)
				part->heat = -MISS_PENALTY;
			enter(parts, part, PART_UNMAPPED);
			continue;
		}
		hot_count += part->holes_are_cached;
		part->offered_time = now;
		enter(parts, part, may_offer(parts, part) ? PART_OFFERED : PART_WITHDRAWN);
	}
	parts->wants_scan |= has_failed || (hot_count >= SCAN_HOT_COUNT &&
					    now >= parts->scan_time + SCAN_INTERVAL);
}

bool parts_withdraw(struct parts *parts, uint64_t start, uint64_t end)
{
	uint64_t first = start >> parts->part_shift, last = (end - 1) >> parts->part_shift;
	bool are_unpinned = true;

	for (uint64_t i = 0; i <= last - first && i < WIRE_SLOT_COUNT; i++) {
		struct part *part = &parts->slots[wire_slot_of(first + i)];

		if (part->offset >= end || part->offset + part->bytes <= start)
			continue;
		if (part->state == PART_OFFERED) {
			part->heat = part->earlier_heat = 0;
			enter(parts, part, PART_WITHDRAWN);
		}
		are_unpinned &= part->holder_count == 0;
	}
	return are_unpinned;
}

/* Its life. */

void parts_set_size(struct parts *parts, uint64_t size)
{
	parts->size = size;
	parts->slot_count = (unsigned)min_u64(
		round_up(size, parts_part_bytes(parts)) >> parts->part_shift, WIRE_SLOT_COUNT);
}

/* Half of the slots are left spare, so that few parts share one and an export can grow. */
static unsigned choose_part_shift(uint64_t least_bytes, uint64_t total_bytes)
{
	uint64_t bytes = max_u64(least_bytes, total_bytes / (WIRE_SLOT_COUNT / 2));

	return 64 - (unsigned)__builtin_clzll(min_u64(bytes, PART_BYTES_MAX) - 1);
}

void parts_init(struct parts *parts, const struct backend *backend, struct pin_budget *budget,
		struct loop *loop, struct task *withdrawn)
{
	uint64_t size = atomic_load(&backend->size);

	*parts = (struct parts){
		.budget = budget,
		.withdrawn = withdrawn,
		.loop = loop,
		.part_shift = choose_part_shift(backend->pinning.least_part_bytes,
						budget != NULL ? min_u64(budget->limit_bytes, size)
							       : size),
		.slots = allocate(WIRE_SLOT_COUNT * sizeof(*parts->slots)),
		.samples = allocate(WIRE_SLOT_COUNT * sizeof(*parts->samples)),
	};
	parts_set_size(parts, size);
	if (budget != NULL)
		list_append(&budget->users, &parts->budget_node);
}

void parts_destroy(struct parts *parts)
{
	for_each_slot(part, parts) assert(part->state == PART_UNMAPPED);
	list_remove(&parts->budget_node);
	free(parts->slots);
	free(parts->samples);
}
