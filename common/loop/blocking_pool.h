/* The threads that run one loop's blocking jobs. They start on demand, and end with the loop. */
#pragma once

#include "common/loop/loop.h"

struct blocking_pool;

/* Its threads log to the sink of the calling thread. `finished` is called after each job's work. */
struct blocking_pool *blocking_pool_create(void (*finished)(struct job *job));
/* Waits for every job, and for the threads to end. */
void blocking_pool_destroy(struct blocking_pool *pool);

/* An urgent job gets a thread at once, however many others are stuck. */
void blocking_pool_add(struct blocking_pool *pool, struct job *job, bool is_urgent);
/* Waits for the jobs that have `must_finish`. Returns whether no job at all is left. */
bool blocking_pool_settle(struct blocking_pool *pool);

/*
 * From within a job: leaves slow clean-up to another thread of the same pool. The job has no
 * done(), and its work may free it. Outside a pool, the work runs at once.
 */
void blocking_pool_hand_off(struct job *job);
