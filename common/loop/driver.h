/* What a loop needs from the world: io_uring, epoll, or a simulation. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/loop/loop.h"

struct loop_driver {
	uint64_t (*now)(struct loop *loop);
	/* Sleeps until an event or the deadline; 0 means do not sleep. */
	void (*wait)(struct loop *loop, uint64_t deadline);
	/* Runs the handlers of what wait() found. */
	void (*dispatch)(struct loop *loop);
	/* From any thread: ends the current wait(), or the next. */
	void (*wake)(struct loop *loop);
	void (*watch)(struct loop *loop, struct watch *watch);
	void (*unwatch)(struct loop *loop, struct watch *watch);
	void (*offload)(struct job *job);
	void (*destroy)(struct loop *loop);
};

struct loop {
	const struct loop_driver *driver;
	uint64_t now;
	atomic_bool should_stop;
	struct list deferred;
	struct list yielded;
	struct list timers;         /* soonest first */
	unsigned job_count;         /* offloaded, and not yet done */
	struct blocking_pool *pool; /* NULL until the first job */
	unsigned watch_count;
	unsigned polled_count; /* of the watches: those whose owners poll in the next turn */
	bool is_embedded;
	struct list abandoned_node;
	struct spinner spinner;
	_Atomic uint64_t load_period; /* the latest that has had any load */
	_Atomic uint64_t load_bytes;  /* halves with each period */

	pthread_mutex_t posted_lock;
	struct list posted;
	atomic_uint posted_count; /* spares a quiet turn the lock */
};

void loop_init(struct loop *loop, const struct loop_driver *driver);
void loop_turn(struct loop *loop);
/* When the loop next has work of its own: 0 for now, or FOREVER. */
uint64_t loop_next_deadline(struct loop *loop);
/* For a driver's offload(), once job->work() has returned. */
void job_finish(struct job *job);

int uring_loop_create(struct loop **loop);
int epoll_loop_create(struct loop **loop);
/* The offload() of both. */
void blocking_pool_run(struct job *job);
