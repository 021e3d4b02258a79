#include "common/loop/blocking_pool.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/thread.h"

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

void blocking_pool_add(struct blocking_pool *pool, struct job *job, bool is_urgent)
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

void blocking_pool_hand_off(struct job *job)
{
	job->loop = NULL;
	if (own_pool != NULL)
		blocking_pool_add(own_pool, job, true);
	else
		job->work(job);
}

bool blocking_pool_settle(struct blocking_pool *pool)
{
	pthread_mutex_lock(&pool->lock);
	while (pool->must_finish_count > 0)
		pthread_cond_wait(&pool->job_ended, &pool->lock);

	bool is_idle = pool->unfinished_count == 0;

	pthread_mutex_unlock(&pool->lock);
	return is_idle;
}

struct blocking_pool *blocking_pool_create(void (*finished)(struct job *job))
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

void blocking_pool_destroy(struct blocking_pool *pool)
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
