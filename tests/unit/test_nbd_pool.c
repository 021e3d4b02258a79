/* How long a connection may have to wait for space in an NBD pool. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "client/nbd/pool.h"

static void take_nothing_back(struct nbd_pool *pool)
{
}

static void ignore(struct task *task)
{
}

static uint64_t time_to_reclaim(const struct nbd_pool *pool)
{
	return pool->reclaim_timer.deadline - loop_now(pool->queue->loop);
}

static void any_number_of_waiters_gets_half_a_second(void **state)
{
	static uint8_t memory[VOLUME_POOL_BYTES_MIN];
	struct volume_queue queue = {.pool = memory, .pool_bytes = sizeof(memory)};
	struct task retry = {.run = ignore};
	struct nbd_waiter holder = {.retry = &retry}, waiters[256];
	struct nbd_pool pool;
	struct error error;

	assert_int_equal(loop_create(&queue.loop, &error), 0);
	nbd_pool_init(&pool, &queue, take_nothing_back);
	assert_non_null(nbd_pool_take(&pool, &holder, sizeof(memory)));
	for (size_t i = 0; i < ARRAY_LENGTH(waiters); i++) {
		waiters[i] = (struct nbd_waiter){.retry = &retry};
		assert_null(nbd_pool_take(&pool, &waiters[i], 4096));
		assert_true((i + 1) * time_to_reclaim(&pool) <= SECOND / 2);
	}
	for (size_t i = 0; i < ARRAY_LENGTH(waiters); i++)
		nbd_pool_cancel_wait(&pool, &waiters[i]);

	/* With few waiters the interval is long again. */
	timer_stop(&pool.reclaim_timer);
	assert_null(nbd_pool_take(&pool, &waiters[0], 4096));
	assert_int_equal(time_to_reclaim(&pool), SECOND / 4);
	task_cancel(&retry);
	nbd_pool_destroy(&pool);
	loop_destroy(queue.loop);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(any_number_of_waiters_gets_half_a_second)};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
