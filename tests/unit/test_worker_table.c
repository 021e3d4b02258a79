/* Which worker gets an I/O queue. The loops never run. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include "common/loop/driver.h"
#include "server/session/worker_table.h"

#include <cmocka.h>

static struct worker_table table;
static struct loop loops[WORKER_TABLE_SIZE];
static unsigned loop_count, loop_limit;
static struct backend disks[1024], memories[2];

static int start_loop(struct worker_starter *starter, struct loop **loop, struct error *error)
{
	if (loop_count == loop_limit)
		return error_set(error, -EAGAIN, "no threads; raise the limit");
	*loop = &loops[loop_count++];
	return 0;
}

static void set_up(unsigned count)
{
	static struct worker_starter starter = {start_loop};
	struct loop *first[] = {&loops[0], &loops[1], &loops[2], &loops[3]};

	memset(&table, 0, sizeof(table));
	memset(loops, 0, sizeof(loops));
	loop_count = count;
	loop_limit = WORKER_TABLE_SIZE;
	for (size_t i = 0; i < ARRAY_LENGTH(disks); i++)
		disks[i].can_stall = true;
	worker_table_init(&table, first, count, &starter);
}

static struct worker *take_at(uint64_t now, const struct backend *backend, struct worker *sibling)
{
	struct worker *worker;
	struct error error;

	assert_int_equal(
		worker_table_take(&table, backend, &sibling, sibling != NULL, now, &worker, &error),
		0);
	return worker;
}

static struct worker *take(const struct backend *backend)
{
	return take_at(0, backend, NULL);
}

static void only_exports_in_memory_share_a_worker(void **state)
{
	set_up(1);

	struct worker *first = take(&disks[0]), *memory = take(&memories[0]);

	assert_ptr_equal(take(&disks[0]), first);
	assert_ptr_equal(take(&memories[1]), memory);
	assert_ptr_not_equal(memory, first);
	assert_ptr_equal(take(&disks[1])->loop, &loops[2]);

	worker_table_give_back(&table, first);
	assert_ptr_equal(take(&disks[2])->loop, &loops[3]);
	worker_table_give_back(&table, first);
	assert_ptr_equal(take(&disks[3]), first);
}

static void of_many_exports_the_later_ones_get_fewer_workers(void **state)
{
	set_up(4);
	for (size_t i = 0; i < ARRAY_LENGTH(disks); i++) {
		unsigned before = table.used_count;

		for (int queue = 0; queue < 8; queue++)
			assert_ptr_equal(take(&disks[i])->backend, &disks[i]);
		assert_in_range(table.used_count - before, i < 64 ? 4 : 1, i < 512 ? 4 : 1);
	}
}

static void without_a_thread_an_export_is_refused_and_never_shares(void **state)
{
	struct worker *worker;
	struct error error;

	set_up(2);
	loop_limit = 2;
	worker = take(&disks[0]);
	take(&disks[1]);
	assert_ptr_equal(take(&disks[0]), worker);
	assert_int_equal(worker_table_take(&table, &disks[2], NULL, 0, 0, &worker, &error),
			 -EAGAIN);
	assert_non_null(strstr(error.text, "raise the limit"));
}

static void a_queue_avoids_its_sibling_and_then_recent_load(void **state)
{
	set_up(2);

	struct worker *busy = take(&disks[0]), *quiet = take(&disks[0]);

	loop_note_load(busy->loop, GIB);
	for (int i = 0; i < 8; i++)
		assert_ptr_equal(take(&disks[0]), quiet);
	assert_ptr_equal(take_at(0, &disks[0], quiet), busy);
	assert_ptr_equal(take_at(60 * SECOND, &disks[0], NULL), busy);
	for (int i = 0; i < 200; i++)
		take(&disks[0]);
	assert_in_range(busy->queue_count, 90, 100);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(only_exports_in_memory_share_a_worker),
		cmocka_unit_test(of_many_exports_the_later_ones_get_fewer_workers),
		cmocka_unit_test(without_a_thread_an_export_is_refused_and_never_shares),
		cmocka_unit_test(a_queue_avoids_its_sibling_and_then_recent_load),
	};

	return cmocka_run_group_tests_name("worker table", tests, NULL, NULL);
}
