/* The driver for embedded loops, and for where io_uring is forbidden. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "common/base/log.h"
#include "common/loop/driver.h"

struct epoll_loop {
	struct loop loop;
	int epoll_fd;
	int wake_fd;
	struct epoll_event events[64];
	int event_count;
};

static struct epoll_loop *epoll_of(struct loop *loop)
{
	return container_of(loop, struct epoll_loop, loop);
}

static int add_descriptor(struct epoll_loop *epoll, int fd, unsigned events, struct watch *watch)
{
	struct epoll_event event = {.events = events | EPOLLET, .data.ptr = watch};

	return epoll_ctl(epoll->epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0 ? 0 : -errno;
}

static void epoll_watch(struct loop *loop, struct watch *watch)
{
	int err;

	while ((err = add_descriptor(epoll_of(loop), watch->fd, watch->events, watch)) < 0)
		log_fatal_or_pause("cannot watch a descriptor: %s; check free memory and "
				   "fs.epoll.max_user_watches",
				   strerror(-err));
}

static void epoll_unwatch(struct loop *loop, struct watch *watch)
{
	struct epoll_loop *epoll = epoll_of(loop);

	epoll_ctl(epoll->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
	for (int i = 0; i < epoll->event_count; i++)
		if (epoll->events[i].data.ptr == watch)
			epoll->events[i].data.ptr = NULL;
}

static void epoll_sleep(struct loop *loop, uint64_t deadline)
{
	if (loop_is_spinning(loop) && loop->watch_count > 0 &&
	    loop->polled_count == loop->watch_count)
		return;

	struct epoll_loop *epoll = epoll_of(loop);
	uint64_t delay = deadline == 0 ? 0
				       : min_u64(deadline - min_u64(deadline, clock_now()),
						 INT_MAX * MILLISECOND);
	int delay_ms = (int)(round_up(delay, MILLISECOND) / MILLISECOND);

	/* epoll_wait() counts in whole milliseconds, and a rate limit may wait for less. */
	if (delay > 0 && delay < MILLISECOND) {
		ppoll(&(struct pollfd){.fd = epoll->epoll_fd, .events = POLLIN}, 1,
		      &(struct timespec){.tv_nsec = (long)delay}, NULL);
		delay_ms = 0;
	}
	epoll->event_count =
		epoll_wait(epoll->epoll_fd, epoll->events, ARRAY_LENGTH(epoll->events), delay_ms);
}

static void epoll_dispatch(struct loop *loop)
{
	struct epoll_loop *epoll = epoll_of(loop);

	for (int i = 0; i < epoll->event_count; i++) {
		struct watch *watch = epoll->events[i].data.ptr;

		if (watch != NULL)
			watch->ready(watch, epoll->events[i].events);
	}
	epoll->event_count = 0;
}

static uint64_t epoll_now(struct loop *loop)
{
	return clock_now();
}

static void epoll_wake(struct loop *loop)
{
	eventfd_write(epoll_of(loop)->wake_fd, 1);
}

static void epoll_destroy(struct loop *loop)
{
	struct epoll_loop *epoll = epoll_of(loop);

	fd_close(&epoll->epoll_fd);
	fd_close(&epoll->wake_fd);
	free(epoll);
}

static const struct loop_driver epoll_driver = {
	.now = epoll_now,
	.wait = epoll_sleep,
	.dispatch = epoll_dispatch,
	.wake = epoll_wake,
	.watch = epoll_watch,
	.unwatch = epoll_unwatch,
	.offload = blocking_pool_run,
	.destroy = epoll_destroy,
};

int epoll_loop_create(struct loop **loop)
{
	struct epoll_loop *epoll = allocate(sizeof(*epoll));

	loop_init(&epoll->loop, &epoll_driver);
	epoll->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	epoll->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	int err = epoll->epoll_fd < 0 || epoll->wake_fd < 0
			  ? -errno
			  : add_descriptor(epoll, epoll->wake_fd, EPOLLIN, NULL);

	if (err < 0) {
		loop_destroy(&epoll->loop);
		return err;
	}
	*loop = &epoll->loop;
	return 0;
}

int loop_create_embedded(struct loop **loop, struct error *error)
{
	int err = epoll_loop_create(loop);

	if (err < 0)
		return error_set(error, err, "cannot create an event loop: %s; check 'ulimit -n'",
				 strerror(-err));
	(*loop)->is_embedded = true;
	return 0;
}

int loop_fd(struct loop *loop)
{
	return epoll_of(loop)->epoll_fd;
}
