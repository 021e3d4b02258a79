#include "common/loop/accept.h"

#include <string.h>

#include "common/base/log.h"

#define BACK_OFF_TIME (100 * MILLISECOND)

enum {
	ACCEPTS_PER_TURN = 16
};

/* Connections left in the backlog raise no further event, so the timer comes back for them. */
static void accept_some(struct accept_watch *watch)
{
	struct loop *loop = watch->socket.loop;

	for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
		struct sockaddr_storage peer = {0};
		socklen_t size = sizeof(peer);
		int fd = accept4(watch->socket.fd, (struct sockaddr *)&peer, &size,
				 SOCK_NONBLOCK | SOCK_CLOEXEC);
		int err = fd < 0 ? -errno : 0;

		if (err == -EAGAIN)
			return;
		if (err < 0 && err != -ECONNABORTED) {
			log_limited(LOG_LEVEL_WARNING,
				    "cannot accept %s: %s; check 'ulimit -n' and free memory",
				    watch->what, strerror(-err));
			timer_start(&watch->resume, loop, BACK_OFF_TIME);
			return;
		}
		if (err == 0)
			watch->accepted(watch, fd, &peer);
		if (watch->socket.loop == NULL) /* the callback has stopped the watch */
			return;
	}
	timer_start(&watch->resume, loop, 0);
}

static void on_socket_ready(struct watch *socket, unsigned events)
{
	accept_some(container_of(socket, struct accept_watch, socket));
}

static void on_resume(struct timer *timer)
{
	accept_some(container_of(timer, struct accept_watch, resume));
}

void accept_watch_start(struct accept_watch *watch, struct loop *loop, int listening_fd)
{
	watch->socket.ready = on_socket_ready;
	watch->resume.expired = on_resume;
	watch_start(&watch->socket, loop, listening_fd, POLLIN);
}

void accept_watch_stop(struct accept_watch *watch)
{
	timer_stop(&watch->resume);
	watch_stop(&watch->socket);
}
