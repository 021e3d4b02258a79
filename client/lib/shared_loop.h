/*
 * A queue's loop, which two threads share. The caller turns it from within the library's calls, so
 * that a request never changes threads. While the caller stays away the handle's own thread turns
 * it, so that replies are taken, reconnects go on, and a slow caller does not pass for a dead one.
 */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "common/loop/embedded.h"
#include "common/stats.h"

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

int shared_loop_init(struct shared_loop *shared, struct loop *main_loop,
		     void (*turned)(struct shared_loop *shared), struct error *error);
void shared_loop_destroy(struct shared_loop *shared);

/* On the main loop: turns the loop from now on, or if the caller is inside, once it has stayed away
 * a while. */
void shared_loop_step_in(struct shared_loop *shared);

/* For the caller. Fails with -EBUSY if another of its threads is inside. */
int shared_loop_enter(struct shared_loop *shared, struct error *error);
/* As loop_turn_until(). Only this looks at the links, so only this shows that it is not away. */
void shared_loop_turn(struct shared_loop *shared, uint64_t deadline);
/* The semaphore is posted when the loop has events, and at the latest after a tick. */
sem_t *shared_loop_ask_for_wake_up(struct shared_loop *shared);
void shared_loop_leave(struct shared_loop *shared);
