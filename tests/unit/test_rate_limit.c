/* The rate limiter on a virtual clock: its accuracy, its bursts, and its fairness. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "common/loop/driver.h"
#include "server/filter/rate_limit.h"

#define DISK_TIME (20 * MICROSECOND)
#define SMALL (4 * KIB)
#define LARGE (256 * KIB)

enum {
	DEPTH_MAX = 64,
	QUEUES_MAX = 4,
};

/* One I/O queue of a client, which submits a new request for each that completes. */
struct queue {
	struct disk *disk;
	struct request {
		struct disk_op op;
		struct queue *queue;
		struct timer on_disk;
	} requests[DEPTH_MAX];
	unsigned in_flight;
	bool is_stopping;
	uint64_t done_count, cancelled_count;
};

static uint64_t now;
static struct loop loop;
static struct rate_limiter *limiter;
static struct queue queues[QUEUES_MAX];
static unsigned queue_count;

static uint64_t read_clock(struct loop *unused)
{
	return now;
}

static void skip_to(struct loop *unused, uint64_t deadline)
{
	assert_true(deadline != FOREVER);
	now = max_u64(now, deadline);
}

static void do_nothing(struct loop *unused)
{
}

static void end_run(struct timer *timer)
{
}

static void run_for(uint64_t duration)
{
	struct timer end = {.expired = end_run};

	for (unsigned i = 0; i < queue_count; i++)
		queues[i].done_count = 0;
	timer_start(&end, &loop, duration);
	while (timer_is_running(&end))
		loop_turn(&loop);
}

static void leave_disk(struct timer *timer)
{
	struct disk_op *op = &container_of(timer, struct request, on_disk)->op;

	op->done(op, 0);
}

static void enter_disk(struct disk *disk, struct disk_op *op)
{
	timer_start(&container_of(op, struct request, op)->on_disk, &loop, DISK_TIME);
}

static void on_done(struct disk_op *op, int result)
{
	struct queue *queue = container_of(op, struct request, op)->queue;

	queue->done_count += result == 0;
	queue->cancelled_count += result == -ECANCELED;
	if (queue->is_stopping)
		queue->in_flight--;
	else
		disk_submit(queue->disk, op);
}

static struct queue *start_queue(uint8_t session, unsigned depth, uint32_t length)
{
	static struct disk below = {enter_disk};
	struct filter *filter = rate_limiter_filter(limiter);
	struct queue *queue = &queues[queue_count++];

	*queue = (struct queue){.in_flight = depth};
	queue->disk = filter->ops->open_disk(filter, &below,
					     &(struct filter_user){&loop, .session = {{session}}});
	for (unsigned i = 0; i < depth; i++) {
		queue->requests[i] = (struct request){
			.op = {.command = DISK_WRITE, .length = length, .done = on_done},
			.queue = queue,
			.on_disk.expired = leave_disk,
		};
		disk_submit(queue->disk, &queue->requests[i].op);
	}
	return queue;
}

static void stop_queue(struct queue *queue)
{
	queue->is_stopping = true;
	rate_limiter_filter(limiter)->ops->cancel_disk(queue->disk);
	run_for(2 * DISK_TIME);
	assert_int_equal(queue->in_flight, 0);
}

/* Unless it is given, the burst is small, so that it hardly adds to a run. */
static void limit(struct rate_limits limits)
{
	limits.burst = limits.burst > 0 ? limits.burst : 10 * MILLISECOND;
	rate_limiter_set(limiter, &limits);
}

#define assert_near(count, expected)                                                               \
	assert_in_range(count, (expected)*99 / 100, (expected)*101 / 100)

static int set_up(void **state)
{
	static const struct loop_driver driver = {
		.now = read_clock, .wait = skip_to, .dispatch = do_nothing, .wake = do_nothing};

	now = 1000 * SECOND;
	loop_init(&loop, &driver);
	limiter = rate_limiter_create(&loop);
	queue_count = 0;
	return 0;
}

static int tear_down(void **state)
{
	for (unsigned i = 0; i < queue_count; i++) {
		stop_queue(&queues[i]);
		rate_limiter_filter(limiter)->ops->close_disk(queues[i].disk);
	}
	rate_limiter_destroy(limiter);
	return 0;
}

static void a_limit_on_requests_holds_from_low_rates_to_high(void **state)
{
	static const unsigned rates[] = {3, 700, 30000, 700000};
	struct queue *queue = start_queue(1, DEPTH_MAX, SMALL);

	for (size_t i = 0; i < ARRAY_LENGTH(rates); i++) {
		limit((struct rate_limits){.export.iops = rates[i]});
		run_for(20 * MILLISECOND);
		run_for(20000 * SECOND / rates[i]);
		assert_near(queue->done_count, 20000);
	}
}

static void the_tighter_of_two_limits_holds(void **state)
{
	limit((struct rate_limits){.client = {1000, 10 * MIB}});

	struct queue *small = start_queue(1, 8, SMALL), *large = start_queue(2, 8, LARGE);

	run_for(10 * SECOND);
	assert_near(small->done_count, 10 * 1000);
	assert_near(large->done_count * LARGE, 100 * MIB);
}

static void the_queues_of_one_client_share_its_limit(void **state)
{
	limit((struct rate_limits){.client.iops = 1000});

	struct queue *first = start_queue(1, 8, SMALL), *second = start_queue(1, 8, SMALL);

	run_for(5 * SECOND);
	assert_near(first->done_count + second->done_count, 5000);
}

static void clients_share_equally_whatever_their_depth(void **state)
{
	limit((struct rate_limits){.export.iops = 3000});
	start_queue(1, DEPTH_MAX, SMALL);
	start_queue(2, 4, LARGE);
	start_queue(3, 1, SMALL);
	run_for(SECOND);
	run_for(5 * SECOND);
	for (unsigned i = 0; i < queue_count; i++)
		assert_near(queues[i].done_count, 5000);
}

static void clients_share_bandwidth_whatever_their_request_size(void **state)
{
	limit((struct rate_limits){.export.bytes = 20 * MIB});

	struct queue *small = start_queue(1, 1, SMALL), *large = start_queue(2, DEPTH_MAX, LARGE);

	run_for(10 * SECOND);
	assert_near(small->done_count * SMALL, 100 * MIB);
	assert_near(large->done_count * LARGE, 100 * MIB);
}

static void a_late_client_gets_its_share_and_no_more(void **state)
{
	limit((struct rate_limits){.export.iops = 1000});

	struct queue *early = start_queue(1, 8, SMALL);

	run_for(5 * SECOND);

	struct queue *late = start_queue(2, 8, SMALL);

	run_for(2 * SECOND);
	assert_near(early->done_count, 1000);
	assert_near(late->done_count, 1000);
}

static void what_one_client_cannot_use_goes_to_the_other(void **state)
{
	limit((struct rate_limits){.export.iops = 1000, .client.bytes = 100 * LARGE});

	struct queue *small = start_queue(1, 8, SMALL), *large = start_queue(2, 8, LARGE);

	run_for(10 * SECOND);
	assert_near(large->done_count, 10 * 100);
	assert_near(small->done_count, 10 * 900);
}

static void idle_time_is_saved_up_to_the_burst(void **state)
{
	limit((struct rate_limits){.export.iops = 1000, .burst = 2 * SECOND});
	run_for(60 * SECOND);

	struct queue *queue = start_queue(1, DEPTH_MAX, SMALL);

	run_for(MILLISECOND);
	assert_near(queue->done_count, 2000);
	run_for(SECOND);
	assert_near(queue->done_count, 1000);
}

static void a_raised_limit_applies_at_once(void **state)
{
	limit((struct rate_limits){.export.bytes = 64 * KIB});

	struct queue *queue = start_queue(1, 8, LARGE);

	run_for(MILLISECOND);
	limit((struct rate_limits){.export.bytes = 1000 * LARGE});
	run_for(SECOND);
	assert_near(queue->done_count, 1000);
}

static void cancelling_ends_only_the_waiting_requests_of_that_queue(void **state)
{
	limit((struct rate_limits){.client.iops = 1});

	struct queue *gone = start_queue(1, 8, SMALL), *other = start_queue(1, 8, SMALL);

	run_for(MILLISECOND);
	stop_queue(gone);
	assert_int_equal(gone->cancelled_count, 8);
	run_for(3 * SECOND);
	assert_int_equal(other->done_count, 3);
	assert_int_equal(other->cancelled_count, 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(a_limit_on_requests_holds_from_low_rates_to_high),
		TEST(the_tighter_of_two_limits_holds),
		TEST(the_queues_of_one_client_share_its_limit),
		TEST(clients_share_equally_whatever_their_depth),
		TEST(clients_share_bandwidth_whatever_their_request_size),
		TEST(a_late_client_gets_its_share_and_no_more),
		TEST(what_one_client_cannot_use_goes_to_the_other),
		TEST(idle_time_is_saved_up_to_the_burst),
		TEST(a_raised_limit_applies_at_once),
		TEST(cancelling_ends_only_the_waiting_requests_of_that_queue),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
