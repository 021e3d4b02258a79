/* A queue as the caller sees it: submit, poll and a descriptor, over one queue of the session. */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "client/lib/call.h"
#include "client/session/volume.h"
#include "common/disk/stats.h"
#include "common/loop/loop.h"

/*
 * A queue's loop, which two threads share. The caller turns it from within the library's calls, so
 * that a request never changes threads. While the caller stays away the handle's own thread turns
 * it, so that replies are taken, reconnects go on, and a slow caller does not pass for a dead one.
 */

enum shared_loop_state {        /* who may touch the loop, and all that runs on it */
	SHARED_LOOP_FREE,       /* nobody; the caller has left, and may be back soon */
	SHARED_LOOP_CALLER,     /* the caller */
	SHARED_LOOP_WATCHED,    /* nobody; the handle's thread turns it when it has events */
	SHARED_LOOP_BACKGROUND, /* the handle's thread, for one turn */
};

struct shared_loop {
	struct loop *loop;
	struct loop *main_loop;
	/* At the end of each turn in the background, before the caller can come in. */
	void (*turned)(struct shared_loop *shared);
	_Atomic enum shared_loop_state state;
	counter visit_count;
	pthread_mutex_t background_lock; /* held in that state, so that a caller can wait it out */
	sem_t wake_up;

	/* The main loop's. */
	uint64_t seen_visit_count;
	struct timer tick;
	struct watch watch;
	struct task turn, caller_returned, caller_sleeps;
	bool owes_wake_up;
};

/* On the main loop: turns the loop from now on, or if the caller is inside, once it has stayed away
 * a while. */
void shared_loop_step_in(struct shared_loop *shared);

struct caller_slot;

/* The operation of the call that waits. If that call gives up, this outlives it. */
struct waiter {
	struct disk_op op;
	struct task start, abandon, report_released;
	bool is_running;   /* the loop's: it counts as busy */
	bool is_abandoned; /* and `done` has not been taken since */
	int result;
	sem_t done, released;
};

struct rdma_nbd_queue {
	struct callbacks *callbacks; /* the handle's */
	struct shared_loop shared;
	const struct volume *volume;
	struct disk *disk;
	enum spin_policy wait_spin;

	struct caller_slot *slots;
	unsigned depth;
	struct list free_slots;
	struct list ended;
	unsigned submitted_count; /* slots in flight */
	unsigned busy_count;      /* those, and the waiter */
	struct waiter waiter;

	int epoll_fd;    /* the caller's descriptor, or -1; it watches the loop and ended_fd */
	int ended_fd;    /* an eventfd, for what the loop's descriptor does not show */
	bool is_ringing; /* ended_fd is readable */

	bool is_closed;
	struct task step_in, close, report_idle;
	struct wait_group *closing;
};

int caller_queue_init(struct rdma_nbd_queue *queue, struct callbacks *callbacks,
		      struct loop *main_loop, unsigned depth, enum spin_policy wait_spin,
		      struct error *error);
void caller_queue_destroy(struct rdma_nbd_queue *queue);

/* On the main loop. */

void caller_queue_start(struct rdma_nbd_queue *queue, const struct volume *volume, unsigned index);
/* It takes no more requests. The group counts it until those in flight have ended. */
void caller_queue_close(struct rdma_nbd_queue *queue, struct wait_group *group);

/*
 * Runs one operation, for one thread at a time, and gives its `result`: -ESHUTDOWN if the queue is
 * closed. Fails only as call_await() does. Unless the queue `is_given` to the program, which may be
 * using it, this thread turns its loop.
 */
int caller_queue_run(struct rdma_nbd_queue *queue, struct call *call, bool is_given,
		     struct disk_op *op, int *result);

int caller_queue_refuse_closed(struct error *error);
