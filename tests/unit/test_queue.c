/* When a client's queue sends at once and when it gathers, over a link that only counts. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "client/lib/io_queue.h"
#include "client/lib/volume.h"
#include "common/loop/driver.h"

enum {
	PAGE = 4096,
	OPS_MAX = 64,
};

static struct rig {
	struct loop *loop;
	struct queue queue;
	struct flush_tracker flush_tracker;
	struct client_io_queue *io_queue;
	struct link link;
	const struct link_user *user;
	unsigned read_count;
	struct disk_op ops[OPS_MAX];
	unsigned op_count;
	uint64_t now;
	struct loop_driver driver; /* the real one, with a clock that stands still */
} rig;

static void start(struct link *link, struct loop *loop, const struct link_user *user, void *context)
{
	rig.user = user;
}

static unsigned room(struct link *link)
{
	return OPS_MAX;
}

static void count_read(struct link *link, const struct link_transfer *transfer)
{
	rig.read_count++;
}

static void ignore_link(struct link *link)
{
}

static void ignore_context(void *context)
{
}

static void ignore_task(struct task *task)
{
}

static void on_done(struct disk_op *op, int result)
{
}

static uint64_t frozen_now(struct loop *loop)
{
	return rig.now;
}

static void never_wait(struct loop *loop, uint64_t deadline)
{
}

/* Gives the number of reads that this turn has sent. */
static unsigned submit(unsigned count, uint32_t length)
{
	unsigned before = rig.read_count;

	while (count-- > 0) {
		struct disk_op *op = &rig.ops[rig.op_count++];

		*op = (struct disk_op){.length = length, .data = rig.queue.pool, .done = on_done};
		disk_submit(&rig.queue.disk, op);
	}
	loop_turn(rig.loop);
	return rig.read_count - before;
}

static void complete_batch(uint64_t after)
{
	rig.now += after;
	loop_turn(rig.loop);
	rig.user->transferred(rig.io_queue);
}

/* One quick round trip, and then some that take this much longer. */
static void teach_backlog(uint64_t excess)
{
	for (int i = 0; i < 4 * BACKLOG_SMOOTHING; i++) {
		assert_int_equal(submit(1, PAGE), 1);
		complete_batch(MILLISECOND + (i > 0 ? excess : 0));
		rig.op_count = 0;
	}
}

static int set_up(void **state)
{
	static const struct link_ops ops = {.start = start,
					    .stop = ignore_link,
					    .room = room,
					    .read = count_read,
					    .flush = ignore_link};
	static const struct client_io_queue_events events = {.detached = ignore_context};
	struct error error;

	rig = (struct rig){.link.ops = &ops, .now = SECOND};
	assert_int_equal(epoll_loop_create(&rig.loop), 0);
	rig.driver = *rig.loop->driver;
	rig.driver.now = frozen_now;
	rig.driver.wait = never_wait;
	rig.loop->driver = &rig.driver;

	struct queue_setup setup = {rig.loop, rig.loop, MIB, OPS_MAX,
				    .flush_tracker = &rig.flush_tracker};

	assert_int_equal(queue_init(&rig.queue, &setup, &error), 0);
	rig.io_queue = client_io_queue_attach(&(struct client_io_queue_setup){.queue = &rig.queue,
									      .link = &rig.link,
									      .staging.bytes = MIB,
									      .window.bytes = GIB,
									      .events = &events});
	loop_turn(rig.loop);
	return 0;
}

static int tear_down(void **state)
{
	struct task stopped = {.run = ignore_task};

	queue_fail(&rig.queue);
	client_io_queue_detach(rig.io_queue);
	loop_turn(rig.loop);
	loop_turn(rig.loop);
	client_io_queue_release(rig.io_queue);
	loop_turn(rig.loop);
	queue_stop(&rig.queue, &stopped);
	loop_turn(rig.loop);
	loop_turn(rig.loop);
	queue_destroy(&rig.queue);
	loop_destroy(rig.loop);
	return 0;
}

static void a_short_queue_never_waits(void **state)
{
	teach_backlog(500 * MICROSECOND);
	for (int i = 0; i < VOLUME_LONG_QUEUE_OPS; i++)
		assert_int_equal(submit(1, PAGE), 1);
}

static void a_long_queue_on_a_distant_but_free_link_never_waits(void **state)
{
	teach_backlog(0);
	for (int i = 0; i < OPS_MAX; i++)
		assert_int_equal(submit(1, PAGE), 1);
}

static void a_long_queue_on_a_busy_link_gathers_until_it_has_enough(void **state)
{
	teach_backlog(500 * MICROSECOND);
	assert_int_equal(submit(16, PAGE), 16);
	assert_int_equal(submit(7, PAGE), 0);
	assert_int_equal(submit(1, PAGE), 8);
	assert_int_equal(submit(1, PAGE), 0);
	assert_int_equal(submit(1, 16 * PAGE), 2);
	assert_int_equal(submit(1, PAGE), 0);
	complete_batch(0);
	assert_int_equal(submit(0, 0), 0);
	complete_batch(0);
	assert_int_equal(submit(0, 0), 1);
}

static void requests_that_are_stuck_delay_another_only_briefly(void **state)
{
	teach_backlog(10 * SECOND);
	assert_int_equal(submit(16, PAGE), 16);
	assert_int_equal(submit(1, PAGE), 0);
	rig.now += BACKLOG_MAX / 2;
	assert_int_equal(submit(1, PAGE), 0);
	rig.now += BACKLOG_MAX / 2;
	assert_int_equal(submit(0, 0), 2);
}

#define RIGGED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		RIGGED(a_short_queue_never_waits),
		RIGGED(a_long_queue_on_a_distant_but_free_link_never_waits),
		RIGGED(a_long_queue_on_a_busy_link_gathers_until_it_has_enough),
		RIGGED(requests_that_are_stuck_delay_another_only_briefly),
	};

	return cmocka_run_group_tests_name("queue", tests, NULL, NULL);
}
