#include "client/nbd/lobby.h"

#include <stdlib.h>
#include <string.h>

#include "client/nbd/handshake.h"
#include "common/base/log.h"

enum {
	GUESTS_MAX = 64,
	STEPS_PER_TURN = 32,
};

#define HANDSHAKE_TIMEOUT (60 * SECOND)
#define ACCEPT_RETRY_DELAY (100 * MILLISECOND)

/* A connection whose handshake is unfinished. */
struct guest {
	struct nbd_lobby *lobby;
	struct list node;
	int fd;
	struct watch watch;
	struct task task;
	struct timer deadline;
	struct nbd_handshake handshake;
	size_t sent_bytes;
};

/* Frees the guest, and gives its descriptor. */
static int guest_leave(struct guest *guest)
{
	int fd = guest->fd;

	watch_stop(&guest->watch);
	task_cancel(&guest->task);
	timer_stop(&guest->deadline);
	list_remove(&guest->node);
	guest->lobby->guest_count--;
	free(guest);
	return fd;
}

static void guest_dismiss(struct guest *guest, const char *complaint)
{
	int fd = guest_leave(guest);

	if (complaint != NULL)
		log_limited(LOG_LEVEL_WARNING, "dropped an NBD client in its handshake: %s",
			    complaint);
	shutdown(fd, SHUT_RDWR);
	fd_close(&fd);
}

static void guest_admit(struct guest *guest)
{
	struct nbd_lobby *lobby = guest->lobby;
	struct nbd_terms terms = guest->handshake.terms;

	lobby->admit(lobby, guest_leave(guest), &terms);
}

static int guest_send(struct guest *guest)
{
	struct nbd_handshake *handshake = &guest->handshake;
	ssize_t count = send(guest->fd, handshake->reply + guest->sent_bytes,
			     handshake->reply_bytes - guest->sent_bytes, MSG_NOSIGNAL);

	if (count < 0)
		return -errno;
	guest->sent_bytes += (size_t)count;
	if (guest->sent_bytes == handshake->reply_bytes)
		guest->sent_bytes = handshake->reply_bytes = 0;
	return 0;
}

/* Never reads past the handshake, so that early requests stay in the socket. */
static int guest_receive(struct guest *guest)
{
	uint8_t bytes[4096];
	size_t wanted = min_u64(nbd_handshake_wanted(&guest->handshake), sizeof(bytes));
	ssize_t count = recv(guest->fd, bytes, wanted, 0);

	if (count <= 0)
		return count < 0 ? -errno : -EPIPE;
	guest->handshake.is_full = guest->lobby->is_full(guest->lobby);
	nbd_handshake_feed(&guest->handshake, bytes, (size_t)count);
	return 0;
}

static bool guest_is_finished(const struct guest *guest)
{
	return guest->handshake.reply_bytes == 0 && nbd_handshake_wanted(&guest->handshake) == 0;
}

static void guest_advance(struct task *task)
{
	struct guest *guest = container_of(task, struct guest, task);
	int err = 0;

	for (int step = 0; step < STEPS_PER_TURN && err == 0 && !guest_is_finished(guest); step++)
		err = guest->handshake.reply_bytes > 0 ? guest_send(guest) : guest_receive(guest);

	if (err == -EAGAIN)
		return;
	if (err == 0 && !guest_is_finished(guest))
		loop_yield(guest->lobby->loop, task);
	else if (err == 0 && guest->handshake.state == NBD_HANDSHAKE_AGREED)
		guest_admit(guest);
	else
		guest_dismiss(guest, guest->handshake.complaint);
}

static void on_guest_ready(struct watch *watch, unsigned events)
{
	loop_defer(watch->loop, &container_of(watch, struct guest, watch)->task);
}

static void on_guest_late(struct timer *timer)
{
	guest_dismiss(container_of(timer, struct guest, deadline),
		      "it took over a minute; check that it speaks NBD");
}

static void welcome(struct nbd_lobby *lobby, int fd)
{
	struct guest *guest = allocate(sizeof(*guest));

	if (lobby->guest_count == GUESTS_MAX)
		guest_dismiss(list_first(&lobby->guests, struct guest, node),
			      "too many are unfinished; look for a program that connects and "
			      "stays silent");
	guest->lobby = lobby;
	guest->fd = fd;
	guest->watch.ready = on_guest_ready;
	guest->task.run = guest_advance;
	guest->deadline.expired = on_guest_late;
	nbd_handshake_start(&guest->handshake, lobby->volume);
	list_append(&lobby->guests, &guest->node);
	lobby->guest_count++;
	timer_start(&guest->deadline, lobby->loop, HANDSHAKE_TIMEOUT);
	watch_start(&guest->watch, lobby->loop, fd, POLLIN | POLLOUT);
}

static void accept_some(struct nbd_lobby *lobby)
{
	for (int step = 0; step < STEPS_PER_TURN; step++) {
		int fd = accept4(lobby->socket.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

		if (fd >= 0) {
			welcome(lobby, fd);
		} else if (errno == EAGAIN) {
			return;
		} else if (errno != ECONNABORTED) {
			log_limited(LOG_LEVEL_WARNING,
				    "cannot accept an NBD client: %s; check 'ulimit -n'",
				    strerror(errno));
			timer_start(&lobby->accept_timer, lobby->loop, ACCEPT_RETRY_DELAY);
			return;
		}
	}
	timer_start(&lobby->accept_timer, lobby->loop, 0);
}

static void on_socket_ready(struct watch *watch, unsigned events)
{
	accept_some(container_of(watch, struct nbd_lobby, watch));
}

static void on_accept_timer(struct timer *timer)
{
	accept_some(container_of(timer, struct nbd_lobby, accept_timer));
}

int nbd_lobby_open(struct nbd_lobby *lobby, const struct nbd_socket_settings *settings,
		   struct error *error)
{
	list_init(&lobby->guests);
	lobby->socket.fd = -1;
	lobby->watch.ready = on_socket_ready;
	lobby->accept_timer.expired = on_accept_timer;
	if (settings == NULL)
		return 0;

	int err = nbd_socket_open(&lobby->socket, settings, error);

	if (err == 0)
		watch_start(&lobby->watch, lobby->loop, lobby->socket.fd, POLLIN);
	return err;
}

void nbd_lobby_close(struct nbd_lobby *lobby)
{
	watch_stop(&lobby->watch);
	timer_stop(&lobby->accept_timer);
	unix_socket_close(&lobby->socket);
	list_for_each(guest, &lobby->guests, struct guest, node)
		guest_dismiss(guest, NULL);
}
