/* Slow trims hold up no write to other blocks. */
#include <semaphore.h>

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

int main(void)
{
	const struct CMUnitTest tests[] = {cmocka_unit_test(writes_pass_a_flood_of_trims)};

	sem_init(&trims_may_end, 0, 0);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
