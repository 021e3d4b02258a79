/* The event loop, on each driver. */
#include <liburing.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/loop/driver.h"
#include "common/loop/workers.h"

#include <cmocka.h>

static struct loop *loop;
static char trace[16];

/* Writes its name in the trace whenever it is called. */
struct probe {
	char name;
	struct task task;
	struct timer timer;
	struct watch watch;
	struct probe *victim;
	unsigned events;
};

static void note(struct probe *probe)
{
	text_append(trace, sizeof(trace), "%c", probe->name);
	if (probe->victim != NULL) {
		task_cancel(&probe->victim->task);
		timer_stop(&probe->victim->timer);
		watch_stop(&probe->victim->watch);
	}
}

static void on_task(struct task *task)
{
	note(container_of(task, struct probe, task));
}

static void on_timer(struct timer *timer)
{
	assert_true(clock_now() >= timer->deadline);
	assert_false(timer_is_running(timer));
	note(container_of(timer, struct probe, timer));
}

static void on_ready(struct watch *watch, unsigned events)
{
	struct probe *probe = container_of(watch, struct probe, watch);

	probe->events = events;
	note(probe);
}

static struct probe a, b, c;

static struct probe probe_named(char name)
{
	return (struct probe){.name = name,
			      .task.run = on_task,
			      .timer.expired = on_timer,
			      .watch.ready = on_ready};
}

static int set_up(void **state)
{
	trace[0] = '\0';
	a = probe_named('a');
	b = probe_named('b');
	c = probe_named('c');
	return *state != NULL ? epoll_loop_create(&loop) : uring_loop_create(&loop);
}

static int tear_down(void **state)
{
	loop_destroy(loop);
	return 0;
}

static void do_nothing(struct task *task)
{
}

/* Turns until the trace is as long as expected, then a little more to catch what should not come.
 */
static void expect_trace(const char *expected)
{
	struct task awake = {.run = do_nothing};

	while (strlen(trace) < strlen(expected))
		loop_turn(loop);
	for (int i = 0; i < 3; i++) {
		loop_yield(loop, &awake);
		loop_turn(loop);
	}
	assert_string_equal(trace, expected);
}

static void timers_expire_in_order_and_never_early(void **state)
{
	timer_start(&a.timer, loop, 0);
	timer_start(&b.timer, loop, 2 * MILLISECOND);
	timer_start(&c.timer, loop, 2 * MILLISECOND);
	timer_start(&a.timer, loop, 4 * MILLISECOND);
	expect_trace("bca");
}

static void a_timer_that_is_due_can_still_be_stopped(void **state)
{
	a.victim = &b;
	timer_start(&c.timer, loop, FOREVER);
	timer_start(&a.timer, loop, 0);
	timer_start(&b.timer, loop, 0);
	expect_trace("a");
	assert_true(timer_is_running(&c.timer));
}

static void tasks_run_once_unless_withdrawn(void **state)
{
	a.victim = &b;
	loop_defer(loop, &a.task);
	loop_defer(loop, &b.task);
	loop_defer(loop, &a.task);
	loop_yield(loop, &c.task);
	expect_trace("ac");
}

static void yield_again(struct task *task)
{
	on_task(task);
	loop_yield(loop, task);
}

static void a_yielding_task_runs_once_a_turn(void **state)
{
	a.task.run = yield_again;
	loop_defer(loop, &a.task);
	loop_turn(loop);
	loop_turn(loop);
	assert_string_equal(trace, "aa");
}

static void post_again(struct task *task)
{
	on_task(task);
	if (strlen(trace) < 5)
		loop_post(loop, task);
}

static void a_stream_of_posts_does_not_starve_the_rest(void **state)
{
	a.task.run = post_again;
	loop_post(loop, &a.task);
	loop_defer(loop, &b.task);
	expect_trace("abaaa");
}

static void a_watch_reports_the_start_and_then_changes(void **state)
{
	int fds[2];

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
	assert_int_equal(write(fds[1], "x", 1), 1);
	watch_start(&a.watch, loop, fds[0], POLLIN);
	expect_trace("a");
	assert_int_equal(a.events, POLLIN);
	assert_int_equal(write(fds[1], "x", 1), 1);
	expect_trace("aa");
	watch_start(&a.watch, loop, fds[0], POLLOUT);
	expect_trace("aaa");
	assert_int_equal(a.events, POLLOUT);
	close(fds[1]);
	expect_trace("aaaa");
	assert_true(a.events & POLLHUP);
	watch_stop(&a.watch);
	close(fds[0]);
}

static void a_watch_stopped_by_a_handler_stays_silent(void **state)
{
	int fds[] = {eventfd(1, EFD_NONBLOCK), eventfd(1, EFD_NONBLOCK)};

	b.name = 'a';
	a.victim = &b;
	b.victim = &a;
	watch_start(&a.watch, loop, fds[0], POLLIN);
	watch_start(&b.watch, loop, fds[1], POLLIN);
	expect_trace("a");
	watch_stop(&a.watch);
	watch_stop(&b.watch);

	c.victim = &c;
	watch_start(&c.watch, loop, fds[0], POLLIN);
	expect_trace("ac");
	eventfd_write(fds[0], 1);
	expect_trace("ac");
	close(fds[0]);
	close(fds[1]);
}

static void a_stopped_watch_lets_go_of_its_socket(void **state)
{
	int fds[2];

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
	watch_start(&a.watch, loop, fds[0], POLLIN);
	watch_start(&b.watch, loop, fds[1], POLLIN);
	expect_trace("");
	watch_stop(&a.watch);
	close(fds[0]);
	expect_trace("b");
	watch_stop(&b.watch);
	close(fds[1]);
}

static unsigned call_count;

static void count_and_free(struct watch *watch, unsigned events)
{
	call_count++;
	watch_stop(watch);
	close(watch->fd);
	free(watch);
}

static void more_watches_than_one_turn_holds(void **state)
{
	call_count = 0;
	for (int i = 0; i < 600; i++) {
		struct watch *watch = allocate(sizeof(*watch));

		watch->ready = count_and_free;
		watch_start(watch, loop, eventfd(1, EFD_NONBLOCK), POLLIN);
	}
	while (call_count < 600)
		loop_turn(loop);
	expect_trace("");
	assert_int_equal(call_count, 600);
}

static struct task letters[5000];

static void receive_letter(struct task *task)
{
	assert_ptr_equal(task, &letters[call_count]);
	if (++call_count == ARRAY_LENGTH(letters))
		loop_stop(loop);
}

static void send_letters(struct task *task)
{
	for (size_t i = 0; i < ARRAY_LENGTH(letters); i++) {
		letters[i].run = receive_letter;
		loop_post(loop, &letters[i]);
	}
}

static void posts_from_a_worker_arrive_in_order(void **state)
{
	struct task send = {.run = send_letters};
	struct workers workers;
	struct error error;

	assert_int_equal(workers_start(&workers, 1, SPIN_BRIEFLY, &error), 0);
	for (int run = 0; run < 2; run++) {
		call_count = 0;
		loop_post(workers.loops[0], &send);
		loop_run(loop);
		assert_int_equal(call_count, ARRAY_LENGTH(letters));
	}
	workers_stop(&workers);
}

static pthread_barrier_t all_at_work;
static pthread_t loop_thread;

static void meet_the_others(struct job *job)
{
	pthread_barrier_wait(&all_at_work);
}

static void count_job(struct job *job)
{
	assert_true(pthread_equal(pthread_self(), loop_thread));
	call_count++;
}

static void a_blocked_job_holds_up_no_other(void **state)
{
	struct job jobs[20];

	call_count = 0;
	loop_thread = pthread_self();
	pthread_barrier_init(&all_at_work, NULL, ARRAY_LENGTH(jobs));
	for (size_t i = 0; i < ARRAY_LENGTH(jobs); i++) {
		jobs[i] = (struct job){.work = meet_the_others, .done = count_job};
		loop_offload(loop, &jobs[i]);
	}
	while (call_count < ARRAY_LENGTH(jobs))
		loop_turn(loop);
	pthread_barrier_destroy(&all_at_work);
}

static pthread_rwlock_t held_up = PTHREAD_RWLOCK_INITIALIZER;

static void wait_for_release(struct job *job)
{
	pthread_rwlock_rdlock(&held_up);
	pthread_rwlock_unlock(&held_up);
}

static void an_urgent_job_runs_though_every_helper_is_stuck(void **state)
{
	static struct job stuck[600];
	struct job urgent = {.work = meet_the_others, .done = count_job};

	call_count = 0;
	pthread_barrier_init(&all_at_work, NULL, 2);
	pthread_rwlock_wrlock(&held_up);
	for (size_t i = 0; i < ARRAY_LENGTH(stuck); i++) {
		stuck[i] = (struct job){.work = wait_for_release, .done = count_job};
		loop_offload(loop, &stuck[i]);
	}
	loop_offload_urgent(loop, &urgent);
	pthread_barrier_wait(&all_at_work);
	pthread_rwlock_unlock(&held_up);
	while (call_count < ARRAY_LENGTH(stuck) + 1)
		loop_turn(loop);
	pthread_barrier_destroy(&all_at_work);
}

static void count_completion(struct completion *completion, int result)
{
	assert_int_equal(result, 0);
	call_count++;
}

static void more_requests_than_the_ring_holds(void **state)
{
	struct completion completion = {.done = count_completion};
	unsigned count = 5000;

	call_count = 0;
	for (unsigned i = 0; i < count; i++) {
		struct io_uring_sqe *sqe = loop_sqe(loop);

		io_uring_prep_nop(sqe);
		io_uring_sqe_set_data(sqe, &completion);
	}
	while (call_count < count)
		loop_turn(loop);
	/* The loop can still be woken after the overflow. */
	a_blocked_job_holds_up_no_other(state);
}

static void a_job_can_report_to_a_loop_that_was_destroyed(void **state)
{
	static struct job job = {.work = meet_the_others, .done = count_job};
	struct loop *destroyed = loop;

	pthread_barrier_init(&all_at_work, NULL, 2);
	loop_offload(destroyed, &job);
	loop_destroy(destroyed);
	loop = NULL;
	pthread_barrier_wait(&all_at_work);
	while (atomic_load(&destroyed->posted_count) == 0)
		sched_yield();
}

#define ON_BOTH(name)                                                                              \
	{#name, name, set_up, tear_down, NULL},                                                    \
	{                                                                                          \
#name ", epoll", name, set_up, tear_down, &loop                                    \
	}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_BOTH(timers_expire_in_order_and_never_early),
		ON_BOTH(a_timer_that_is_due_can_still_be_stopped),
		ON_BOTH(tasks_run_once_unless_withdrawn),
		ON_BOTH(a_yielding_task_runs_once_a_turn),
		ON_BOTH(a_stream_of_posts_does_not_starve_the_rest),
		ON_BOTH(a_watch_reports_the_start_and_then_changes),
		ON_BOTH(a_watch_stopped_by_a_handler_stays_silent),
		ON_BOTH(a_stopped_watch_lets_go_of_its_socket),
		ON_BOTH(more_watches_than_one_turn_holds),
		ON_BOTH(posts_from_a_worker_arrive_in_order),
		ON_BOTH(a_blocked_job_holds_up_no_other),
		cmocka_unit_test_setup_teardown(an_urgent_job_runs_though_every_helper_is_stuck,
						set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_job_can_report_to_a_loop_that_was_destroyed,
						set_up, tear_down),
		cmocka_unit_test_setup_teardown(more_requests_than_the_ring_holds, set_up,
						tear_down),
	};

	return cmocka_run_group_tests_name("loop", tests, NULL, NULL);
}
