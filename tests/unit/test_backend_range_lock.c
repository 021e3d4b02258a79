/* Who waits for whom under O_DIRECT, and who does not. */
#include <semaphore.h>

#include "server/backend/request.h"
#include "tests/unit/backend_rig.h"

enum {
	TRIM_COUNT = 100
};

static sem_t trims_may_end;

/* Stands in for the C library's, so that the test can hold the backend's trims. */
int fallocate(int fd, int mode, off_t offset, off_t len)
{
	return sem_wait(&trims_may_end);
}

static void on_too_long(struct timer *timer)
{
	fail_msg("a write waits behind the trims");
}

static void writes_pass_a_flood_of_trims(void **state)
{
	static struct call trims[TRIM_COUNT];
	struct timer watchdog = {.expired = on_too_long};
	struct scratch_file file;
	struct backend_settings settings = settings_for(file.path);

	scratch_create(&file, DISK_DIRECTORY, 2 * MIB);
	settings.cache = BACKEND_CACHE_NONE;

	struct rig rig = rig_open(settings);

	for (size_t i = 0; i < TRIM_COUNT; i++)
		call_start(
			&rig, &trims[i],
			(struct disk_op){.command = DISK_TRIM, .offset = i * 4096, .length = 4096});
	timer_start(&watchdog, rig.loop, 30 * SECOND);
	rig_fill(&rig, MIB, 4096, 1);
	rig_fill(&rig, MIB + 4096, 3, 1); /* this one needs a thread of the blocking pool too */
	rig_expect(&rig, MIB, 4099, 1);
	timer_stop(&watchdog);

	for (size_t i = 0; i < TRIM_COUNT; i++) {
		assert_int_equal(trims[i].result, PENDING);
		sem_post(&trims_may_end);
	}
	for (size_t i = 0; i < TRIM_COUNT; i++)
		assert_int_equal(call_wait(&rig, &trims[i]), 0);
	rig_close(&rig);
	scratch_remove(&file);
}

/* Two disks of one backend, with requests that are admitted but never carried out. */
static struct range_lock range_lock;
static struct source_disk disks[2];

static int add_disks(void **state)
{
	struct error error;

	range_lock = (struct range_lock){0};
	range_lock_init(&range_lock);
	for (size_t i = 0; i < ARRAY_LENGTH(disks); i++) {
		assert_int_equal(loop_create(&disks[i].loop, &error), 0);
		range_lock_add_disk(&range_lock, &disks[i].shared_ranges);
	}
	return 0;
}

static int remove_disks(void **state)
{
	for (size_t i = 0; i < ARRAY_LENGTH(disks); i++) {
		range_lock_remove_disk(&range_lock, &disks[i].shared_ranges);
		loop_destroy(disks[i].loop);
	}
	range_lock_destroy(&range_lock);
	return 0;
}

static void on_admitted(struct task *task)
{
	container_of(task, struct request, task)->result = 0;
}

static bool enter(struct disk_op *op, size_t disk, enum range_mode mode, uint64_t block)
{
	*op = (struct disk_op){.command = DISK_WRITE};
	*request_of(op) = (struct request){.disk = &disks[disk],
					   .range_mode = mode,
					   .range_start = block * 4096,
					   .range_end = (block + 1) * 4096,
					   .result = PENDING,
					   .needs_pool = mode == RANGE_EXCLUSIVE};
	return range_lock_enter(&range_lock, request_of(op), on_admitted);
}

static void leave(struct disk_op *op)
{
	range_lock_leave(&range_lock, request_of(op));
}

static bool is_admitted_by_now(struct disk_op *op)
{
	struct request *request = request_of(op);

	if (list_is_linked(&request->task.node))
		loop_turn(request->disk->loop);
	return request->result == 0;
}

static void a_partial_write_is_kept_apart_from_those_of_another_disk(void **state)
{
	struct disk_op first, second, elsewhere, partial, late;

	assert_true(enter(&first, 1, RANGE_SHARED, 0));
	assert_true(enter(&second, 1, RANGE_SHARED, 0));
	assert_true(enter(&elsewhere, 1, RANGE_SHARED, 1));
	assert_false(enter(&partial, 0, RANGE_EXCLUSIVE, 0));
	assert_false(enter(&late, 1, RANGE_SHARED, 0));
	leave(&first);
	assert_false(is_admitted_by_now(&partial));
	leave(&second);
	assert_true(is_admitted_by_now(&partial));
	leave(&elsewhere);
	assert_false(is_admitted_by_now(&late));
	leave(&partial);
	assert_true(is_admitted_by_now(&late));

	assert_false(enter(&partial, 0, RANGE_EXCLUSIVE, 0));
	leave(&late);
	assert_true(is_admitted_by_now(&partial));
	leave(&partial);
}

static void whole_blocks_need_no_lock_that_disks_share(void **state)
{
	struct disk_op op;

	assert_true(enter(&op, 0, RANGE_EXCLUSIVE, 0));
	leave(&op);

	pthread_mutex_lock(&range_lock.lock);
	pthread_mutex_lock(&disks[1].shared_ranges.lock);
	alarm(30); /* ends a deadlock */
	assert_true(enter(&op, 0, RANGE_SHARED, 0));
	leave(&op);
	alarm(0);
	pthread_mutex_unlock(&disks[1].shared_ranges.lock);
	pthread_mutex_unlock(&range_lock.lock);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(writes_pass_a_flood_of_trims),
		cmocka_unit_test_setup_teardown(
			a_partial_write_is_kept_apart_from_those_of_another_disk, add_disks,
			remove_disks),
		cmocka_unit_test_setup_teardown(whole_blocks_need_no_lock_that_disks_share,
						add_disks, remove_disks),
	};

	sem_init(&trims_may_end, 0, 0);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
