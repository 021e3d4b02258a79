#include "client/nbd/acceptor.h"

#include <stdlib.h>
#include <string.h>

#include "client/nbd/handshake.h"
#include "common/base/log.h"

enum {
	PENDING_CONNS_MAX = 64,
	STEPS_PER_TURN = 32,
};

#define HANDSHAKE_TIMEOUT (60 * SECOND)

/* A connection whose handshake is unfinished. */
struct pending_conn {
	struct nbd_acceptor *acceptor;
	struct list node;
	int fd;
	struct watch watch;
	struct task task;
	struct timer deadline;
	struct nbd_handshake handshake;
	size_t sent_bytes;
};

/* Returns the descriptor, which stays open. */
static int pending_free(struct pending_conn *pending)
{
	int fd = pending->fd;

	watch_stop(&pending->watch);
	task_cancel(&pending->task);
	timer_stop(&pending->deadline);
	list_remove(&pending->node);
	pending->acceptor->pending_count--;
	free(pending);
	return fd;
}

static void pending_drop(struct pending_conn *pending, const char *failure)
{
	int fd = pending_free(pending);

	if (failure != NULL)
		log_limited(LOG_LEVEL_WARNING, "dropped an NBD client in its handshake: %s",
			    failure);
	shutdown(fd, SHUT_RDWR);
	fd_close(&fd);
}

static void pending_admit(struct pending_conn *pending)
{
	struct nbd_acceptor *acceptor = pending->acceptor;
	struct nbd_negotiated negotiated = pending->handshake.negotiated;

	acceptor->admit(acceptor, pending_free(pending), &negotiated);
}

static int pending_send(struct pending_conn *pending)
{
	struct nbd_handshake *handshake = &pending->handshake;
	ssize_t count = send(pending->fd, handshake->reply + pending->sent_bytes,
			     handshake->reply_bytes - pending->sent_bytes, MSG_NOSIGNAL);

	if (count < 0)
		return -errno;
	pending->sent_bytes += (size_t)count;
	if (pending->sent_bytes == handshake->reply_bytes)
		pending->sent_bytes = handshake->reply_bytes = 0;
	return 0;
}

/* Never reads past the handshake, so that early requests stay in the socket. */
static int pending_receive(struct pending_conn *pending)
{
	uint8_t bytes[4096];
	size_t wanted = min_u64(nbd_handshake_wanted(&pending->handshake), sizeof(bytes));
	ssize_t count = recv(pending->fd, bytes, wanted, 0);

	if (count <= 0)
		return count < 0 ? -errno : -EPIPE;
	pending->handshake.is_full = pending->acceptor->is_full(pending->acceptor);
	nbd_handshake_feed(&pending->handshake, bytes, (size_t)count);
	return 0;
}

static bool pending_is_finished(const struct pending_conn *pending)
{
	return pending->handshake.reply_bytes == 0 &&
	       nbd_handshake_wanted(&pending->handshake) == 0;
}

static void pending_advance(struct task *task)
{
	struct pending_conn *pending = container_of(task, struct pending_conn, task);
	int err = 0;

	for (int step = 0; step < STEPS_PER_TURN && err == 0 && !pending_is_finished(pending);
	     step++)
		err = pending->handshake.reply_bytes > 0 ? pending_send(pending)
							 : pending_receive(pending);

	if (err == -EAGAIN)
		return;
	if (err == 0 && !pending_is_finished(pending))
		loop_yield(pending->acceptor->loop, task);
	else if (err == 0 && pending->handshake.state == NBD_HANDSHAKE_AGREED)
		pending_admit(pending);
	else
		pending_drop(pending, pending->handshake.failure);
}

static void on_pending_ready(struct watch *watch, unsigned events)
{
	loop_defer(watch->loop, &container_of(watch, struct pending_conn, watch)->task);
}

static void on_handshake_timeout(struct timer *timer)
{
	pending_drop(container_of(timer, struct pending_conn, deadline),
		     "it took over a minute; check that it speaks NBD");
}

static void on_accepted(struct accept_watch *watch, int fd, const struct sockaddr_storage *peer)
{
	struct nbd_acceptor *acceptor = container_of(watch, struct nbd_acceptor, watch);
	struct pending_conn *pending = allocate(sizeof(*pending));

	if (acceptor->pending_count == PENDING_CONNS_MAX)
		pending_drop(
			list_first(&acceptor->pending_conns, struct pending_conn, node),
			"too many handshakes are unfinished; look for a program that connects and "
			"stays silent");
	pending->acceptor = acceptor;
	pending->fd = fd;
	pending->watch.ready = on_pending_ready;
	pending->task.run = pending_advance;
	pending->deadline.expired = on_handshake_timeout;
	nbd_handshake_start(&pending->handshake, acceptor->volume);
	list_append(&acceptor->pending_conns, &pending->node);
	acceptor->pending_count++;
	timer_start(&pending->deadline, acceptor->loop, HANDSHAKE_TIMEOUT);
	watch_start(&pending->watch, acceptor->loop, fd, POLLIN | POLLOUT);
}

void nbd_acceptor_open(struct nbd_acceptor *acceptor, const struct unix_socket *listening)
{
	list_init(&acceptor->pending_conns);
	acceptor->socket.fd = -1;
	acceptor->watch = (struct accept_watch){.accepted = on_accepted, .what = "an NBD client"};
	if (listening == NULL)
		return;
	acceptor->socket = *listening;
	accept_watch_start(&acceptor->watch, acceptor->loop, acceptor->socket.fd);
}

void nbd_acceptor_give_up_socket(struct nbd_acceptor *acceptor)
{
	accept_watch_stop(&acceptor->watch);
	acceptor->socket.fd = -1;
}

bool nbd_acceptor_is_idle(const struct nbd_acceptor *acceptor)
{
	return acceptor->pending_count == 0;
}

void nbd_acceptor_close(struct nbd_acceptor *acceptor)
{
	accept_watch_stop(&acceptor->watch);
	unix_socket_close(&acceptor->socket);
	list_for_each(pending, &acceptor->pending_conns, struct pending_conn, node)
		pending_drop(pending, NULL);
}
