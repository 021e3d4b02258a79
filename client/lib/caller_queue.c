#include "client/lib/caller_queue.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "client/lib/call.h"
#include "client/session/queue.h"

/* A queue's loop, which two threads share. */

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

/* For the caller. Fails with -EBUSY if another of its threads is inside. */
static int shared_loop_enter(struct shared_loop *shared, struct error *error)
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

/* As loop_turn_until(). Only this looks at the links, so only this shows that it is not away. */
static void shared_loop_turn(struct shared_loop *shared, uint64_t deadline)
{
	loop_turn_until(shared->loop, deadline);
	counter_add(&shared->visit_count, 1);
}

/* The semaphore is posted when the loop has events, and at the latest after a tick. */
static sem_t *shared_loop_ask_for_wake_up(struct shared_loop *shared)
{
	loop_post(shared->main_loop, &shared->caller_sleeps);
	return &shared->wake_up;
}

static void shared_loop_leave(struct shared_loop *shared)
{
	try_enter(shared, SHARED_LOOP_FREE);
}

static int shared_loop_init(struct shared_loop *shared, struct loop *main_loop,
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

static void shared_loop_destroy(struct shared_loop *shared)
{
	watch_stop(&shared->watch);
	timer_stop(&shared->tick);
	task_cancel(&shared->turn);
	sem_destroy(&shared->wake_up);
	pthread_mutex_destroy(&shared->background_lock);
	loop_destroy(shared->loop);
}

enum {
	ARM_TURNS_MAX = 4
};

/* Holds a request from its submit to its poll. */
struct caller_slot {
	struct list node;
	struct rdma_nbd_queue *queue;
	struct rdma_nbd_request *request;
	struct disk_op op;
};

int caller_queue_refuse_closed(struct error *error)
{
	return error_set(error, -ESHUTDOWN, "the handle has been shut down; open another");
}

static void end_op(struct rdma_nbd_queue *queue)
{
	if (--queue->busy_count == 0 && queue->is_closed)
		loop_post(queue->shared.main_loop, &queue->report_idle);
}

/* The descriptor. */

/* Write the eventfd each time: an edge-triggered caller may have consumed the last event. */
static void ring(struct rdma_nbd_queue *queue, bool has_work)
{
	eventfd_t count;

	if (queue->epoll_fd < 0 || (!has_work && !queue->is_ringing))
		return;
	queue->is_ringing = has_work;
	if (has_work)
		eventfd_write(queue->ended_fd, 1);
	else
		eventfd_read(queue->ended_fd, &count);
}

static void on_background_turn(struct shared_loop *shared)
{
	struct rdma_nbd_queue *queue = container_of(shared, struct rdma_nbd_queue, shared);

	ring(queue, !list_is_empty(&queue->ended));
}

/* A link arms its wake-up only after a poll that finds nothing, so take a turn or two more. */
static void arm_links(struct rdma_nbd_queue *queue)
{
	struct loop *loop = queue->shared.loop;

	loop_set_spin(loop, SPIN_NEVER);
	for (unsigned i = 0; i < ARM_TURNS_MAX && loop_has_tasks(loop); i++) {
		loop_begin_turn(loop);
		loop_end_turn(loop);
	}
}

static void leave(struct rdma_nbd_queue *queue)
{
	if (queue->epoll_fd >= 0) {
		arm_links(queue);
		ring(queue, !list_is_empty(&queue->ended) || loop_has_tasks(queue->shared.loop));
	}
	shared_loop_leave(&queue->shared);
}

static bool add_to_epoll(int epoll_fd, int fd)
{
	return epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) ==
	       0;
}

static int open_descriptor(struct rdma_nbd_queue *queue, struct error *error)
{
	if ((queue->epoll_fd = epoll_create1(EPOLL_CLOEXEC)) >= 0 &&
	    (queue->ended_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0 &&
	    add_to_epoll(queue->epoll_fd, queue->ended_fd) &&
	    add_to_epoll(queue->epoll_fd, loop_fd(queue->shared.loop)))
		return 0;

	int err = error_set(error, -errno, "cannot create a descriptor: %s; check the free memory",
			    strerror(errno));

	fd_close(&queue->epoll_fd);
	fd_close(&queue->ended_fd);
	return err;
}

/* Submitting and polling. */

static void on_ended(struct disk_op *op, int result)
{
	struct caller_slot *slot = container_of(op, struct caller_slot, op);
	struct rdma_nbd_queue *queue = slot->queue;

	slot->request->result = result;
	if (op->command == DISK_EXTENTS)
		slot->request->extent_count = result == 0 ? op->extent_count : 0;
	list_append(&queue->ended, &slot->node);
	queue->submitted_count--;
	end_op(queue);
}

static int check_request(const struct rdma_nbd_queue *queue, const struct rdma_nbd_request *request,
			 struct error *error)
{
	int err = check_struct(request, sizeof(*request), "request", error);

	if (err == 0)
		err = request_check(request, queue->volume, error);
	if (err == 0 && request->command != RDMA_NBD_CMD_FLUSH &&
	    (request->length == 0 || request->length > RDMA_NBD_LENGTH_MAX))
		err = error_set(error, -EINVAL,
				"a request has the length %" PRIu64 "; give 1 to %u bytes",
				request->length, RDMA_NBD_LENGTH_MAX);
	return err;
}

static int submit_one(struct rdma_nbd_queue *queue, struct rdma_nbd_request *request,
		      struct error *error)
{
	int err = queue->is_closed ? caller_queue_refuse_closed(error)
				   : check_request(queue, request, error);

	if (err < 0)
		return err;

	struct caller_slot *slot = list_pop(&queue->free_slots, struct caller_slot, node);

	if (slot == NULL)
		return error_set(error, -EAGAIN,
				 "the queue holds its %u requests; poll it, or raise queue_depth",
				 queue->depth);
	slot->request = request;
	request_to_op(request, &slot->op);
	queue->submitted_count++;
	queue->busy_count++;
	disk_submit(queue->disk, &slot->op);
	return 0;
}

static int submit(struct rdma_nbd_queue *queue, struct rdma_nbd_request *const *requests,
		  uint32_t count, struct error *error)
{
	uint32_t taken = 0;
	int err = 0;

	loop_begin_turn(queue->shared.loop);
	while (taken < count && (err = submit_one(queue, requests[taken], error)) == 0)
		taken++;
	loop_end_turn(queue->shared.loop);
	return taken > 0 ? (int)taken : err;
}

/* epoll cannot tell which signals ask for a restart, so an endless wait moves to a semaphore. */
static int await_ended(struct rdma_nbd_queue *queue, struct call *call, int timeout_ms)
{
	struct loop *loop = queue->shared.loop;
	int err = 0;

	call_start_clock(call, timeout_ms > 0 ? (uint64_t)timeout_ms * MILLISECOND : FOREVER);

	uint64_t end = timeout_ms > 0 ? call->deadline : call->grace_end;

	loop_set_spin(loop, queue->epoll_fd < 0 ? queue->wait_spin : SPIN_NEVER);
	do
		shared_loop_turn(&queue->shared, end);
	while (list_is_empty(&queue->ended) && loop_now(loop) < end);
	while (timeout_ms < 0 && list_is_empty(&queue->ended) && err == 0) {
		loop_set_spin(loop, SPIN_NEVER);
		shared_loop_turn(&queue->shared, 0);
		if (list_is_empty(&queue->ended) && !loop_has_tasks(loop))
			err = call_await(call, shared_loop_ask_for_wake_up(&queue->shared));
	}
	return err;
}

/* With no descriptor the caller will poll again, so the links need never ask for a wake-up. */
static void look_for_ended(struct rdma_nbd_queue *queue)
{
	loop_set_spin(queue->shared.loop, queue->epoll_fd < 0 ? SPIN_FOR_CALLER : SPIN_NEVER);
	shared_loop_turn(&queue->shared, 0);
}

static int poll_queue(struct rdma_nbd_queue *queue, struct call *call,
		      struct rdma_nbd_request **ended, uint32_t room, int timeout_ms)
{
	struct caller_slot *slot;
	uint32_t count = 0;
	int err = 0;

	if (list_is_empty(&queue->ended) && timeout_ms != 0 && queue->submitted_count > 0)
		err = await_ended(queue, call, timeout_ms);
	else if (list_is_empty(&queue->ended))
		look_for_ended(queue);
	while (count < room && (slot = list_pop(&queue->ended, struct caller_slot, node)) != NULL) {
		ended[count++] = slot->request;
		list_insert_after(&queue->free_slots, &slot->node);
	}
	return err < 0 ? err : (int)count;
}

/* On success, end it with leave_queue(). */
static int enter_queue(struct call *call, struct rdma_nbd_queue *queue)
{
	/* In the child of a fork the queue is all zeroes, and so are these. */
	static struct callbacks forked;
	int err = call_begin(call, queue == NULL ? NULL : queue->callbacks ?: &forked);

	assert(queue != NULL || err < 0);
	if (err == 0)
		err = shared_loop_enter(&queue->shared, &call->error);
	return err < 0 ? call_end(call, err) : 0;
}

static int leave_queue(struct call *call, struct rdma_nbd_queue *queue, int result)
{
	leave(queue);
	return call_end(call, result);
}

int rdma_nbd_submit(struct rdma_nbd_queue *queue, struct rdma_nbd_request *const *requests,
		    uint32_t count)
{
	struct call call;
	int result = enter_queue(&call, queue);

	if (result < 0)
		return result;
	result = count > 0 ? check_pointer(requests, "requests", &call.error) : 0;
	if (result == 0)
		result = submit(queue, requests, count, &call.error);
	return leave_queue(&call, queue, result);
}

int rdma_nbd_poll(struct rdma_nbd_queue *queue, struct rdma_nbd_request **ended, uint32_t room,
		  int timeout_ms)
{
	struct call call;
	int result = enter_queue(&call, queue);

	if (result < 0)
		return result;
	if (ended == NULL || room == 0)
		result = error_set(&call.error, -EINVAL,
				   "there is no room for the requests that end; give room for one");
	else
		result = poll_queue(queue, &call, ended, room, timeout_ms);
	return leave_queue(&call, queue, result);
}

int rdma_nbd_queue_fd(struct rdma_nbd_queue *queue)
{
	struct call call;
	int err = enter_queue(&call, queue);

	if (err < 0)
		return err;
	if (queue->epoll_fd < 0)
		err = open_descriptor(queue, &call.error);
	return leave_queue(&call, queue, err < 0 ? err : queue->epoll_fd);
}

/* The operations of calls that wait. */

static void stop_counting_waiter(struct rdma_nbd_queue *queue)
{
	if (queue->waiter.is_running)
		end_op(queue);
	queue->waiter.is_running = false;
}

static void on_waiter_ended(struct disk_op *op, int result)
{
	struct rdma_nbd_queue *queue = container_of(op, struct rdma_nbd_queue, waiter.op);

	stop_counting_waiter(queue);
	queue->waiter.result = result;
	sem_post(&queue->waiter.done);
}

static void start_waiter(struct task *task)
{
	struct rdma_nbd_queue *queue = container_of(task, struct rdma_nbd_queue, waiter.start);

	if (queue->is_closed) {
		on_waiter_ended(&queue->waiter.op, -ESHUTDOWN);
		return;
	}
	queue->waiter.is_running = true;
	queue->busy_count++;
	disk_submit(queue->disk, &queue->waiter.op);
}

static void report_released(struct task *task)
{
	sem_post(&container_of(task, struct waiter, report_released)->released);
}

static void abandon_waiter(struct task *task)
{
	struct rdma_nbd_queue *queue = container_of(task, struct rdma_nbd_queue, waiter.abandon);
	struct waiter *waiter = &queue->waiter;

	waiter->is_abandoned = waiter->is_running;
	stop_counting_waiter(queue);
	if (waiter->is_abandoned)
		queue_abandon(queue->disk, &waiter->op, &waiter->report_released);
	else
		report_released(&waiter->report_released);
}

/* Returns whether it has ended within the call's grace. */
static bool run_waiter_here(struct rdma_nbd_queue *queue, struct call *call)
{
	struct loop *loop = queue->shared.loop;
	int err = shared_loop_enter(&queue->shared, &call->error);

	assert(err == 0);
	loop_set_spin(loop, queue->wait_spin);
	loop_begin_turn(loop);
	start_waiter(&queue->waiter.start);
	loop_end_turn(loop);
	while (queue->waiter.is_running && loop_now(loop) < call->grace_end)
		shared_loop_turn(&queue->shared, call->grace_end);

	bool has_ended = !queue->waiter.is_running;

	leave(queue);
	return has_ended;
}

static int await_waiter(struct rdma_nbd_queue *queue, struct call *call)
{
	struct waiter *waiter = &queue->waiter;
	int err = call_await(call, &waiter->done);

	if (err == 0)
		return 0;
	loop_post(queue->shared.loop, &waiter->abandon);
	await_regardless(&waiter->released);
	if (waiter->is_abandoned)
		return err;
	await_regardless(&waiter->done);
	return 0;
}

int caller_queue_run(struct rdma_nbd_queue *queue, struct call *call, bool is_given,
		     struct disk_op *op, int *result)
{
	struct waiter *waiter = &queue->waiter;
	/* A write that was given up must not land after this one. */
	int err = waiter->is_abandoned ? call_await(call, &waiter->done) : 0;

	if (err < 0)
		return err;
	waiter->is_abandoned = false;
	waiter->op = *op;
	waiter->op.done = on_waiter_ended;
	if (is_given)
		loop_post(queue->shared.loop, &waiter->start);
	if (is_given || !run_waiter_here(queue, call))
		loop_post(queue->shared.main_loop, &queue->step_in);
	err = await_waiter(queue, call);
	if (err < 0)
		return err;
	op->extent_count = waiter->op.extent_count;
	*result = waiter->result;
	return 0;
}

/* Life cycle. */

static void step_in(struct task *task)
{
	shared_loop_step_in(&container_of(task, struct rdma_nbd_queue, step_in)->shared);
}

static void on_close(struct task *task)
{
	struct rdma_nbd_queue *queue = container_of(task, struct rdma_nbd_queue, close);

	queue->is_closed = true;
	if (queue->busy_count == 0)
		loop_post(queue->shared.main_loop, &queue->report_idle);
}

static void report_idle(struct task *task)
{
	struct rdma_nbd_queue *queue = container_of(task, struct rdma_nbd_queue, report_idle);

	wait_group_done(queue->closing, queue->shared.main_loop);
}

void caller_queue_close(struct rdma_nbd_queue *queue, struct wait_group *group)
{
	queue->closing = group;
	wait_group_add(group);
	loop_post(queue->shared.loop, &queue->close);
	shared_loop_step_in(&queue->shared);
}

void caller_queue_start(struct rdma_nbd_queue *queue, const struct volume *volume, unsigned index)
{
	queue->volume = volume;
	queue->disk = volume->queues[index].disk;
	shared_loop_step_in(&queue->shared);
}

int caller_queue_init(struct rdma_nbd_queue *queue, struct callbacks *callbacks,
		      struct loop *main_loop, unsigned depth, enum spin_policy wait_spin,
		      struct error *error)
{
	int err = shared_loop_init(&queue->shared, main_loop, on_background_turn, error);

	if (err < 0)
		return err;
	queue->callbacks = callbacks;
	queue->wait_spin = wait_spin;
	queue->depth = depth;
	queue->epoll_fd = queue->ended_fd = -1;
	queue->step_in.run = step_in;
	queue->close.run = on_close;
	queue->report_idle.run = report_idle;
	queue->waiter.start.run = start_waiter;
	queue->waiter.abandon.run = abandon_waiter;
	queue->waiter.report_released.run = report_released;
	sem_init(&queue->waiter.done, 0, 0);
	sem_init(&queue->waiter.released, 0, 0);
	queue->slots = allocate(depth * sizeof(*queue->slots));
	list_init(&queue->free_slots);
	list_init(&queue->ended);
	for (unsigned i = 0; i < depth; i++) {
		queue->slots[i].queue = queue;
		queue->slots[i].op.done = on_ended;
		list_append(&queue->free_slots, &queue->slots[i].node);
	}
	return 0;
}

void caller_queue_destroy(struct rdma_nbd_queue *queue)
{
	fd_close(&queue->epoll_fd);
	fd_close(&queue->ended_fd);
	shared_loop_destroy(&queue->shared);
	sem_destroy(&queue->waiter.done);
	sem_destroy(&queue->waiter.released);
	free(queue->slots);
}
