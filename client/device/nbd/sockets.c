#include "client/device/nbd/sockets.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/device/device.h"
#include "client/nbd/listener.h"
#include "client/nbd/socket.h"
#include "common/base/log.h"

#define RETRY_DELAY (100 * MILLISECOND)

enum {
	RECONNECT_TRIES = 100,
	RECONNECT_PAUSE_US = 50 * 1000,
};

enum slot_state {
	SLOT_UNREAD,    /* the kernel has the socket, and the listener does not have it yet */
	SLOT_SERVED,    /* both have it */
	SLOT_HUNG_UP,   /* waits to be replaced */
	SLOT_REPLACING, /* a new socket is being offered to the kernel */
	SLOT_STATE_COUNT
};

struct slot {
	enum slot_state state;
	struct nbd_sockets *sockets;
	int *fd;         /* in kdev */
	int listener_fd; /* while UNREAD: a duplicate, for the listener */
	struct watch hang_up;
};

struct nbd_sockets {
	struct kernel_device *kdev;
	struct nbd_netlink_device device;
	struct nbd_listener *listener;
	struct slot slots[VOLUME_QUEUES_MAX];
	struct timer retry;
	bool is_disconnected;

	/* One socket is replaced at a time. */
	struct blocking_call replacement;
	struct slot *replaced;
	int new_fd, new_listener_fd;
	bool is_slow;           /* its request has timed out although the server is there */
	uint64_t lengthened_at; /* when the time-out was last doubled */

	struct task *done; /* set once it is to end */
	bool is_handed_over;
};

static void enter(struct slot *slot, enum slot_state next)
{
	static const unsigned may_follow[SLOT_STATE_COUNT] = {
		[SLOT_UNREAD] = BIT(SLOT_SERVED) | BIT(SLOT_HUNG_UP),
		[SLOT_SERVED] = BIT(SLOT_HUNG_UP),
		[SLOT_HUNG_UP] = BIT(SLOT_REPLACING),
		[SLOT_REPLACING] = BIT(SLOT_UNREAD) | BIT(SLOT_HUNG_UP),
	};

	assert(may_follow[slot->state] & BIT(next));
	slot->state = next;
}

/* Giving sockets to the kernel. */

static int make_pair(int *ours, int *kernels)
{
	int fds[2] = {-1, -1};
	int err = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds) < 0 ? -errno : 0;

	*ours = fds[0];
	*kernels = fds[1];
	if (err == 0)
		nbd_socket_enlarge(*kernels);
	return err;
}

static int duplicate(int fd, int *copy)
{
	*copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	return *copy < 0 ? -errno : 0;
}

void nbd_sockets_close(struct kernel_device *kdev)
{
	while (kdev->socket_count > 0)
		fd_close(&kdev->socket_fds[--kdev->socket_count]);
}

int nbd_sockets_connect(struct kernel_device *kdev, const struct nbd_netlink_device *device)
{
	int kernels[VOLUME_QUEUES_MAX];
	unsigned count = 0;
	int err = 0;

	for (; err == 0 && count < kdev->connection_count; count++)
		err = make_pair(&kdev->socket_fds[count], &kernels[count]);
	kdev->socket_count = count;
	if (err == 0)
		err = nbd_netlink_connect(device, kernels, count);
	for (unsigned i = 0; i < count; i++)
		fd_close(&kernels[i]);
	if (err < 0)
		nbd_sockets_close(kdev);
	return err;
}

/* Fails with -EAGAIN if the kernel has not noticed yet that one of its sockets is dead. */
static int offer_socket(const struct nbd_netlink_device *device, int *fd, int *copy)
{
	int kernels;
	int err = make_pair(fd, &kernels);

	if (err == 0 && copy != NULL)
		err = duplicate(*fd, copy);
	if (err == 0)
		err = nbd_netlink_reconnect(device, kernels);
	fd_close(&kernels);
	if (err == 0 && poll(&(struct pollfd){.fd = *fd}, 1, 0) > 0)
		err = -EAGAIN;
	if (err < 0)
		fd_close(fd);
	if (err < 0 && copy != NULL)
		fd_close(copy);
	return err;
}

int nbd_sockets_reconnect(struct kernel_device *kdev, const struct nbd_netlink_device *device)
{
	for (int tries = 1; kdev->socket_count < kdev->connection_count;) {
		int err = offer_socket(device, &kdev->socket_fds[kdev->socket_count], NULL);

		if (err == 0) {
			kdev->socket_count++;
		} else if (err == -EAGAIN && tries++ < RECONNECT_TRIES) {
			usleep(RECONNECT_PAUSE_US);
		} else {
			nbd_sockets_close(kdev);
			return err;
		}
	}
	return 0;
}

/* Replacing a socket. */

/*
 * Requests that always need longer, as under a rate limit, would be sent again for ever. The
 * time-out starts short, since it is also how long I/O stalls after the client is killed.
 */
static void lengthen_timeout(struct nbd_sockets *sockets)
{
	uint64_t timeout =
		device_attribute(sockets->kdev->device, "queue/io_timeout") * MILLISECOND;

	/* Until then, the requests that time out were sent with the old one. */
	if (clock_now() - sockets->lengthened_at >= timeout &&
	    nbd_netlink_set_timeout(&sockets->device, max_u64(2 * timeout / SECOND, 1)) == 0)
		sockets->lengthened_at = clock_now();
}

/* Fails with -EINVAL if the device has been disconnected. */
static int replace(struct blocking_call *call, struct error *error)
{
	struct nbd_sockets *sockets = container_of(call, struct nbd_sockets, replacement);
	struct device device = sockets->kdev->device;
	struct nbd_netlink_device change = sockets->device;

	/* By now the index may belong to another program. */
	if (device.driver->inspect(device.index).mark != device_mark(&sockets->kdev->volume->id))
		return -EINVAL;

	if (sockets->is_slow)
		lengthen_timeout(sockets);
	change.dead_seconds = 0;
	return offer_socket(&change, &sockets->new_fd, &sockets->new_listener_fd);
}

static void review(struct nbd_sockets *sockets);

static void on_hang_up(struct watch *watch, unsigned events)
{
	struct slot *slot = container_of(watch, struct slot, hang_up);

	watch_stop(watch);
	fd_close(&slot->listener_fd);
	enter(slot, SLOT_HUNG_UP);
	review(slot->sockets);
}

static void watch_slot(struct slot *slot)
{
	slot->hang_up.ready = on_hang_up;
	watch_start(&slot->hang_up, slot->sockets->kdev->main_loop, *slot->fd, POLLRDHUP);
}

static void note_disconnect(struct nbd_sockets *sockets)
{
	sockets->is_disconnected = true;
	loop_post(sockets->kdev->main_loop, &sockets->kdev->ended);
}

static void on_replaced(struct blocking_call *call, int result, const struct error *error)
{
	struct nbd_sockets *sockets = container_of(call, struct nbd_sockets, replacement);
	struct slot *slot = sockets->replaced;

	enter(slot, result == 0 ? SLOT_UNREAD : SLOT_HUNG_UP);
	if (result == 0) {
		fd_close(slot->fd);
		*slot->fd = sockets->new_fd;
		slot->listener_fd = sockets->new_listener_fd;
		watch_slot(slot);
		if (!sockets->kdev->is_in_outage)
			log_limited(
				LOG_LEVEL_WARNING,
				"a request on %s has timed out, and is sent again; if this goes "
				"on, check the server's disk, or attach without --connections",
				device_path(sockets->kdev->device).text);
	} else if (result != -EINVAL) {
		if (result != -EAGAIN)
			log_limited(LOG_LEVEL_WARNING,
				    "cannot replace a socket of %s yet: %s; see dmesg",
				    device_path(sockets->kdev->device).text, strerror(-result));
		timer_start(&sockets->retry, sockets->kdev->main_loop, RETRY_DELAY);
	} else if (sockets->done == NULL) {
		note_disconnect(sockets);
	}
	review(sockets);
}

static void start_replacing(struct nbd_sockets *sockets, struct slot *slot)
{
	struct kernel_device *kdev = sockets->kdev;

	if (kdev->socket_count == 1) {
		note_disconnect(sockets);
		return;
	}
	enter(slot, SLOT_REPLACING);
	sockets->replaced = slot;
	sockets->is_slow = !kdev->is_in_outage;
	sockets->new_listener_fd = -1;
	blocking_call_start(&sockets->replacement, kdev->main_loop, replace, on_replaced);
}

/* Serving. */

/*
 * In an outage, each hung-up connection stays until its operations end. Leaving new sockets unread
 * bounds their number, and delays nothing that could finish.
 */
static void start_serving(struct nbd_sockets *sockets, struct slot *slot)
{
	if (nbd_listener_conn_count(sockets->listener) >= 2 * sockets->kdev->socket_count) {
		if (!timer_is_running(&sockets->retry))
			timer_start(&sockets->retry, sockets->kdev->main_loop, RETRY_DELAY);
		return;
	}
	enter(slot, SLOT_SERVED);
	nbd_listener_adopt(sockets->listener, slot->listener_fd,
			   &(struct nbd_negotiated){.is_kernel = true},
			   (unsigned)(slot - sockets->slots));
	slot->listener_fd = -1;
}

static void sockets_free(struct nbd_sockets *sockets)
{
	for (unsigned i = 0; i < sockets->kdev->socket_count; i++) {
		watch_stop(&sockets->slots[i].hang_up);
		fd_close(&sockets->slots[i].listener_fd);
	}
	timer_stop(&sockets->retry);
	free(sockets);
}

static void end(struct nbd_sockets *sockets)
{
	struct kernel_device *kdev = sockets->kdev;
	bool is_handed_over = sockets->is_handed_over;

	if (is_handed_over)
		nbd_listener_hand_over(sockets->listener, NULL, sockets->done);
	else
		nbd_listener_stop(sockets->listener, sockets->done);
	sockets_free(sockets);
	if (!is_handed_over)
		nbd_sockets_close(kdev);
}

static void review(struct nbd_sockets *sockets)
{
	if (sockets->done != NULL) {
		if (!sockets->replacement.is_running)
			end(sockets);
		return;
	}
	for (unsigned i = 0; i < sockets->kdev->socket_count; i++) {
		struct slot *slot = &sockets->slots[i];

		if (slot->state == SLOT_HUNG_UP && !sockets->is_disconnected &&
		    !sockets->replacement.is_running && !timer_is_running(&sockets->retry))
			start_replacing(sockets, slot);
	}
	for (unsigned i = 0; i < sockets->kdev->socket_count; i++)
		if (sockets->slots[i].state == SLOT_UNREAD)
			start_serving(sockets, &sockets->slots[i]);
}

static void on_retry(struct timer *timer)
{
	review(container_of(timer, struct nbd_sockets, retry));
}

int nbd_sockets_create(struct kernel_device *kdev, const struct nbd_netlink_device *device,
		       struct nbd_sockets **created)
{
	struct nbd_sockets *sockets = allocate(sizeof(*sockets));
	int err = 0;

	sockets->kdev = kdev;
	sockets->device = *device;
	sockets->retry.expired = on_retry;
	for (unsigned i = 0; i < kdev->socket_count; i++) {
		struct slot *slot = &sockets->slots[i];

		*slot = (struct slot){
			.sockets = sockets, .fd = &kdev->socket_fds[i], .listener_fd = -1};
		if (err == 0)
			err = duplicate(*slot->fd, &slot->listener_fd);
	}
	if (err < 0)
		sockets_free(sockets);
	else
		*created = sockets;
	return err;
}

void nbd_sockets_serve(struct nbd_sockets *sockets)
{
	sockets->listener =
		nbd_listener_start(sockets->kdev->main_loop, sockets->kdev->volume, NULL);
	for (unsigned i = 0; i < sockets->kdev->socket_count; i++)
		watch_slot(&sockets->slots[i]);
	review(sockets);
}

void nbd_sockets_stop(struct nbd_sockets *sockets, struct task *done)
{
	sockets->done = done;
	review(sockets);
}

void nbd_sockets_hand_over(struct nbd_sockets *sockets, struct task *done)
{
	sockets->is_handed_over = true;
	nbd_sockets_stop(sockets, done);
}
