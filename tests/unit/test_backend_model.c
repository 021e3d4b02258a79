/*
 * Random operations from several loops, against a model in memory. The backend is cut into cells at
 * odd offsets. Each actor owns some cells and has one op in flight, so the outcome is certain,
 * while neighbours fight over the blocks that they share.
 *
 * test_backend_model [DIRECTORY | DEVICE] runs on that alone, and OVERWRITES a device. SEED picks a
 * run.
 */
#include <inttypes.h>
#include <stdio.h>

#include "common/base/pages.h"
#include "tests/unit/backend_rig.h"

enum {
	LOOP_COUNT = 3,
	ACTORS_PER_LOOP = 16,
	ACTOR_COUNT = LOOP_COUNT * ACTORS_PER_LOOP,
	CELL_COUNT = 2 * ACTOR_COUNT,
	CELL_BYTES_MAX = 160 * 1024,
	OPS_PER_ACTOR = 50,
	MODEL_BYTES_MAX = CELL_COUNT * CELL_BYTES_MAX,
};

struct scenario {
	const char *name;
	const char *place; /* a directory, a device, or NULL for memory */
	enum data_path data_path;
	enum backend_cache cache;
	bool uses_epoll;
};

struct actor {
	struct disk_op op;
	struct runner *runner;
	unsigned index;
	unsigned ops_left;
	uint64_t chance;
};

struct runner {
	pthread_t thread;
	struct loop *loop;
	struct disk *disk;
	unsigned busy_count;
	struct actor actors[ACTORS_PER_LOOP];
};

static uint64_t seed = 1;
static struct backend *backend;
static uint64_t cell_starts[CELL_COUNT + 1];
static uint8_t *model, *is_trimmed;
static atomic_uint mismatch_count;

static uint64_t draw(uint64_t *chance, uint64_t bound)
{
	*chance = *chance * 6364136223846793005U + 1442695040888963407U;
	return (*chance >> 33) % bound;
}

static bool agrees(const uint8_t *data, uint64_t offset, size_t length)
{
	if (memcmp(data, model + offset, length) == 0)
		return true;
	for (size_t i = 0; i < length; i++)
		if (data[i] != model[offset + i] && !is_trimmed[offset + i])
			return false;
	return true;
}

static bool extents_agree(const struct disk_op *op)
{
	static const uint8_t zeroes[CELL_BYTES_MAX];
	const struct disk_extent *extents = op->data;
	uint64_t offset = op->offset;

	for (uint32_t i = 0; i < op->extent_count; offset += extents[i++].length) {
		if (extents[i].length == 0 || offset + extents[i].length > op->offset + op->length)
			return false;
		if (extents[i].flags != 0 && !agrees(zeroes, offset, extents[i].length))
			return false;
	}
	return op->extent_count >= 1 && op->extent_count <= 3;
}

static bool apply(const struct disk_op *op, int result)
{
	if (result < 0)
		return result == -ENOTSUP && (op->flags & DISK_FAST_ZERO);
	if (op->command == DISK_WRITE)
		memcpy(model + op->offset, op->data, op->length);
	if (op->command == DISK_ZERO)
		memset(model + op->offset, 0, op->length);
	if (disk_command_modifies(op->command))
		memset(is_trimmed + op->offset, op->command == DISK_TRIM, op->length);
	if (op->command == DISK_READ)
		return agrees(op->data, op->offset, op->length);
	return op->command != DISK_EXTENTS || extents_agree(op);
}

static void choose_range(struct actor *actor)
{
	static const uint64_t units[] = {1, 512, 4096};
	size_t cell = actor->index + ACTOR_COUNT * draw(&actor->chance, CELL_COUNT / ACTOR_COUNT);
	uint64_t start = cell_starts[cell], end = cell_starts[cell + 1];
	uint64_t unit = units[draw(&actor->chance, ARRAY_LENGTH(units))];

	if (draw(&actor->chance, 2))
		start += draw(&actor->chance, end - start);
	if (draw(&actor->chance, 2))
		end -= draw(&actor->chance, end - start);
	if (round_up(start, unit) >= round_down(end, unit))
		unit = 1;
	actor->op.offset = round_up(start, unit);
	actor->op.length = (uint32_t)(round_down(end, unit) - actor->op.offset);
}

static void act(struct actor *actor)
{
	static const enum disk_command mix[] = {
		DISK_READ,  DISK_READ,  DISK_READ, DISK_READ, DISK_WRITE, DISK_WRITE, DISK_WRITE,
		DISK_WRITE, DISK_WRITE, DISK_ZERO, DISK_ZERO, DISK_TRIM,  DISK_CACHE, DISK_EXTENTS,
	};
	struct disk_op *op = &actor->op;
	uint64_t *words = op->data;
	uint64_t pattern = draw(&actor->chance, INT32_MAX);

	choose_range(actor);
	op->command = mix[draw(&actor->chance, ARRAY_LENGTH(mix))];
	op->flags = draw(&actor->chance, 32) == 0 ? DISK_FUA : 0;
	if (op->command == DISK_ZERO)
		op->flags |= draw(&actor->chance, 8) & (DISK_NO_HOLE | DISK_FAST_ZERO);
	op->extent_count = 1 + (uint32_t)draw(&actor->chance, 3);
	for (size_t i = 0; i * sizeof(*words) < op->length; i++)
		words[i] = (pattern + i) * 0x9e3779b97f4a7c15U;
	if (draw(&actor->chance, 64) == 0)
		*op = (struct disk_op){.command = DISK_FLUSH, .data = op->data, .done = op->done};
	disk_submit(actor->runner->disk, op);
}

static void on_done(struct disk_op *op, int result)
{
	struct actor *actor = container_of(op, struct actor, op);

	if (!apply(op, result) && mismatch_count++ == 0)
		printf("seed %" PRIu64 ": command %d, %u bytes at %" PRIu64 ", result %d\n", seed,
		       op->command, op->length, op->offset, result);
	if (--actor->ops_left > 0)
		act(actor);
	else if (--actor->runner->busy_count == 0)
		loop_stop(actor->runner->loop);
}

static void *run_actors(void *argument)
{
	struct runner *runner = argument;

	runner->disk = backend->ops->open_disk(backend, runner->loop);
	runner->busy_count = ACTORS_PER_LOOP;
	for (size_t i = 0; i < ACTORS_PER_LOOP; i++)
		act(&runner->actors[i]);
	loop_run(runner->loop);
	backend->ops->close_disk(runner->disk);
	return NULL;
}

static void run_all_loops(bool uses_epoll)
{
	struct runner runners[LOOP_COUNT] = {0};
	uint8_t *buffers = pages_map(MODEL_BYTES_MAX);
	struct error error;

	for (unsigned i = 0; i < ACTOR_COUNT; i++)
		runners[i % LOOP_COUNT].actors[i / LOOP_COUNT] = (struct actor){
			.op = {.data = buffers + (size_t)i * CELL_BYTES_MAX, .done = on_done},
			.runner = &runners[i % LOOP_COUNT],
			.index = i,
			.ops_left = OPS_PER_ACTOR,
			.chance = seed * ACTOR_COUNT + i,
		};
	for (struct runner *runner = runners; runner < runners + LOOP_COUNT; runner++) {
		assert_int_equal(uses_epoll ? epoll_loop_create(&runner->loop)
					    : loop_create(&runner->loop, &error),
				 0);
		assert_int_equal(pthread_create(&runner->thread, NULL, run_actors, runner), 0);
	}
	for (struct runner *runner = runners; runner < runners + LOOP_COUNT; runner++) {
		pthread_join(runner->thread, NULL);
		loop_destroy(runner->loop);
	}
	pages_unmap(buffers, MODEL_BYTES_MAX);
}

/* Gives the size, which is odd. */
static uint64_t cut_cells(void)
{
	static const uint64_t bounds[] = {8, 700, 700, 9000, 40000, CELL_BYTES_MAX - 1};
	uint64_t chance = seed;

	for (size_t i = 1; i <= CELL_COUNT; i++)
		cell_starts[i] = cell_starts[i - 1] + 1 +
				 draw(&chance, bounds[draw(&chance, ARRAY_LENGTH(bounds))]);
	cell_starts[CELL_COUNT] |= 1;
	return cell_starts[CELL_COUNT];
}

static void read_source(const char *path, uint8_t *contents, uint64_t size)
{
	int fd = open(path, O_RDONLY);

	assert_int_equal(pread(fd, contents, size, 0), size);
	close(fd);
}

static void expect_mapping_agrees(void)
{
	uint32_t bytes = (uint32_t)backend->size;
	struct error error;
	void *base;

	assert_int_equal(backend->ops->map_part(backend, 0, bytes, true, &base, &error), 0);
	assert_true(agrees(base, 0, bytes));
	backend->ops->unmap_part(backend, base, bytes);
}

static void agrees_with_the_model(void **state)
{
	const struct scenario *scenario = *state;
	bool is_file = scenario->place != NULL && S_ISDIR(status_of(scenario->place).st_mode);
	struct scratch_file source = {.fd = -1};
	uint64_t size = cut_cells();
	uint8_t *contents = allocate(size);

	model = allocate(size);
	is_trimmed = allocate(size);
	mismatch_count = 0;
	if (is_file) {
		scratch_create(&source, scenario->place, size);
	} else if (scenario->place != NULL) {
		text_copy(source.path, sizeof(source.path), scenario->place);
		read_source(source.path, model, size);
	} else {
		text_format(source.path, sizeof(source.path), "memory:%" PRIu64, size);
	}

	struct backend_settings settings = settings_for(source.path);

	settings.data_path = scenario->data_path;
	settings.cache = scenario->cache;
	backend = open_backend(settings);
	assert_int_equal(backend->is_direct, scenario->cache == BACKEND_CACHE_NONE);
	run_all_loops(scenario->uses_epoll);
	assert_int_equal(mismatch_count, 0);
	if (scenario->data_path == DATA_PATH_ONE_SIDED)
		expect_mapping_agrees();
	backend->ops->close(backend);

	if (scenario->place != NULL) {
		read_source(source.path, contents, size);
		assert_true(agrees(contents, 0, size));
	}
	if (is_file) {
		assert_int_equal(status_of(source.path).st_size, size);
		scratch_remove(&source);
	}
	free(contents);
	free(is_trimmed);
	free(model);
}

int main(int argc, char **argv)
{
	const char *disk = argc > 1 ? argv[1] : DISK_DIRECTORY;
	const char *seed_text = getenv("SEED");
	struct scenario scenarios[] = {
		{"buffered", disk, DATA_PATH_STAGED, BACKEND_CACHE_WRITEBACK, false},
		{"buffered, epoll", disk, DATA_PATH_STAGED, BACKEND_CACHE_WRITEBACK, true},
		{"direct", disk, DATA_PATH_STAGED, BACKEND_CACHE_NONE, false},
		{"direct, epoll", disk, DATA_PATH_STAGED, BACKEND_CACHE_NONE, true},
		{"tmpfs", TMPFS_DIRECTORY, DATA_PATH_STAGED, BACKEND_CACHE_DEFAULT, false},
		{"tmpfs, epoll", TMPFS_DIRECTORY, DATA_PATH_STAGED, BACKEND_CACHE_DEFAULT, true},
		{"tmpfs, pinnable", TMPFS_DIRECTORY, DATA_PATH_ONE_SIDED, BACKEND_CACHE_DEFAULT,
		 false},
		{"memory, epoll", NULL, DATA_PATH_STAGED, BACKEND_CACHE_DEFAULT, true},
		{"memory, pinnable", NULL, DATA_PATH_ONE_SIDED, BACKEND_CACHE_DEFAULT, false},
	};
	struct CMUnitTest tests[ARRAY_LENGTH(scenarios)];

	if (seed_text != NULL)
		seed = strtoull(seed_text, NULL, 10);
	if (argc > 1) {
		/* Only ext4, XFS and devices can be pinned, so that is tried where it is asked for.
		 */
		scenarios[4] = (struct scenario){"pinnable", disk, DATA_PATH_ONE_SIDED,
						 BACKEND_CACHE_DEFAULT, false};
	}
	for (size_t i = 0; i < ARRAY_LENGTH(scenarios); i++)
		tests[i] = (struct CMUnitTest){.name = scenarios[i].name,
					       .test_func = agrees_with_the_model,
					       .initial_state = &scenarios[i]};
	return _cmocka_run_group_tests("store model", tests, argc > 1 ? 5 : ARRAY_LENGTH(tests),
				       NULL, NULL);
}
