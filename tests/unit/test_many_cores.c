/* The choices that only a host with many CPUs makes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "client/daemon/settings.h"
#include "common/base/thread.h"

static void queues_follow_the_cpus_as_far_as_memory_allows(void **state)
{
	assert_int_equal(default_queue_count(1, GIB), 1);
	assert_int_equal(default_queue_count(6, GIB), 4);
	assert_int_equal(default_queue_count(32, GIB), 16);
	assert_int_equal(default_queue_count(256, GIB), 32);
	assert_int_equal(default_queue_count(32, 80 * MIB), 8);
	assert_int_equal(default_queue_count(32, 0), 4);
}

/* A bit for each vector that any turn gives. */
static uint64_t vectors_for(const char *wanted_list, const char *near_list, unsigned vector_count)
{
	cpu_set_t wanted = {0}, near = {0};
	uint64_t vectors = 0;

	cpus_add_list(&wanted, wanted_list);
	cpus_add_list(&near, near_list);
	for (unsigned turn = 0; turn < 64; turn++)
		vectors |= UINT64_C(1) << cpus_choose_vector(&wanted, &near, vector_count, turn);
	return vectors;
}

static void vectors_go_to_the_cpus_of_the_workers(void **state)
{
	const char *near = "8-15,24-31";

	assert_int_equal(vectors_for("0-31", near, 32), 0xffff);
	assert_int_equal(vectors_for("12-15,24", near, 32), 0x1f0);
	assert_int_equal(vectors_for("0-1,16", near, 32), 0x1030000);
	assert_int_equal(vectors_for("2-3", "", 32), 0xc);
}

static void a_card_with_few_vectors_uses_those_that_it_has(void **state)
{
	assert_int_equal(vectors_for("0-1", "8-15", 4), 0xf);
	assert_int_equal(vectors_for("8-15", "", 4), 0xf);
	assert_int_equal(vectors_for("0-15", "", 0), 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(queues_follow_the_cpus_as_far_as_memory_allows),
		cmocka_unit_test(vectors_go_to_the_cpus_of_the_workers),
		cmocka_unit_test(a_card_with_few_vectors_uses_those_that_it_has),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
