/* The io_uring driver: at most one system call a turn submits all requests and sleeps. */
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/loop/driver.h"
#include "common/loop/liburing.h"

enum {
	SUBMISSION_ENTRIES = 256,
	COMPLETION_ENTRIES = 2048,
	/* The default is four a CPU, which one stalled disk would take from all the others. */
	KERNEL_WORKERS_MAX = 1024,
	BUFFERS_MAX = 64,
};

/*
 * A poll request outlives the watch that was stopped, so it points here. The slot is free once the
 * watch has left and the kernel has sent the request's last completion.
 */
struct watch_slot {
	struct watch *watch;
	bool is_armed;
};

struct uring_loop {
	struct loop loop;
	struct io_uring ring;
	bool is_enabled;
	int wake_fd;
	struct watch wake_watch;
	struct watch_slot *slots;
	uint32_t slot_count;
	bool has_buffer_table;
	uint64_t used_buffers; /* a bit for each */
};

static const struct loop_driver uring_driver;

static struct uring_loop *uring_of(struct loop *loop)
{
	assert(loop->driver == &uring_driver);
	return container_of(loop, struct uring_loop, loop);
}

/* user_data is 0 to be ignored, odd for a watch slot, or else a struct completion. */
static uint64_t slot_user_data(uint32_t index)
{
	return (uint64_t)index << 1 | 1;
}

/* The thread that enables a ring is the only one that may submit to it. */
static void enable(struct uring_loop *uring)
{
	unsigned worker_limits[2] = {KERNEL_WORKERS_MAX, 0};

	if (uring->is_enabled)
		return;
	uring->is_enabled = true;
	io_uring_register((unsigned)uring->ring.ring_fd, IORING_REGISTER_ENABLE_RINGS, NULL, 0);
	io_uring_register_iowq_max_workers(&uring->ring, worker_limits);
}

/* Not liburing's calls: those of 2.1 collect no deferred work, and 2.3 cannot turn iowait off. */
static void enter(struct io_uring *ring, unsigned flags, struct io_uring_getevents_arg *sleep)
{
	ring->sq.sqe_head = ring->sq.sqe_tail;
	io_uring_smp_store_release(ring->sq.ktail, ring->sq.sqe_tail);

	int result = io_uring_enter2((unsigned)ring->ring_fd, io_uring_sq_ready(ring),
				     sleep != NULL, flags, (void *)sleep, sizeof(*sleep));

	if (result >= 0 || result == -ETIME || result == -EINTR || result == -EAGAIN ||
	    result == -EBUSY || result == -ENOMEM)
		return;
	log_fatal_or_pause(
		"io_uring_enter failed: %s; set kernel.io_uring_disabled=2 and report this",
		strerror(-result));
}

/* Enters the kernel only if there is work for it. */
static void submit(struct io_uring *ring)
{
	if (IO_URING_READ_ONCE(*ring->sq.kflags) & (IORING_SQ_TASKRUN | IORING_SQ_CQ_OVERFLOW))
		enter(ring, IORING_ENTER_GETEVENTS, NULL);
	else if (io_uring_sq_ready(ring) > 0)
		enter(ring, 0, NULL);
}

static void submit_and_sleep(struct io_uring *ring, const struct __kernel_timespec *timeout)
{
	unsigned flags = IORING_ENTER_GETEVENTS | IORING_ENTER_EXT_ARG;

	/* The kernel would count a sleep as iowait if any request is pending, as our polls are. */
	if (ring->features & IORING_FEAT_NO_IOWAIT)
		flags |= IORING_ENTER_NO_IOWAIT;
	enter(ring, flags, &(struct io_uring_getevents_arg){.ts = (uintptr_t)timeout});
}

static struct io_uring_sqe *next_sqe(struct uring_loop *uring)
{
	struct io_uring_sqe *sqe;

	while ((sqe = io_uring_get_sqe(&uring->ring)) == NULL) {
		enable(uring);
		submit(&uring->ring);
	}
	memset(sqe, 0, sizeof(*sqe));
	return sqe;
}

bool loop_has_uring(const struct loop *loop)
{
	return loop->driver == &uring_driver;
}

struct io_uring_sqe *loop_sqe(struct loop *loop)
{
	return next_sqe(uring_of(loop));
}

static int set_buffer(struct uring_loop *uring, int index, struct iovec buffer)
{
	struct io_uring_rsrc_update2 update = {
		.offset = (unsigned)index, .data = (uintptr_t)&buffer, .nr = 1};

	return io_uring_register((unsigned)uring->ring.ring_fd, IORING_REGISTER_BUFFERS_UPDATE,
				 &update, sizeof(update));
}

int loop_register_buffer(struct loop *loop, void *base, size_t size)
{
	static const struct iovec empty[BUFFERS_MAX];
	struct uring_loop *uring = uring_of(loop);

	if (uring->used_buffers == UINT64_MAX)
		return -ENOSPC;
	enable(uring);
	if (!uring->has_buffer_table)
		uring->has_buffer_table =
			io_uring_register_buffers(&uring->ring, empty, BUFFERS_MAX) == 0;

	int index = __builtin_ctzll(~uring->used_buffers);
	int err = set_buffer(uring, index, (struct iovec){base, size});

	if (err < 0)
		return err;
	uring->used_buffers |= (uint64_t)1 << index;
	return index;
}

void loop_unregister_buffer(struct loop *loop, int index)
{
	struct uring_loop *uring = uring_of(loop);

	set_buffer(uring, index, (struct iovec){0});
	uring->used_buffers &= ~((uint64_t)1 << index);
}

static void arm_slot(struct uring_loop *uring, uint32_t index)
{
	struct watch_slot *slot = &uring->slots[index];
	struct io_uring_sqe *sqe = next_sqe(uring);

	io_uring_prep_poll_multishot(sqe, slot->watch->fd, slot->watch->events);
	sqe->user_data = slot_user_data(index);
	slot->is_armed = true;
}

static uint32_t find_free_slot(struct uring_loop *uring)
{
	uint32_t old_count = uring->slot_count;

	for (uint32_t i = 0; i < old_count; i++)
		if (uring->slots[i].watch == NULL && !uring->slots[i].is_armed)
			return i;

	uring->slot_count = 2 * old_count + 16;
	struct watch_slot *slots = allocate(uring->slot_count * sizeof(*slots));

	if (old_count > 0)
		memcpy(slots, uring->slots, old_count * sizeof(*slots));
	free(uring->slots);
	uring->slots = slots;
	return old_count;
}

static void uring_watch(struct loop *loop, struct watch *watch)
{
	struct uring_loop *uring = uring_of(loop);

	watch->slot = find_free_slot(uring);
	uring->slots[watch->slot].watch = watch;
	arm_slot(uring, watch->slot);
}

static void cancel_slot(struct uring_loop *uring, uint32_t index)
{
	struct io_uring_sqe *sqe = next_sqe(uring);

	sqe->opcode = IORING_OP_ASYNC_CANCEL;
	sqe->addr = slot_user_data(index);
}

static void uring_unwatch(struct loop *loop, struct watch *watch)
{
	struct uring_loop *uring = uring_of(loop);

	uring->slots[watch->slot].watch = NULL;
	if (uring->slots[watch->slot].is_armed)
		cancel_slot(uring, watch->slot);
}

static void dispatch_slot(struct uring_loop *uring, uint32_t index, int result, bool has_more)
{
	struct watch *watch = uring->slots[index].watch;

	uring->slots[index].is_armed = has_more;
	if (watch == NULL)
		return;
	/* The kernel ends a multishot poll when the completion queue overflows. */
	if (!has_more && (result >= 0 || result == -ECANCELED))
		arm_slot(uring, index);
	if (result != -ECANCELED)
		watch->ready(watch, result >= 0 ? (unsigned)result : POLLERR);
}

static void uring_dispatch(struct loop *loop)
{
	struct uring_loop *uring = uring_of(loop);
	struct io_uring_cqe *cqe;

	for (unsigned left = io_uring_cq_ready(&uring->ring);
	     left > 0 && io_uring_peek_cqe(&uring->ring, &cqe) == 0; left--) {
		uint64_t user_data = cqe->user_data;
		struct completion *completion = io_uring_cqe_get_data(cqe);
		bool has_more = cqe->flags & IORING_CQE_F_MORE;
		int result = cqe->res;

		io_uring_cqe_seen(&uring->ring, cqe);
		if (user_data & 1)
			dispatch_slot(uring, (uint32_t)(user_data >> 1), result, has_more);
		else if (completion != NULL)
			completion->done(completion, result);
	}
}

static void uring_wait(struct loop *loop, uint64_t deadline)
{
	struct uring_loop *uring = uring_of(loop);

	enable(uring);
	if (deadline == FOREVER) {
		submit_and_sleep(&uring->ring, NULL);
	} else if (deadline <= loop->now) {
		submit(&uring->ring);
	} else {
		uint64_t delay = deadline - min_u64(deadline, clock_now());
		struct __kernel_timespec timeout = {(int64_t)(delay / SECOND),
						    (long long)(delay % SECOND)};

		submit_and_sleep(&uring->ring, &timeout);
	}
}

static uint64_t uring_now(struct loop *loop)
{
	return clock_now();
}

static void uring_wake(struct loop *loop)
{
	eventfd_write(uring_of(loop)->wake_fd, 1);
}

/* Every write to an eventfd is an edge, so it need never be read. */
static void on_woken(struct watch *watch, unsigned events)
{
}

static void uring_destroy(struct loop *loop)
{
	struct uring_loop *uring = uring_of(loop);

	io_uring_queue_exit(&uring->ring);
	fd_close(&uring->wake_fd);
	free(uring->slots);
	free(uring);
}

static const struct loop_driver uring_driver = {
	.now = uring_now,
	.wait = uring_wait,
	.dispatch = uring_dispatch,
	.wake = uring_wake,
	.watch = uring_watch,
	.unwatch = uring_unwatch,
	.offload = blocking_pool_run,
	.destroy = uring_destroy,
};

static int open_ring(struct io_uring *ring, unsigned extra_flags)
{
	struct io_uring_params params = {
		.flags = IORING_SETUP_CQSIZE | IORING_SETUP_R_DISABLED | IORING_SETUP_SUBMIT_ALL |
			 extra_flags,
		.cq_entries = COMPLETION_ENTRIES,
	};
	int err = io_uring_queue_init_params(SUBMISSION_ENTRIES, ring, &params);

	/* liburing before 2.3 fills this in only as it submits. Later rings may have no array. */
	for (unsigned i = 0; err == 0 && ring->sq.array != NULL && i < params.sq_entries; i++)
		ring->sq.array[i] = i;
	return err;
}

int uring_loop_create(struct loop **loop)
{
	struct uring_loop *uring = allocate(sizeof(*uring));
	/* Completions then wait for our next turn and do not interrupt this one (Linux 6.1). */
	int err = open_ring(&uring->ring, IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN |
						  IORING_SETUP_TASKRUN_FLAG);

	if (err == -EINVAL)
		err = open_ring(&uring->ring, 0);
	if (err < 0) {
		free(uring);
		return err;
	}
	loop_init(&uring->loop, &uring_driver);
	uring->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (uring->wake_fd < 0) {
		err = -errno;
		loop_destroy(&uring->loop);
		return err;
	}
	uring->wake_watch.ready = on_woken;
	watch_start(&uring->wake_watch, &uring->loop, uring->wake_fd, POLLIN);
	*loop = &uring->loop;
	return 0;
}

/* Chooses a program's loop driver. The library has no need of this file, nor so of liburing. */

int loop_create(struct loop **loop, struct error *error)
{
	static atomic_bool has_warned;
	int err = uring_loop_create(loop);

	if (err == 0)
		return 0;
	if (err != -EMFILE && err != -ENFILE && !atomic_exchange(&has_warned, true))
		log_warning(
			"io_uring is not available (%s), so epoll and threads are used, which is "
			"slower; check for Linux 5.18 or later, kernel.io_uring_disabled and the "
			"seccomp profile",
			strerror(-err));
	err = epoll_loop_create(loop);
	if (err < 0)
		return error_set(error, err, "cannot create an event loop: %s; check 'ulimit -n'",
				 strerror(-err));
	return 0;
}
