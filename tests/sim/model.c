#include "tests/sim/model.h"

#include <inttypes.h>
#include <string.h>

#include "tests/sim/tally.h"
#include "tests/sim/world/connection.h"

/* Longer than any fault holds a message. */
#define LINGER_TIME (60 * SECOND)
#define GARBAGE UINT64_MAX

enum {
	LIVES_MAX = 128,
	OPERATIONS_MAX = 4096,
	BLOCK_BITS = 8,
};

static struct {
	unsigned writers;
	struct life lives[LIVES_MAX];
	unsigned life_count;
	struct operation operations[OPERATIONS_MAX];
	unsigned operation_count;
	moment acknowledged[MEDIUM_BLOCKS_MAX]; /* each block's latest such change */
	uint64_t orphan_written; /* when a write first went to dropped pages; or FOREVER */
} model;

#define FOR_EACH_LIFE(item) FOR_EACH_IN(item, model.lives, model.life_count)
#define FOR_EACH_OPERATION(item) FOR_EACH_IN(item, model.operations, model.operation_count)

/* What a write puts in a block names the write and the block. Numbers start at 1. */
static uint64_t stamp(const struct operation *operation, unsigned block)
{
	return (uint64_t)operation->number << BLOCK_BITS | block;
}

static bool changes_data(const struct operation *operation)
{
	return operation->command == DISK_WRITE || operation->command == DISK_ZERO;
}

static bool covers(const struct operation *operation, unsigned block)
{
	return block - operation->first_block < operation->block_count;
}

static bool is_in_session(const struct life *life, const struct life *member)
{
	while (life != NULL && life != member)
		life = life->resumed;
	return life != NULL;
}

static void doom(struct life *life, const char *why)
{
	if (life->doomed == FOREVER) {
		life->doomed = world_now();
		life->doom = why;
	}
}

/* Promises 2 and 5: what may land. */

static void supersede(struct life *life, const struct life *successor)
{
	life->is_superseded = true;
	if (!is_in_session(successor, life))
		doom(life, "another writer has had the export");
}

static bool may_land(const struct operation *operation)
{
	return operation->acknowledged == FOREVER && !operation->life->is_superseded;
}

static void land(struct operation *operation, unsigned block)
{
	moment *landed = &operation->landed[block - operation->first_block];

	tally(TALLY_BLOCKS_REWRITTEN, *landed != 0);
	if (*landed == 0)
		*landed = medium.now;
}

/* Zeroes bear no stamp, so they count for every operation that they could be from. */
static void on_zeroed(unsigned block)
{
	bool is_explained = false;

	FOR_EACH_OPERATION(operation) {
		if (operation->command == DISK_ZERO && covers(operation, block) &&
		    may_land(operation)) {
			land(operation, block);
			is_explained = true;
		}
	}
	require(is_explained, "promise 2: old zeroes land on block %u", block);
}

static void on_written(unsigned block, uint64_t value)
{
	uint64_t index = (value >> BLOCK_BITS) - 1;

	trace("medium", "block %u takes #%" PRIu64, block, index + 1);
	FOR_EACH_LIFE(life)
		if (life->excludes_writers && life->became_ready != FOREVER)
			life->overwritten = min_u64(life->overwritten, world_now());
	if (value == 0) {
		on_zeroed(block);
		return;
	}
	require(index < model.operation_count && value == stamp(&model.operations[index], block),
		"promise 1: block %u takes %#" PRIx64 ", which nobody wrote there", block, value);

	struct operation *write = &model.operations[index];

	require(may_land(write), "promise 2: #%u of %s lands after %s", write->number,
		write->life->name,
		write->life->is_superseded ? "the next writer was let in" : "it was acknowledged");
	land(write, block);
	FOR_EACH_LIFE(other)
		if (model.writers == 1 && other != write->life && other->has_landed)
			supersede(other, write->life);
	write->life->has_landed = true;
}

/* Lives. */

struct life *model_begin_life(const struct life *given)
{
	assert(model.life_count < LIVES_MAX);
	struct life *life = &model.lives[model.life_count++];

	*life = *given;
	life->began = life->last_served = world_now();
	life->became_ready = life->ended = life->doomed = life->overwritten = FOREVER;
	return life;
}

void model_end_life(struct life *life)
{
	life->ended = world_now();
}

/* Whether somebody's --takeover could have reached the server while this client had the lease. */
static bool may_be_taken_over(const struct life *life)
{
	FOR_EACH_LIFE(rival) {
		uint64_t last_chance = rival->became_ready != FOREVER
					       ? rival->became_ready
					       : time_add(rival->ended, LINGER_TIME);

		if (rival != life && rival->is_takeover && life->is_writer &&
		    last_chance > life->began)
			return true;
	}
	return false;
}

static bool has_timed_out(const struct life *life)
{
	return world_now() >= time_add(life->last_served, life->timeout);
}

static bool has_successor(const struct life *life)
{
	FOR_EACH_LIFE(other)
		if (other > life && other->host == life->host)
			return true;
	return false;
}

static bool must_have_lease(const struct life *life)
{
	return !life->is_superseded && !life->is_leaving && !life->is_excused &&
	       !has_successor(life) && !has_timed_out(life) && !may_be_taken_over(life);
}

void model_ready(struct life *life)
{
	life->became_ready = world_now();
	FOR_EACH_LIFE(other) {
		bool is_rival =
			model.writers == 1 || life->is_takeover || other->host == life->host;

		if (!life->is_writer || !other->is_writer || !is_rival ||
		    other->became_ready >= life->began)
			continue;
		require(!must_have_lease(other), "promise 5: %s is let in while %s holds the lease",
			life->name, other->name);
		tally(TALLY_WRITERS_DISPLACED, !other->is_superseded && other->ended == FOREVER);
		supersede(other, life);
	}
}

static bool may_have_met_writer(const struct life *reader)
{
	FOR_EACH_LIFE(writer)
		if (reader->excludes_writers && writer->is_writer &&
		    time_add(writer->ended, LINGER_TIME) > reader->began)
			return true;
	return false;
}

/* No other excuse covers a refusal of contents that are right. */
void model_refused(struct life *life, const char *why)
{
	const struct life *member = life;

	tally(TALLY_READERS_ENDED, strstr(why, "[writer-admitted]") != NULL);
	if (strstr(why, "[contents-changed]") == NULL)
		return;
	tally(TALLY_CONTENTS_REFUSED, 1);
	while (member != NULL && !member->may_doubt_contents)
		member = member->resumed;
	require(member != NULL, "promise 3: %s refuses a good resume: %s", life->name, why);
	life->may_fear_loss = true;
}

void model_failed(struct life *life, const char *why)
{
	life->has_failed = true;
	tally(TALLY_CLIENTS_FAILED, 1);
	model_refused(life, why);
	require(life->is_excused || life->may_fear_loss || has_timed_out(life) ||
			may_be_taken_over(life) || may_have_met_writer(life),
		"promise 3: %s fails with no cause: %s", life->name, why);
}

/* Operations. */

static uint8_t *block_in(const struct disk_op *op, unsigned index)
{
	return (uint8_t *)op->data + (size_t)index * medium.block_bytes;
}

struct operation *model_submit(struct life *life, struct disk_op *op)
{
	static const char *const names[] = {"read", "write", "flush",  "trim",
					    "zero", "cache", "extents"};

	assert(model.operation_count < OPERATIONS_MAX);
	struct operation *operation = &model.operations[model.operation_count++];

	*operation = (struct operation){
		.life = life,
		.number = model.operation_count,
		.command = op->command,
		.is_fua = op->flags & DISK_FUA,
		.first_block = (unsigned)(op->offset / medium.block_bytes),
		.block_count = op->length / medium.block_bytes,
		.submitted = world_now(),
		.acknowledged = FOREVER,
	};
	trace(life->name, "#%u: %s%s of %u blocks at %u", operation->number,
	      operation->is_fua ? "FUA " : "", names[op->command], operation->block_count,
	      operation->first_block);
	for (unsigned i = 0; i < operation->block_count && op->command == DISK_WRITE; i++)
		block_fill(block_in(op, i), stamp(operation, operation->first_block + i));
	/* Dropped pages may lack a write that has landed, but none that is acknowledged. */
	for (unsigned i = 0; i < operation->block_count; i++)
		operation->oldest[i] = (moment)max_u64(
			sim_mrs_oldest_moment(), model.acknowledged[operation->first_block + i]);
	return operation;
}

static void check_read(const struct operation *read, const struct disk_op *op)
{
	for (const struct life *member = read->life; member != NULL && !member->is_excused;
	     member = member->resumed)
		require(read->submitted <= member->overwritten,
			"promise 5: #%u of %s reads after a writer was let in", read->number,
			read->life->name);
	for (unsigned i = 0; i < read->block_count; i++) {
		uint64_t value = block_value(block_in(op, i));

		require(medium_held_since(read->first_block + i, value, read->oldest[i]),
			"promise 1: #%u reads %#" PRIx64 ", which block %u has not held since",
			read->number, value, read->first_block + i);
	}
}

static void check_durable(const struct operation *write, const char *when)
{
	for (unsigned i = 0; i < write->block_count; i++)
		require(write->landed[i] != 0 &&
				write->landed[i] <= medium.durable[write->first_block + i],
			"promise %s: #%u of %s is %s %s", write->landed[i] == 0 ? "4" : "1",
			write->number, write->life->name,
			write->landed[i] == 0 ? "lost" : "not durable", when);
}

static void check_flushed(const struct life *life, uint64_t as_of, const char *when)
{
	FOR_EACH_OPERATION(write) {
		if (write->acknowledged >= as_of || write->is_flushed ||
		    !is_in_session(life, write->life))
			continue;
		if (changes_data(write))
			check_durable(write, when);
		write->is_flushed = true;
	}
}

void model_expect_durable(const struct life *life, const char *when)
{
	check_flushed(life, FOREVER, when);
}

static void doom_session(const struct life *member)
{
	FOR_EACH_LIFE(life)
		if (is_in_session(life, member))
			doom(life, "an acknowledged write is lost");
}

/* An answer may outlive the power, but then the client must find out. */
static void check_write(const struct operation *write)
{
	for (unsigned i = 0; i < write->block_count; i++) {
		moment *latest = &model.acknowledged[write->first_block + i];

		*latest = (moment)max_u64(*latest, write->landed[i]);
		if (write->landed[i] != 0)
			continue;
		require(write->has_lost_block,
			"promise 1: #%u is acknowledged before it has landed", write->number);
		doom_session(write->life);
	}
	if (write->is_fua)
		check_durable(write, "despite FUA");
}

static void check_success(struct operation *operation, const struct disk_op *op)
{
	struct life *life = operation->life;

	assert(life != NULL);
	for (const struct life *member = life; member != NULL; member = member->resumed)
		require(operation->submitted <= member->doomed,
			"promise 4: #%u of %s succeeds though %s", operation->number, life->name,
			member->doom);
	require(operation->command != DISK_FLUSH || operation->submitted <= model.orphan_written,
		"promise 4: #%u of %s flushes though a write went to dropped pages",
		operation->number, life->name);
	operation->acknowledged = world_now();
	life->last_served = max_u64(life->last_served, operation->submitted);
	if (operation->command == DISK_READ)
		check_read(operation, op);
	else if (operation->command == DISK_FLUSH)
		check_flushed(life, operation->submitted, "after a flush");
	else if (changes_data(operation))
		check_write(operation);
}

void model_complete(struct operation *operation, const struct disk_op *op, int result)
{
	trace(operation->life->name, "#%u: %s", operation->number, strerror(-result));
	tally(TALLY_OPERATIONS, 1);
	if (result == 0)
		check_success(operation, op);
	else
		require(operation->life->has_failed, "promise 3: #%u fails on a working client: %s",
			operation->number, strerror(-result));
	/* The buffer is the application's again, so nothing may still send from it. */
	for (unsigned i = 0; i < operation->block_count && op->command == DISK_WRITE; i++)
		block_fill(block_in(op, i), GARBAGE);
}

/* Faults. */

void model_excuse_all(void)
{
	FOR_EACH_LIFE(life)
		life->is_excused = true;
}

void model_excuse_unflushed(void)
{
	FOR_EACH_OPERATION(operation)
		if (disk_command_modifies(operation->command) && !operation->is_fua &&
		    !operation->is_flushed)
			operation->life->may_fear_loss = true;
	/* A resumed client cannot know what its forerunner had flushed. */
	FOR_EACH_LIFE(life)
		life->may_fear_loss |= life->resumed != NULL;
}

static void lose_block(unsigned block, moment survivor)
{
	FOR_EACH_OPERATION(write) {
		if (!covers(write, block) || write->landed[block - write->first_block] <= survivor)
			continue;
		write->landed[block - write->first_block] = 0;
		write->has_lost_block = true;
		if (write->acknowledged != FOREVER) {
			tally(TALLY_BLOCKS_LOST, 1);
			doom_session(write->life);
		}
	}
}

void model_lose_cache(void)
{
	for (unsigned block = 0; block < medium.block_count; block++) {
		bool was_durable = medium_is_durable(block);

		lose_block(block, medium_forget(block));
		FOR_EACH_OPERATION(operation)
			operation->life->may_doubt_contents |=
				!was_durable && covers(operation, block);
	}
}

void model_lose_state(void)
{
	model_excuse_all();
	FOR_EACH_LIFE(life)
		life->may_doubt_contents = true;
}

void model_change_contents(struct life *witness)
{
	FOR_EACH_LIFE(life)
		life->may_doubt_contents = true;
	if (witness != NULL)
		doom(witness, "the image has other contents");
}

void model_replace_export(void)
{
	model_excuse_all();
	FOR_EACH_LIFE(life) {
		if (life->became_ready != FOREVER) {
			doom(life, "the export is another");
			life->is_superseded = true;
		}
	}
	medium_erase();
}

void model_fork_history(struct life *life)
{
	tally(TALLY_HISTORIES_FORKED, 1);
	doom(life, "the server's state is an earlier copy");
}

bool model_has_written_since(const struct life *life, uint64_t time)
{
	FOR_EACH_OPERATION(write)
		if (write->life == life && changes_data(write) && write->submitted > time &&
		    write->acknowledged != FOREVER)
			return true;
	return false;
}

static void on_orphan_written(void)
{
	tally(TALLY_ORPHANS_WRITTEN, 1);
	model.orphan_written = min_u64(model.orphan_written, world_now());
}

void model_forget_orphans(void)
{
	model.orphan_written = FOREVER;
}

void model_begin(uint32_t block_bytes, uint32_t block_count, unsigned writers)
{
	model.writers = writers;
	memset(model.acknowledged, 0, sizeof(model.acknowledged));
	model.life_count = model.operation_count = 0;
	medium_begin(block_bytes, block_count, on_written);
	medium.orphan_written = on_orphan_written;
	model_forget_orphans();
}
