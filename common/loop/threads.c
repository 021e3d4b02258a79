#include "common/loop/threads.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/loop/driver.h"

enum {
	/* Enough that jobs stuck on one disk do not hold up those for another. */
	HELPERS_MAX = 512,
	STACK_BYTES = 512 * 1024,
};

/* Helper threads start on demand and then stay. */
static struct {
	pthread_mutex_t lock;
	pthread_cond_t has_job;
	struct list jobs;
	unsigned unfinished_count;
	unsigned thread_count;
} helpers = {
	.lock = PTHREAD_MUTEX_INITIALIZER,
	.has_job = PTHREAD_COND_INITIALIZER,
	.jobs = {&helpers.jobs, &helpers.jobs},
};

/* Leaves the thread only the signals that its own faults raise. */
static int start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
	pthread_attr_t attributes;
	sigset_t blocked;

	sigfillset(&blocked);
	sigdelset(&blocked, SIGBUS);
	sigdelset(&blocked, SIGSEGV);
	pthread_attr_init(&attributes);
	pthread_attr_setsigmask_np(&attributes, &blocked);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);

	int err = -pthread_create(thread, &attributes, run, argument);

	pthread_attr_destroy(&attributes);
	if (err == 0)
		pthread_setname_np(*thread, name);
	return err;
}

static void *run_helper(void *unused)
{
	for (;;) {
		struct job *job;

		pthread_mutex_lock(&helpers.lock);
		while ((job = list_pop(&helpers.jobs, struct job, task.node)) == NULL)
			pthread_cond_wait(&helpers.has_job, &helpers.lock);
		pthread_mutex_unlock(&helpers.lock);

		job->work(job);

		pthread_mutex_lock(&helpers.lock);
		helpers.unfinished_count--;
		pthread_mutex_unlock(&helpers.lock);
		job_finish(job);
	}
	return NULL;
}

static void add_helper(void)
{
	pthread_t thread;
	/* 'rdma resource' shows this name as the owner of what the thread has made. */
	int err = start_thread(&thread, "rdma-nbd-helper", run_helper, NULL);

	if (err == 0) {
		pthread_detach(thread);
		helpers.thread_count++;
		return;
	}
	log_limited(LOG_LEVEL_WARNING,
		    "cannot start a thread: %s; raise 'ulimit -u' or TasksMax=", strerror(-err));
	if (helpers.thread_count == 0)
		log_fatal("no thread is left for work that blocks; raise that limit");
}

static void queue_job(struct job *job, bool is_urgent)
{
	pthread_mutex_lock(&helpers.lock);
	if (is_urgent)
		list_insert_after(&helpers.jobs, &job->task.node);
	else
		list_append(&helpers.jobs, &job->task.node);
	if (++helpers.unfinished_count > helpers.thread_count &&
	    (helpers.thread_count < HELPERS_MAX || is_urgent))
		add_helper();
	pthread_mutex_unlock(&helpers.lock);
	pthread_cond_signal(&helpers.has_job);
}

void blocking_pool_run(struct job *job)
{
	queue_job(job, false);
}

void blocking_pool_run_urgent(struct job *job)
{
	queue_job(job, true);
}

static void *run_worker(void *loop)
{
	loop_run(loop);
	return NULL;
}

static int add_worker(struct workers *workers, enum spin_policy spin, struct error *error)
{
	struct loop **loop = &workers->loops[workers->count];
	int err = loop_create(loop, error);

	if (err < 0)
		return err;
	/* Each turn on epoll is a system call, which makes a spin too long to be called brief. */
	if (spin == SPIN_ALWAYS || loop_has_uring(*loop))
		spinner_init(&(*loop)->spinner, spin);
	err = start_thread(&workers->threads[workers->count], "worker", run_worker, *loop);
	if (err < 0) {
		loop_destroy(*loop);
		return error_set(error, err,
				 "cannot start a thread: %s; raise 'ulimit -u' or TasksMax=",
				 strerror(-err));
	}
	workers->count++;
	return 0;
}

int workers_start(struct workers *workers, unsigned count, enum spin_policy spin,
		  struct error *error)
{
	assert(count <= WORKERS_MAX);
	for (workers->count = 0; workers->count < count;) {
		int err = add_worker(workers, spin, error);

		if (err < 0) {
			workers_stop(workers);
			return err;
		}
	}
	return 0;
}

void workers_stop(struct workers *workers)
{
	for (unsigned i = 0; i < workers->count; i++) {
		loop_stop(workers->loops[i]);
		pthread_join(workers->threads[i], NULL);
		loop_destroy(workers->loops[i]);
	}
	workers->count = 0;
}
