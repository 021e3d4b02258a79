/* /dev/nbdN: gives one end of a socket pair to the kernel, and the other to a listener. */
#include <fcntl.h>
#include <inttypes.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "client/device/device.h"
#include "client/device/nbd/netlink.h"
#include "client/device/nbd/tuning.h"
#include "client/nbd/handshake.h"
#include "client/nbd/listener.h"
#include "client/nbd/socket.h"
#include "common/base/log.h"

#define BACKEND_PREFIX "rdma-nbd:"

enum {
	DEAD_SECONDS_MIN = 60,
	DEAD_SECONDS_MAX = 1000 * 1000 * 1000,
	RECONNECT_TRIES = 100,
	RECONNECT_PAUSE_US = 50 * 1000,
};

/* Our end of the pair is kdev->handover_fd. The listener gets a duplicate. */
struct nbd_device {
	struct kernel_device *kdev;
	char backend[32];
	int listener_fd;
	struct nbd_listener *listener;
	struct watch hang_up;
};

static int probe(struct error *error)
{
	if (nbd_netlink_probe() == 0)
		return 0;
	return error_set(error, -ENODEV,
			 "this kernel has no NBD driver loaded; run 'modprobe nbd' on the host, or "
			 "use --frontend ublk");
}

static struct device_info inspect(unsigned index)
{
	struct device device = {&nbd_driver, index};
	struct device_info info = {.queue_count = 1};
	char text[64];

	info.is_attached = access(device_sysfs_path(device, "pid").text, F_OK) == 0;
	if (host_read_text(device_sysfs_path(device, "backend").text, text, sizeof(text)) == 0 &&
	    strncmp(text, BACKEND_PREFIX, strlen(BACKEND_PREFIX)) == 0)
		info.mark = strtoull(text + strlen(BACKEND_PREFIX), NULL, 16);
	return info;
}

static int refused(struct error *error, int err, const char *action, unsigned index)
{
	if (err == -EBUSY)
		return error_set(error, err, "/dev/nbd%u is in use; pick another device", index);
	return error_set(error, err, "the kernel refuses to %s /dev/nbd%u: %s; see dmesg", action,
			 index, strerror(-err));
}

static int remove_device(unsigned index, struct error *error)
{
	int err = nbd_netlink_disconnect(index);

	return err < 0 ? refused(error, err, "disconnect", index) : 0;
}

/* The kernel drops the partitions of a disconnected disk when that is next opened. */
static void clear_partitions_and_read_only(struct device device)
{
	int is_read_only = 0;

	if (!device_has_partitions(device) && device_attribute(device, "ro") == 0)
		return;

	int fd = open(device_path(device).text, O_RDONLY | O_CLOEXEC);

	if (fd < 0 || ioctl(fd, BLKROSET, &is_read_only) < 0)
		log_warning("cannot clear %s for its next use: %s; run 'blockdev --setrw' on it",
			    device_path(device).text, strerror(errno));
	fd_close(&fd);
}

/* The disk outlives a disconnect, with its partitions, its tuning and any 'blockdev --setro'. */
static void reset(unsigned index)
{
	struct device device = {&nbd_driver, index};

	if (inspect(index).is_attached)
		return;
	clear_partitions_and_read_only(device);
	nbd_tuning_restore(device);
}

static struct nbd_netlink_device describe(const struct nbd_device *state, uint64_t size)
{
	const struct kernel_device *kdev = state->kdev;

	return (struct nbd_netlink_device){
		.index = kdev->device.index,
		.backend = state->backend,
		.size = round_down(size, kdev->sector_bytes),
		.block_bytes = kdev->sector_bytes,
		.flags = nbd_transmission_flags(kdev->volume, &(struct nbd_negotiated){0}),
		.dead_seconds = min_u64(max_u64(kdev->timeout / SECOND, DEAD_SECONDS_MIN),
					DEAD_SECONDS_MAX),
	};
}

/* -EAGAIN: the kernel has yet to notice that the previous socket is dead. */
static int offer_socket(struct nbd_device *state)
{
	struct kernel_device *kdev = state->kdev;
	struct nbd_netlink_device device = describe(state, kdev->volume->size);
	int fds[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds) < 0)
		return -errno;
	nbd_socket_enlarge(fds[1]);

	int err = kdev->is_taken_back ? nbd_netlink_reconnect(&device, fds[1])
				      : nbd_netlink_connect(&device, fds[1]);

	fd_close(&fds[1]);
	if (err == 0 && poll(&(struct pollfd){.fd = fds[0]}, 1, 0) > 0)
		err = -EAGAIN;
	if (err < 0)
		fd_close(&fds[0]);
	kdev->handover_fd = fds[0];
	return err;
}

/* An older kernel ignores the mark, and the device could then never be told from another's. */
static int check_mark(struct kernel_device *kdev, struct error *error)
{
	if (inspect(kdev->device.index).mark != 0)
		return 0;
	nbd_netlink_disconnect(kdev->device.index);
	fd_close(&kdev->handover_fd);
	return error_set(error, -EOPNOTSUPP,
			 "this kernel cannot label an NBD device; use Linux 5.14 or later, or "
			 "'serve' with nbd-client");
}

/* A device that was still open when it was detached could not be reset then. */
static void prepare_disk(struct device device)
{
	if (nbd_tuning_is_saved(device))
		reset(device.index);
	nbd_tuning_save(device);
}

/* The kernel creates a disk that does not exist yet only when it is connected. */
static void tune_disk(const struct kernel_device *kdev, bool did_exist)
{
	if (!did_exist)
		nbd_tuning_save(kdev->device);
	nbd_tuning_apply(kdev->device, kdev->volume);
}

static int bind_device(struct kernel_device *kdev, struct error *error)
{
	struct nbd_device *state = allocate(sizeof(*state));
	bool did_exist = access(device_sysfs_path(kdev->device, "").text, F_OK) == 0;

	if (did_exist && !kdev->is_taken_back)
		prepare_disk(kdev->device);
	state->kdev = kdev;
	text_format(state->backend, sizeof(state->backend), BACKEND_PREFIX "%016" PRIx64,
		    device_mark(&kdev->volume->id));

	int err = kdev->handover_fd >= 0 ? 0 : offer_socket(state);

	for (int tries = 1; err == -EAGAIN && tries < RECONNECT_TRIES; tries++) {
		usleep(RECONNECT_PAUSE_US);
		err = offer_socket(state);
	}
	if (err == 0 && !kdev->is_taken_back && check_mark(kdev, error) < 0) {
		free(state);
		return -EOPNOTSUPP;
	}
	if (err == 0) {
		state->listener_fd = fcntl(kdev->handover_fd, F_DUPFD_CLOEXEC, 0);
		err = state->listener_fd < 0 ? -errno : 0;
	}
	if (err < 0) {
		free(state);
		return refused(error, err, "connect", kdev->device.index);
	}
	if (!kdev->is_taken_back)
		tune_disk(kdev, did_exist);
	kdev->state = state;
	return 0;
}

static int grow(struct kernel_device *kdev, uint64_t size, struct error *error)
{
	struct nbd_netlink_device device = describe(kdev->state, size);
	int err = nbd_netlink_resize(&device);

	return err < 0 ? refused(error, err, "resize", device.index) : 0;
}

static int update_timeout(struct kernel_device *kdev, struct error *error)
{
	struct nbd_netlink_device device = describe(kdev->state, kdev->volume->size);
	int err = nbd_netlink_set_dead_timeout(&device);

	return err < 0 ? refused(error, err, "change the time-out of", device.index) : 0;
}

static void on_hang_up(struct watch *watch, unsigned events)
{
	struct kernel_device *kdev = container_of(watch, struct nbd_device, hang_up)->kdev;

	watch_stop(watch);
	loop_post(kdev->main_loop, &kdev->ended);
}

static void serve(struct kernel_device *kdev)
{
	struct nbd_device *state = kdev->state;

	state->listener = nbd_listener_start(kdev->main_loop, kdev->volume, NULL);
	nbd_listener_adopt(state->listener, state->listener_fd);
	state->hang_up.ready = on_hang_up;
	watch_start(&state->hang_up, kdev->main_loop, kdev->handover_fd, POLLRDHUP);
}

static struct nbd_listener *nbd_device_free(struct kernel_device *kdev)
{
	struct nbd_device *state = kdev->state;
	struct nbd_listener *listener = state->listener;

	watch_stop(&state->hang_up);
	free(state);
	kdev->state = NULL;
	return listener;
}

static void release(struct kernel_device *kdev, struct task *done)
{
	nbd_listener_stop(nbd_device_free(kdev), done);
	fd_close(&kdev->handover_fd);
}

/* The socket stays open: the kernel would take 30 s to resend what was sent on a closed one. */
static void suspend(struct kernel_device *kdev, struct task *done)
{
	nbd_listener_hand_over(nbd_device_free(kdev), done);
}

const struct block_driver nbd_driver = {
	.node_prefix = "nbd",
	.module = "nbd",
	.pool_bytes = 8 * MIB,
	.probe = probe,
	.inspect = inspect,
	.remove = remove_device,
	.reset = reset,
	.bind = bind_device,
	.grow = grow,
	.update_timeout = update_timeout,
	.serve = serve,
	.release = release,
	.suspend = suspend,
};
