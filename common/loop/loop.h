/*
 * One thread's event loop. A turn sleeps until something is ready, runs every handler, then runs
 * the deferred tasks, which is where batches are sent. Another thread may call only loop_stop()
 * and what says so. Callers own all the structs, and keep them alive while in use.
 */
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include "common/base/error.h"
#include "common/base/list.h"
#include "common/loop/spinner.h"

struct loop;
struct io_uring_sqe;

/* Uses io_uring, or epoll and threads where that is forbidden, with a notice. */
int loop_create(struct loop **loop, struct error *error);
/*
 * Waits for the jobs that have `must_finish`. A loop with any other job still out, such as a name
 * look-up, is left for the process's end to free.
 */
void loop_destroy(struct loop *loop);

/* Turns until loop_stop(); may then be run again. Always from the same thread. */
void loop_run(struct loop *loop);
void loop_stop(struct loop *loop);

/* The time at which this turn began. */
uint64_t loop_now(const struct loop *loop);
/* Brings that time up to the present, after a call that may have blocked. Returns it. */
uint64_t loop_update_now(struct loop *loop);

/* Whether it runs in the library: see loop_create_embedded(). */
bool loop_is_embedded(const struct loop *loop);

/* The default is SPIN_NEVER. */
void loop_set_spin(struct loop *loop, enum spin_policy policy);
/* Requests have moved in this turn, and this many bytes of them are on their way. */
void loop_note_load(struct loop *loop, uint64_t bytes);
/* From any thread: the sum of those bytes, in which each counts half as much a second later. */
uint64_t loop_recent_load(const struct loop *loop, uint64_t now);
/* The loop will turn again without sleeping, so nothing need be set up to wake it. */
bool loop_is_spinning(const struct loop *loop);

/* Queueing a task that is queued already does nothing. A task is either posted or deferred. */
struct task {
	void (*run)(struct task *task);
	struct list node;
};

/* Runs the task later in this turn, before the loop sleeps. */
void loop_defer(struct loop *loop, struct task *task);
/* Runs it in the next turn, without sleeping: for polling, and for giving others their share. */
void loop_yield(struct loop *loop, struct task *task);
/* Withdraws a deferred or yielded task. */
void task_cancel(struct task *task);

/* From any thread. Tasks posted to one loop run in the order of posting. */
void loop_post(struct loop *loop, struct task *task);
/* From any thread. Takes a posted task back, unless it has begun to run. Returns whether it did. */
bool loop_withdraw(struct loop *loop, struct task *task);

struct timer {
	void (*expired)(struct timer *timer);
	struct list node;
	uint64_t deadline;
};

/* Expires once. Restarts a running timer. */
void timer_start(struct timer *timer, struct loop *loop, uint64_t delay);
void timer_stop(struct timer *timer);
bool timer_is_running(const struct timer *timer);

/*
 * Readiness of a non-blocking descriptor, as POLL* bits. It is edge-triggered: after the state at
 * the start, only changes are reported, so read or write until the kernel has no more.
 */
struct watch {
	void (*ready)(struct watch *watch, unsigned events);
	struct loop *loop; /* NULL while stopped */
	int fd;
	unsigned events;
	uint32_t slot;
};

/* Restarts a running watch. Stop it before closing the descriptor; nothing is reported after. */
void watch_start(struct watch *watch, struct loop *loop, int fd, unsigned events);
void watch_stop(struct watch *watch);
/* At most once a turn: its owner will poll in the next one, so the loop need not ask the kernel. */
void watch_note_polled(struct watch *watch);

/* Blocking work: `work` runs in the blocking pool, then `done` on the loop. No cancelling. */
struct job {
	void (*work)(struct job *job);
	void (*done)(struct job *job);
	bool must_finish; /* the process may not end in the middle of its work */
	struct loop *loop;
	struct task task;
};

void loop_offload(struct loop *loop, struct job *job);
/* The job gets a thread at once, however many are stuck on disks. Not for a simulated loop. */
void loop_offload_urgent(struct loop *loop, struct job *job);
/* For a loop that is not running: turns it until the job's work has returned. Sets job->done. */
void loop_await(struct loop *loop, struct job *job);

/* A job that can fail: `work` runs in the blocking pool, and `done` gets its outcome on the loop.
 */
struct blocking_call {
	int (*work)(struct blocking_call *call, struct error *error);
	void (*done)(struct blocking_call *call, int result, const struct error *error);
	bool is_running; /* false again before done(), which may start the call anew or free it */
	struct job job;
	int result;
	struct error error;
};

void blocking_call_start(struct blocking_call *call, struct loop *loop,
			 int (*work)(struct blocking_call *call, struct error *error),
			 void (*done)(struct blocking_call *call, int result,
				      const struct error *error));

/* Counts work under way for one loop, and defers a task when none is left. */
struct wait_group {
	struct task *task;
	unsigned count;
};

static inline void wait_group_add(struct wait_group *group)
{
	group->count++;
}

void wait_group_done(struct wait_group *group, struct loop *loop);
/* For a loop that is not running: turns it until nothing is left. The group needs no task. */
void wait_group_await(struct wait_group *group, struct loop *loop);

/* An io_uring request. */
struct completion {
	void (*done)(struct completion *completion, int result);
};

bool loop_has_uring(const struct loop *loop);
/*
 * A cleared entry to fill in, which is submitted at the end of the turn. Its user_data is a struct
 * completion. Set that last, since liburing 2.1 clears it in io_uring_prep_*().
 */
struct io_uring_sqe *loop_sqe(struct loop *loop);
/*
 * On the loop's thread. Pins a buffer once, so that requests need not. Returns its index for
 * IORING_OP_READ_FIXED and the like, or a negative errno.
 */
int loop_register_buffer(struct loop *loop, void *base, size_t size);
void loop_unregister_buffer(struct loop *loop, int index);

/*
 * A loop inside somebody else's program. It uses epoll, so that any thread may take a turn while
 * no other does, and so that it has a descriptor for another event loop to watch.
 */

int loop_create_embedded(struct loop **loop, struct error *error);
/* Readable when a watch is ready or a task is posted. It does not tell of other tasks or timers. */
int loop_fd(struct loop *loop);
/* Whether the next turn has tasks to run, whatever the descriptor says. */
bool loop_has_tasks(struct loop *loop);

/* One turn, which sleeps until `deadline` at most. 0 means not at all. */
void loop_turn_until(struct loop *loop, uint64_t deadline);
/* A turn that makes no system call to look at the watches. The caller's work goes in between. */
void loop_begin_turn(struct loop *loop);
void loop_end_turn(struct loop *loop);

/* Turns until every job is done, and ends the blocking pool's threads. */
void loop_drain(struct loop *loop);

/* Accepts connections on a listening socket, and backs off while descriptors or memory run out. */

/* The owner sets the first two fields, and zeroes the rest. */
struct accept_watch {
	/* Takes over `fd`, which is non-blocking. May stop the watch, but not free it. */
	void (*accepted)(struct accept_watch *watch, int fd, const struct sockaddr_storage *peer);
	const char *what; /* for the log, such as "an NBD client" */
	struct watch socket;
	struct timer resume;
};

/* While the watch is stopped, connections wait in the kernel's backlog. */
void accept_watch_start(struct accept_watch *watch, struct loop *loop, int listening_fd);
void accept_watch_stop(struct accept_watch *watch);
