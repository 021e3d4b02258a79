#include "client/lib/shared_loop.h"

/* A caller that has not turned the loop between two ticks counts as away. */
#define TICK (50 * MILLISECOND)

static const unsigned may_follow[] = {
	[SHARED_LOOP_FREE] = BIT(SHARED_LOOP_CALLER) | BIT(SHARED_LOOP_BACKGROUND),
	[SHARED_LOOP_CALLER] = BIT(SHARED_LOOP_FREE),
	[SHARED_LOOP_WATCHED] = BIT(SHARED_LOOP_CALLER) | BIT(SHARED_LOOP_BACKGROUND),
	[SHARED_LOOP_BACKGROUND] = BIT(SHARED_LOOP_WATCHED),
};

/* Changes the state if the table allows that. Returns the state that it found. */
static enum shared_loop_state try_enter(struct shared_loop *shared, enum shared_loop_state state)
{
	enum shared_loop_state found = atomic_load(&shared->state);

	while ((may_follow[found] & BIT(state)) &&
	       !atomic_compare_exchange_weak(&shared->state, &found, state))
		continue;
	return found;
}

/* The handle's thread. */

static void wake_caller(struct shared_loop *shared)
{
	if (shared->owes_wake_up)
		sem_post(&shared->wake_up);
	shared->owes_wake_up = false;
}

static void watch_caller(struct shared_loop *shared)
{
	wake_caller(shared);
	watch_stop(&shared->watch);
	task_cancel(&shared->turn);
	shared->seen_visit_count = counter_get(&shared->visit_count);
	timer_start(&shared->tick, shared->main_loop, TICK);
}

static void turn_in_background(struct shared_loop *shared)
{
	timer_stop(&shared->tick);
	if (shared->watch.loop == NULL)
		watch_start(&shared->watch, shared->main_loop, loop_fd(shared->loop), POLLIN);
	loop_set_spin(shared->loop, SPIN_NEVER);
	loop_turn_until(shared->loop, 0);
	shared->turned(shared);
	if (loop_has_tasks(shared->loop))
		loop_yield(shared->main_loop, &shared->turn);
}

void shared_loop_step_in(struct shared_loop *shared)
{
	pthread_mutex_lock(&shared->background_lock);
	if (try_enter(shared, SHARED_LOOP_BACKGROUND) == SHARED_LOOP_CALLER) {
		watch_caller(shared);
	} else {
		turn_in_background(shared);
		try_enter(shared, SHARED_LOOP_WATCHED);
	}
	pthread_mutex_unlock(&shared->background_lock);
}

/* If the caller has come back, the events are its own, and `caller_returned` is on its way. */
static void turn_if_watched(struct task *task)
{
	struct shared_loop *shared = container_of(task, struct shared_loop, turn);

	if (atomic_load(&shared->state) == SHARED_LOOP_WATCHED)
		shared_loop_step_in(shared);
}

static void on_events(struct watch *watch, unsigned events)
{
	struct shared_loop *shared = container_of(watch, struct shared_loop, watch);

	wake_caller(shared);
	turn_if_watched(&shared->turn);
}

static void on_caller_sleeps(struct task *task)
{
	struct shared_loop *shared = container_of(task, struct shared_loop, caller_sleeps);

	shared->owes_wake_up = true;
	watch_start(&shared->watch, shared->main_loop, loop_fd(shared->loop), POLLIN);
}

static void on_tick(struct timer *timer)
{
	struct shared_loop *shared = container_of(timer, struct shared_loop, tick);

	if (counter_get(&shared->visit_count) == shared->seen_visit_count)
		shared_loop_step_in(shared);
	else
		watch_caller(shared);
}

static void on_caller_returned(struct task *task)
{
	struct shared_loop *shared = container_of(task, struct shared_loop, caller_returned);

	if (atomic_load(&shared->state) != SHARED_LOOP_WATCHED)
		watch_caller(shared);
}

/* The caller's thread. */

int shared_loop_enter(struct shared_loop *shared, struct error *error)
{
	enum shared_loop_state found = try_enter(shared, SHARED_LOOP_CALLER);

	if (found == SHARED_LOOP_BACKGROUND) {
		pthread_mutex_lock(&shared->background_lock);
		found = try_enter(shared, SHARED_LOOP_CALLER);
		pthread_mutex_unlock(&shared->background_lock);
	}
	if (found == SHARED_LOOP_CALLER)
		return error_set(error, -EBUSY,
				 "another thread is using this queue; give each thread its own");
	if (found == SHARED_LOOP_WATCHED)
		loop_post(shared->main_loop, &shared->caller_returned);
	return 0;
}

void shared_loop_turn(struct shared_loop *shared, uint64_t deadline)
{
	loop_turn_until(shared->loop, deadline);
	counter_add(&shared->visit_count, 1);
}

sem_t *shared_loop_ask_for_wake_up(struct shared_loop *shared)
{
	loop_post(shared->main_loop, &shared->caller_sleeps);
	return &shared->wake_up;
}

void shared_loop_leave(struct shared_loop *shared)
{
	try_enter(shared, SHARED_LOOP_FREE);
}

int shared_loop_init(struct shared_loop *shared, struct loop *main_loop,
		     void (*turned)(struct shared_loop *shared), struct error *error)
{
	int err = loop_create_embedded(&shared->loop, error);

	if (err < 0)
		return err;
	shared->main_loop = main_loop;
	shared->turned = turned;
	shared->tick.expired = on_tick;
	shared->watch.ready = on_events;
	shared->turn.run = turn_if_watched;
	shared->caller_returned.run = on_caller_returned;
	shared->caller_sleeps.run = on_caller_sleeps;
	sem_init(&shared->wake_up, 0, 0);
	pthread_mutex_init(&shared->background_lock, NULL);
	return 0;
}

void shared_loop_destroy(struct shared_loop *shared)
{
	watch_stop(&shared->watch);
	timer_stop(&shared->tick);
	task_cancel(&shared->turn);
	sem_destroy(&shared->wake_up);
	pthread_mutex_destroy(&shared->background_lock);
	loop_destroy(shared->loop);
}
