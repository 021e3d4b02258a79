/* When a loop stays awake, and above all when it does not. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "common/loop/spinner.h"

enum {
	LIGHT = 4096,
	NEVER_COMES = 100 * SPIN_TURNS,
};

static struct spinner spinner;
static uint64_t now, preemption_count;

/* Does a turn's work, and waits for an event `gap` turns away. Gives the turns spent spinning. */
static unsigned work_and_wait(uint64_t load, unsigned gap)
{
	unsigned turns = 0;

	spinner_note_load(&spinner, load);
	spinner_end_turn(&spinner, now);
	for (; turns < gap && spinner.is_spinning; turns++) {
		spinner_end_turn(&spinner, now);
		if (spinner_wants_preemptions(&spinner))
			spinner_note_preemptions(&spinner, preemption_count, now);
	}
	return turns;
}

static int set_up(void **state)
{
	spinner_init(&spinner, SPIN_BRIEFLY);
	now = SECOND;
	return 0;
}

static void a_short_queue_is_awaited_awake_until_it_falls_idle(void **state)
{
	assert_false(spinner.is_spinning);
	for (int i = 0; i < 1000; i++)
		assert_int_equal(work_and_wait(LIGHT, 100), 100);
	assert_int_equal(work_and_wait(LIGHT, NEVER_COMES), SPIN_TURNS);
	spinner_end_turn(&spinner, now);
	assert_false(spinner.is_spinning);
}

static void rare_requests_are_seldom_spun_for_and_frequent_ones_soon_again(void **state)
{
	unsigned turns = 0;

	for (int i = 0; i < 10000; i++)
		turns += work_and_wait(LIGHT, NEVER_COMES);
	assert_in_range(turns, SPIN_TURNS, 10000 * SPIN_TURNS / 100);
	for (int i = 0; i < SPIN_SLEEPS_MAX + 10; i++)
		work_and_wait(LIGHT, 100);
	work_and_wait(LIGHT, NEVER_COMES);
	work_and_wait(LIGHT, 100);
	assert_int_equal(work_and_wait(LIGHT, 100), 100);
}

static void a_long_queue_sleeps_in_its_quiet_moments_too(void **state)
{
	for (int i = 0; i < 1000; i++)
		assert_int_equal(work_and_wait(i % 100 == 0 ? 32 * LIGHT : LIGHT, 100), 0);
}

static void a_cpu_that_another_thread_wants_is_not_spun_on(void **state)
{
	work_and_wait(LIGHT, 100);
	spinner_note_yield(&spinner, now, now + 100 * MICROSECOND);
	assert_true(spinner.is_spinning);
	spinner_note_yield(&spinner, now, now + 4 * MILLISECOND);
	assert_false(spinner.is_spinning);
	now += 100 * MILLISECOND;
	assert_int_equal(work_and_wait(LIGHT, 100), 0);
	now += SECOND;
	assert_int_equal(work_and_wait(LIGHT, 100), 100);
}

/* Returns how many of 10,000 waits were spun through, if every nth one loses the CPU. */
static unsigned spins_when_preempted_every(unsigned nth)
{
	unsigned count = 0;

	for (unsigned i = 0; i < 10000; i++) {
		now += 50 * MICROSECOND;
		preemption_count += i % nth == 0;
		count += work_and_wait(LIGHT, 100) == 100;
	}
	return count;
}

static void spinning_stops_while_every_spin_loses_the_cpu(void **state)
{
	assert_int_equal(spins_when_preempted_every(2), 10000);
	assert_in_range(spins_when_preempted_every(1), 1, 300);
	assert_in_range(spins_when_preempted_every(100), 9500, 10000);
}

static void the_other_policies_heed_nothing(void **state)
{
	spinner_init(&spinner, SPIN_NEVER);
	assert_int_equal(work_and_wait(LIGHT, 100), 0);
	spinner_init(&spinner, SPIN_ALWAYS);
	spinner_note_yield(&spinner, now, now + SECOND);
	assert_int_equal(work_and_wait(MIB, NEVER_COMES), NEVER_COMES);
	assert_int_equal(spins_when_preempted_every(1), 10000);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup(a_short_queue_is_awaited_awake_until_it_falls_idle, set_up),
		cmocka_unit_test_setup(
			rare_requests_are_seldom_spun_for_and_frequent_ones_soon_again, set_up),
		cmocka_unit_test_setup(a_long_queue_sleeps_in_its_quiet_moments_too, set_up),
		cmocka_unit_test_setup(a_cpu_that_another_thread_wants_is_not_spun_on, set_up),
		cmocka_unit_test_setup(spinning_stops_while_every_spin_loses_the_cpu, set_up),
		cmocka_unit_test_setup(the_other_policies_heed_nothing, set_up),
	};

	return cmocka_run_group_tests_name("spinner", tests, NULL, NULL);
}
