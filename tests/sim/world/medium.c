#include "tests/sim/world/medium.h"

#include <inttypes.h>
#include <string.h>

enum {
	MEDIUM_BYTES_MAX = MEDIUM_BLOCKS_MAX * 32768,
	CHANGES_MAX = 1 << 16,
};

struct medium medium;

static uint8_t storage[MEDIUM_BYTES_MAX] __attribute__((aligned(4096)));
static moment latest[MEDIUM_BLOCKS_MAX];
/* Change 0 is the zeroes that every block starts with. */
static struct change {
	uint64_t value;
	moment previous; /* of the same block */
} changes[CHANGES_MAX];

void block_fill(void *block, uint64_t value)
{
	memcpy(block, &value, sizeof(value));
	for (size_t filled = sizeof(value); filled < medium.block_bytes; filled *= 2)
		memcpy((char *)block + filled, block, filled);
}

uint64_t block_value(const void *block)
{
	const uint64_t *words = block;

	require(memcmp(words, words + 1, medium.block_bytes - sizeof(*words)) == 0,
		"promise 1: a block that starts with %#" PRIx64 " is torn", words[0]);
	return words[0];
}

static void record(unsigned block, uint64_t value)
{
	require(medium.now + 1 < CHANGES_MAX, "liveness: the export is written without end");
	changes[++medium.now] = (struct change){value, latest[block]};
	latest[block] = medium.now;
}

static void overwrite(unsigned block, uint64_t value)
{
	block_fill(medium.bytes + (size_t)block * medium.block_bytes, value);
	record(block, value);
	medium.durable[block] = medium.now;
}

void medium_begin(uint32_t block_bytes, uint32_t block_count,
		  void (*written)(unsigned block, uint64_t value))
{
	medium = (struct medium){storage, block_bytes, block_count, .written = written};
	memset(latest, 0, sizeof(latest));
	memset(storage, 0, (size_t)block_bytes * block_count);
}

void medium_note_write(void *data, size_t size)
{
	uintptr_t start = (uintptr_t)data - (uintptr_t)medium.bytes;

	if (start >= sizeof(storage))
		return;
	for (size_t offset = start; offset < start + size; offset += medium.block_bytes) {
		unsigned block = (unsigned)(offset / medium.block_bytes);
		uint64_t value = block_value(medium.bytes + (size_t)block * medium.block_bytes);

		record(block, value);
		medium.written(block, value);
	}
}

void medium_make_durable(unsigned first_block, unsigned block_count, moment as_of)
{
	for (unsigned block = first_block; block < first_block + block_count; block++)
		medium.durable[block] = (moment)max_u64(medium.durable[block], as_of);
}

bool medium_is_durable(unsigned block)
{
	return medium.durable[block] >= latest[block];
}

bool medium_held_since(unsigned block, uint64_t value, moment since)
{
	for (moment at = latest[block]; changes[at].value != value; at = changes[at].previous)
		if (at <= since)
			return false;
	return true;
}

moment medium_forget(unsigned block)
{
	moment survivor = latest[block];

	while (survivor > medium.durable[block] && !chance_one_in(4))
		survivor = changes[survivor].previous;
	overwrite(block, changes[survivor].value);
	return survivor;
}

bool medium_roll_back(moment to, unsigned watched)
{
	uint64_t before = changes[latest[watched]].value;

	for (unsigned block = 0; block < medium.block_count; block++) {
		moment at = latest[block];

		while (at > to)
			at = changes[at].previous;
		overwrite(block, changes[at].value);
	}
	return changes[latest[watched]].value != before;
}

void medium_erase(void)
{
	for (unsigned block = 0; block < medium.block_count; block++)
		overwrite(block, 0);
}
