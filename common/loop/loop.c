#include "common/loop/loop.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "common/base/host.h"
#include "common/base/log.h"
#include "common/base/thread.h"
#include "common/loop/driver.h"

struct blocking_pool;

/* The threads that run one loop's blocking jobs. They start on demand, and end with the loop. */

enum {
	/* Enough for one more job when each of a server's exports has several stuck on a disk. */
	THREADS_MAX = 4096
};

struct pool_thread {
	struct list node;
	pthread_t id;
};

struct blocking_pool {
	void (*finished)(struct job *job);
	const struct log_sink *sink;
	pthread_mutex_t lock;
	pthread_cond_t has_job, job_ended;
	struct list jobs; /* those that wait for a thread */
	unsigned unfinished_count, must_finish_count;
	struct list threads;
	unsigned thread_count;
	bool is_closing;
};

static _Thread_local struct blocking_pool *own_pool;

/* Returns NULL once the pool is closing. */
static struct job *await_job(struct blocking_pool *pool)
{
	struct job *job;

	pthread_mutex_lock(&pool->lock);
	while ((job = list_pop(&pool->jobs, struct job, task.node)) == NULL && !pool->is_closing)
		pthread_cond_wait(&pool->has_job, &pool->lock);
	pthread_mutex_unlock(&pool->lock);
	return job;
}

static void run_job(struct blocking_pool *pool, struct job *job)
{
	bool must_finish = job->must_finish, has_owner = job->loop != NULL;

	job->work(job);
	pthread_mutex_lock(&pool->lock);
	pool->unfinished_count--;
	pool->must_finish_count -= must_finish;
	pthread_cond_broadcast(&pool->job_ended);
	pthread_mutex_unlock(&pool->lock);
	if (has_owner)
		pool->finished(job);
}

static void *run_thread(void *argument)
{
	own_pool = argument;
	log_set_thread_sink(own_pool->sink);
	for (struct job *job; (job = await_job(own_pool)) != NULL;)
		run_job(own_pool, job);
	return NULL;
}

static void add_thread(struct blocking_pool *pool)
{
	struct pool_thread *thread = allocate(sizeof(*thread));
	struct error error;

	/* 'rdma resource' shows this name as the owner of what the thread has made. */
	while (thread_start(&thread->id, "rdma-nbd-helper", run_thread, pool, &error) < 0) {
		if (pool->thread_count > 0) {
			log_limited(LOG_LEVEL_WARNING, "%s", error.text);
			free(thread);
			return;
		}
		log_fatal_or_pause("%s", error.text);
	}
	list_append(&pool->threads, &thread->node);
	pool->thread_count++;
}

/* An urgent job gets a thread at once, however many others are stuck. */
static void blocking_pool_add(struct blocking_pool *pool, struct job *job, bool is_urgent)
{
	pthread_mutex_lock(&pool->lock);
	if (is_urgent)
		list_insert_after(&pool->jobs, &job->task.node);
	else
		list_append(&pool->jobs, &job->task.node);
	pool->must_finish_count += job->must_finish;
	if (++pool->unfinished_count > pool->thread_count &&
	    (pool->thread_count < THREADS_MAX || is_urgent))
		add_thread(pool);
	pthread_mutex_unlock(&pool->lock);
	pthread_cond_signal(&pool->has_job);
}

/* Waits for the jobs that have `must_finish`. Returns whether no job at all is left. */
static bool blocking_pool_settle(struct blocking_pool *pool)
{
	pthread_mutex_lock(&pool->lock);
	while (pool->must_finish_count > 0)
		pthread_cond_wait(&pool->job_ended, &pool->lock);

	bool is_idle = pool->unfinished_count == 0;

	pthread_mutex_unlock(&pool->lock);
	return is_idle;
}

/* Its threads log to the sink of the calling thread. `finished` is called after each job's work. */
static struct blocking_pool *blocking_pool_create(void (*finished)(struct job *job))
{
	struct blocking_pool *pool = allocate(sizeof(*pool));

	pool->finished = finished;
	pool->sink = log_thread_sink();
	pthread_mutex_init(&pool->lock, NULL);
	pthread_cond_init(&pool->has_job, NULL);
	pthread_cond_init(&pool->job_ended, NULL);
	list_init(&pool->jobs);
	list_init(&pool->threads);
	return pool;
}

/* Waits for every job, and for the threads to end. */
static void blocking_pool_destroy(struct blocking_pool *pool)
{
	pthread_mutex_lock(&pool->lock);
	while (pool->unfinished_count > 0)
		pthread_cond_wait(&pool->job_ended, &pool->lock);
	pool->is_closing = true;
	pthread_cond_broadcast(&pool->has_job);
	pthread_mutex_unlock(&pool->lock);
	list_for_each(thread, &pool->threads, struct pool_thread, node) {
		pthread_join(thread->id, NULL);
		free(thread);
	}
	pthread_cond_destroy(&pool->job_ended);
	pthread_cond_destroy(&pool->has_job);
	pthread_mutex_destroy(&pool->lock);
	free(pool);
}

enum {
	LOAD_PERIOD_BITS = 30 /* of the clock: about a second */
};

void loop_init(struct loop *loop, const struct loop_driver *driver)
{
	loop->driver = driver;
	loop->now = driver->now(loop);
	list_init(&loop->deferred);
	list_init(&loop->yielded);
	list_init(&loop->timers);
	list_init(&loop->posted);
	pthread_mutex_init(&loop->posted_lock, NULL);
}

static void abandon(struct loop *loop)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static struct list abandoned = {&abandoned, &abandoned};

	pthread_mutex_lock(&lock);
	list_append(&abandoned, &loop->abandoned_node);
	pthread_mutex_unlock(&lock);
}

void loop_destroy(struct loop *loop)
{
	if (loop == NULL)
		return;
	if ((loop->pool != NULL && !blocking_pool_settle(loop->pool)) || loop->job_count > 0) {
		abandon(loop);
		return;
	}
	if (loop->pool != NULL)
		blocking_pool_destroy(loop->pool);
	/* Another thread may still be inside loop_post() or loop_stop(). */
	pthread_mutex_lock(&loop->posted_lock);
	pthread_mutex_unlock(&loop->posted_lock);
	pthread_mutex_destroy(&loop->posted_lock);
	loop->driver->destroy(loop);
}

uint64_t loop_now(const struct loop *loop)
{
	return loop->now;
}

uint64_t loop_update_now(struct loop *loop)
{
	loop->now = loop->driver->now(loop);
	return loop->now;
}

uint64_t loop_recent_load(const struct loop *loop, uint64_t now)
{
	uint64_t latest = atomic_load_explicit(&loop->load_period, memory_order_relaxed);
	uint64_t age = max_u64(now >> LOAD_PERIOD_BITS, latest) - latest;

	return atomic_load_explicit(&loop->load_bytes, memory_order_relaxed) >> min_u64(age, 63);
}

void loop_note_load(struct loop *loop, uint64_t bytes)
{
	atomic_store_explicit(&loop->load_bytes, loop_recent_load(loop, loop->now) + bytes,
			      memory_order_relaxed);
	atomic_store_explicit(&loop->load_period, loop->now >> LOAD_PERIOD_BITS,
			      memory_order_relaxed);
	spinner_note_load(&loop->spinner, bytes);
}

bool loop_is_spinning(const struct loop *loop)
{
	return loop->spinner.is_spinning;
}

void loop_defer(struct loop *loop, struct task *task)
{
	if (!list_is_linked(&task->node))
		list_append(&loop->deferred, &task->node);
}

void loop_yield(struct loop *loop, struct task *task)
{
	if (!list_is_linked(&task->node))
		list_append(&loop->yielded, &task->node);
}

void task_cancel(struct task *task)
{
	list_remove(&task->node);
}

void loop_post(struct loop *loop, struct task *task)
{
	pthread_mutex_lock(&loop->posted_lock);
	if (!list_is_linked(&task->node)) {
		list_append(&loop->posted, &task->node);
		if (atomic_fetch_add(&loop->posted_count, 1) == 0)
			loop->driver->wake(loop);
	}
	pthread_mutex_unlock(&loop->posted_lock);
}

bool loop_withdraw(struct loop *loop, struct task *task)
{
	pthread_mutex_lock(&loop->posted_lock);
	bool is_waiting = list_is_linked(&task->node);

	list_remove(&task->node);
	atomic_fetch_sub(&loop->posted_count, is_waiting);
	pthread_mutex_unlock(&loop->posted_lock);
	return is_waiting;
}

/* What is posted meanwhile waits for the next turn, or a busy poster could hold this one open. */
static void run_posted(struct loop *loop)
{
	for (unsigned left = atomic_load(&loop->posted_count); left > 0; left--) {
		pthread_mutex_lock(&loop->posted_lock);
		struct task *task = list_pop(&loop->posted, struct task, node);

		atomic_fetch_sub(&loop->posted_count, task != NULL);
		pthread_mutex_unlock(&loop->posted_lock);
		if (task == NULL)
			return;
		task->run(task);
	}
}

void timer_start(struct timer *timer, struct loop *loop, uint64_t delay)
{
	timer_stop(timer);
	timer->deadline = time_add(loop->now, max_u64(delay, 1));

	struct list *place = loop->timers.prev;

	while (place != &loop->timers &&
	       container_of(place, struct timer, node)->deadline > timer->deadline)
		place = place->prev;
	list_insert_after(place, &timer->node);
}

void timer_stop(struct timer *timer)
{
	list_remove(&timer->node);
}

bool timer_is_running(const struct timer *timer)
{
	return list_is_linked(&timer->node);
}

static struct timer *take_expired(struct loop *loop)
{
	struct timer *timer = list_first(&loop->timers, struct timer, node);

	if (timer == NULL || timer->deadline > loop->now)
		return NULL;
	timer_stop(timer);
	return timer;
}

void watch_start(struct watch *watch, struct loop *loop, int fd, unsigned events)
{
	watch_stop(watch);
	watch->loop = loop;
	watch->fd = fd;
	watch->events = events;
	loop->watch_count++;
	loop->driver->watch(loop, watch);
}

void watch_note_polled(struct watch *watch)
{
	watch->loop->polled_count++;
}

void watch_stop(struct watch *watch)
{
	if (watch->loop == NULL)
		return;
	watch->loop->watch_count--;
	watch->loop->polled_count = 0;
	watch->loop->driver->unwatch(watch->loop, watch);
	watch->loop = NULL;
}

static struct blocking_pool *pool_of(struct loop *loop)
{
	if (loop->pool == NULL)
		loop->pool = blocking_pool_create(job_finish);
	return loop->pool;
}

void blocking_pool_run(struct job *job)
{
	blocking_pool_add(pool_of(job->loop), job, false);
}

void loop_offload(struct loop *loop, struct job *job)
{
	job->loop = loop;
	loop->job_count++;
	loop->driver->offload(job);
}

void loop_offload_urgent(struct loop *loop, struct job *job)
{
	job->loop = loop;
	loop->job_count++;
	blocking_pool_add(pool_of(loop), job, true);
}

static void job_report(struct task *task)
{
	struct job *job = container_of(task, struct job, task);

	job->loop->job_count--;
	job->done(job);
}

void job_finish(struct job *job)
{
	job->task.run = job_report;
	loop_post(job->loop, &job->task);
}

static void call_work(struct job *job)
{
	struct blocking_call *call = container_of(job, struct blocking_call, job);

	call->result = call->work(call, &call->error);
}

static void call_done(struct job *job)
{
	struct blocking_call *call = container_of(job, struct blocking_call, job);
	struct error error = call->error;

	call->is_running = false;
	call->done(call, call->result, &error);
}

void blocking_call_start(struct blocking_call *call, struct loop *loop,
			 int (*work)(struct blocking_call *call, struct error *error),
			 void (*done)(struct blocking_call *call, int result,
				      const struct error *error))
{
	assert(!call->is_running);
	*call = (struct blocking_call){.work = work,
				       .done = done,
				       .is_running = true,
				       .job = {.work = call_work, .done = call_done}};
	loop_offload(loop, &call->job);
}

bool loop_has_tasks(struct loop *loop)
{
	return !list_is_empty(&loop->deferred) || !list_is_empty(&loop->yielded) ||
	       atomic_load(&loop->posted_count) > 0;
}

uint64_t loop_next_deadline(struct loop *loop)
{
	const struct timer *timer = list_first(&loop->timers, struct timer, node);

	if (loop_has_tasks(loop) || loop_is_spinning(loop))
		return 0;
	return timer != NULL ? timer->deadline : FOREVER;
}

static void offer_cpu(struct loop *loop)
{
	sched_yield();
	spinner_note_yield(&loop->spinner, loop->now, loop->driver->now(loop));
}

/*
 * With several CPUs the scheduler separates the threads, so preemptions are no reason to stop
 * spinning.
 */
static void note_preemptions(struct loop *loop)
{
	struct rusage usage = {0};

	if (host_cpu_count() > 1)
		return;
	getrusage(RUSAGE_THREAD, &usage);
	spinner_note_preemptions(&loop->spinner, (uint64_t)usage.ru_nivcsw, loop->now);
}

void loop_begin_turn(struct loop *loop)
{
	loop->now = loop->driver->now(loop);
	loop->polled_count = 0;
	list_splice(&loop->deferred, &loop->yielded);
}

void loop_end_turn(struct loop *loop)
{
	run_posted(loop);
	for (struct timer *timer; (timer = take_expired(loop)) != NULL;)
		timer->expired(timer);
	for (struct task *task; (task = list_pop(&loop->deferred, struct task, node)) != NULL;)
		task->run(task);
}

void loop_turn_until(struct loop *loop, uint64_t deadline)
{
	loop->driver->wait(loop, min_u64(deadline, loop_next_deadline(loop)));
	loop_begin_turn(loop);
	loop->driver->dispatch(loop);
	loop_end_turn(loop);
	if (spinner_end_turn(&loop->spinner, loop->now))
		offer_cpu(loop);
	if (spinner_wants_preemptions(&loop->spinner))
		note_preemptions(loop);
}

void loop_turn(struct loop *loop)
{
	loop_turn_until(loop, FOREVER);
}

void loop_set_spin(struct loop *loop, enum spin_policy policy)
{
	if (loop->spinner.policy != policy)
		spinner_init(&loop->spinner, policy);
}

bool loop_is_embedded(const struct loop *loop)
{
	return loop->is_embedded;
}

void loop_run(struct loop *loop)
{
	loop->now = loop->driver->now(loop);
	while (!atomic_load(&loop->should_stop))
		loop_turn(loop);
	atomic_store(&loop->should_stop, false);
}

void loop_drain(struct loop *loop)
{
	while (loop->job_count > 0)
		loop_turn(loop);
	if (loop->pool != NULL)
		blocking_pool_destroy(loop->pool);
	loop->pool = NULL;
}

static void forget_loop(struct job *job)
{
	job->loop = NULL;
}

void loop_await(struct loop *loop, struct job *job)
{
	job->done = forget_loop;
	loop_offload(loop, job);
	while (job->loop != NULL)
		loop_turn(loop);
}

void wait_group_done(struct wait_group *group, struct loop *loop)
{
	assert(group->count > 0);
	if (--group->count == 0 && group->task != NULL)
		loop_defer(loop, group->task);
}

void wait_group_await(struct wait_group *group, struct loop *loop)
{
	while (group->count > 0)
		loop_turn(loop);
}

void loop_stop(struct loop *loop)
{
	pthread_mutex_lock(&loop->posted_lock);
	atomic_store(&loop->should_stop, true);
	loop->driver->wake(loop);
	pthread_mutex_unlock(&loop->posted_lock);
}

/* Accepts connections on a listening socket, and backs off while descriptors or memory run out. */

#define BACK_OFF_TIME (100 * MILLISECOND)

enum {
	ACCEPTS_PER_TURN = 16
};

/* Connections left in the backlog raise no further event, so the timer comes back for them. */
static void accept_some(struct accept_watch *watch)
{
	struct loop *loop = watch->socket.loop;

	for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
		struct sockaddr_storage peer = {0};
		socklen_t size = sizeof(peer);
		int fd = accept4(watch->socket.fd, (struct sockaddr *)&peer, &size,
				 SOCK_NONBLOCK | SOCK_CLOEXEC);
		int err = fd < 0 ? -errno : 0;

		if (err == -EAGAIN)
			return;
		if (err < 0 && err != -ECONNABORTED) {
			log_limited(LOG_LEVEL_WARNING,
				    "cannot accept %s: %s; check 'ulimit -n' and free memory",
				    watch->what, strerror(-err));
			timer_start(&watch->resume, loop, BACK_OFF_TIME);
			return;
		}
		if (err == 0)
			watch->accepted(watch, fd, &peer);
		if (watch->socket.loop == NULL) /* the callback has stopped the watch */
			return;
	}
	timer_start(&watch->resume, loop, 0);
}

static void on_socket_ready(struct watch *socket, unsigned events)
{
	accept_some(container_of(socket, struct accept_watch, socket));
}

static void on_resume(struct timer *timer)
{
	accept_some(container_of(timer, struct accept_watch, resume));
}

void accept_watch_start(struct accept_watch *watch, struct loop *loop, int listening_fd)
{
	watch->socket.ready = on_socket_ready;
	watch->resume.expired = on_resume;
	watch_start(&watch->socket, loop, listening_fd, POLLIN);
}

void accept_watch_stop(struct accept_watch *watch)
{
	timer_stop(&watch->resume);
	watch_stop(&watch->socket);
}
