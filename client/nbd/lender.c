#include "client/nbd/lender.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define COLLECT_DELAY_MIN MILLISECOND
#define COLLECT_DELAY_MAX SECOND

enum {
	LENT_BYTES_MIN = 256 * 1024, /* below this, the further system calls eat up the gain */
	PIPE_BYTES = 1024 * 1024,
};

struct nbd_lender {
	struct nbd_pool *pool;
	struct list node;         /* in the pool's `lenders` */
	int socket_fd;            /* a duplicate, since it may outlive the connection */
	int pipe_fds[2], null_fd; /* the pipe is empty between calls */
	uint64_t sent_bytes;
	struct list loans; /* buffers, oldest first */
	struct timer timer;
	uint64_t delay;
	bool is_released, has_failed;
};

static void lender_free(struct nbd_lender *lender)
{
	timer_stop(&lender->timer);
	list_remove(&lender->node);
	fd_close(&lender->socket_fd);
	fd_close(&lender->pipe_fds[0]);
	fd_close(&lender->pipe_fds[1]);
	fd_close(&lender->null_fd);
	free(lender);
}

/*
 * The memory of all packets that the peer has not read to their end, so never less than their
 * payload. The kernel keeps 1 counted for a moment while it frees the last.
 */
static uint64_t unread_bytes_max(const struct nbd_lender *lender)
{
	int bytes;

	if (ioctl(lender->socket_fd, SIOCOUTQ, &bytes) < 0)
		return UINT64_MAX;
	return bytes > 1 ? (uint64_t)bytes : 0;
}

void nbd_lender_collect(struct nbd_lender *lender)
{
	if (list_is_empty(&lender->loans))
		return;

	uint64_t unread = unread_bytes_max(lender);

	list_for_each(buf, &lender->loans, struct nbd_buf, loan_node) {
		if (unread > lender->sent_bytes - buf->loan_end)
			return;
		list_remove(&buf->loan_node);
		nbd_pool_give_back(lender->pool, buf);
		lender->delay = COLLECT_DELAY_MIN;
	}
	timer_stop(&lender->timer);
}

/* The socket could tell of the peer's reads, but only by waking us for every packet. */
static void on_timer(struct timer *timer)
{
	struct nbd_lender *lender = container_of(timer, struct nbd_lender, timer);

	lender->delay = min_u64(2 * lender->delay, COLLECT_DELAY_MAX);
	nbd_lender_collect(lender);
	if (!list_is_empty(&lender->loans))
		timer_start(timer, lender->pool->queue->loop, lender->delay);
	else if (lender->is_released)
		lender_free(lender);
}

struct nbd_lender *nbd_lender_create(struct nbd_pool *pool, int fd)
{
	struct nbd_lender *lender = allocate(sizeof(*lender));

	*lender = (struct nbd_lender){
		.pool = pool,
		.socket_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0),
		.pipe_fds = {-1, -1},
		.null_fd = open("/dev/null", O_WRONLY | O_CLOEXEC),
		.timer.expired = on_timer,
		.delay = COLLECT_DELAY_MIN,
	};
	list_init(&lender->loans);
	list_append(&pool->lenders, &lender->node);
	/* splice() has no flag that keeps it from waiting for a socket. */
	if (lender->socket_fd >= 0 && lender->null_fd >= 0 && fcntl(fd, F_SETFL, O_NONBLOCK) == 0 &&
	    pipe2(lender->pipe_fds, O_NONBLOCK | O_CLOEXEC) == 0 &&
	    fcntl(lender->pipe_fds[0], F_SETPIPE_SZ, PIPE_BYTES) >= 0)
		return lender;
	lender_free(lender);
	return NULL;
}

void nbd_lender_release(struct nbd_lender *lender)
{
	lender->is_released = true;
	if (list_is_empty(&lender->loans))
		lender_free(lender);
}

void nbd_lenders_abandon(struct nbd_pool *pool)
{
	list_for_each(lender, &pool->lenders, struct nbd_lender, node) {
		assert(lender->is_released);
		lender_free(lender);
	}
}

/* A socket that the kernel has given up keeps its loans until its device is disconnected. */
bool nbd_lender_wants(const struct nbd_lender *lender, const struct nbd_buf *buf, size_t size)
{
	return size >= LENT_BYTES_MIN && !lender->has_failed &&
	       nbd_pool_can_spare(lender->pool, buf);
}

/* Moves what it can of the pipe's `size` bytes. If that is not all, errno says why. */
static size_t empty_pipe_into(const struct nbd_lender *lender, int fd, size_t size)
{
	size_t moved = 0;

	for (ssize_t count = 1; moved < size && count > 0;) {
		errno = EIO;
		count = splice(lender->pipe_fds[0], NULL, fd, NULL, size - moved, 0);
		moved += count > 0 ? (size_t)count : 0;
	}
	return moved;
}

size_t nbd_lender_send(struct nbd_lender *lender, const struct iovec *part, bool *is_full)
{
	ssize_t piped = vmsplice(lender->pipe_fds[1], part, 1, SPLICE_F_NONBLOCK);

	*is_full = false;
	if (piped <= 0) {
		lender->has_failed = true;
		return 0;
	}

	size_t sent = empty_pipe_into(lender, lender->socket_fd, (size_t)piped);
	size_t left = (size_t)piped - sent;

	/* The rest leaves the pipe, since its buffer may be reclaimed before the next call. */
	if (left > 0) {
		*is_full = errno == EAGAIN;
		lender->has_failed =
			!*is_full || empty_pipe_into(lender, lender->null_fd, left) < left;
	}
	return sent;
}

void nbd_lender_note_sent(struct nbd_lender *lender, size_t size)
{
	lender->sent_bytes += size;
}

void nbd_lender_keep(struct nbd_lender *lender, struct nbd_buf *buf)
{
	buf->loan_end = lender->sent_bytes;
	list_append(&lender->loans, &buf->loan_node);
	if (!timer_is_running(&lender->timer))
		timer_start(&lender->timer, lender->pool->queue->loop, lender->delay);
}
