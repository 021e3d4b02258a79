/* /dev/nbdN: the kernel's NBD driver, served through socket pairs. */
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "client/device/device.h"
#include "client/device/nbd/netlink.h"
#include "client/device/nbd/sockets.h"
#include "client/device/nbd/tuning.h"
#include "client/nbd/handshake.h"
#include "common/base/log.h"

#define BACKEND_PREFIX "rdma-nbd:"

enum {
	DEAD_SECONDS_MIN = 60,
	DEAD_SECONDS_MAX = 1000 * 1000 * 1000,
};

/* Requests take space by their size, and wait in the socket while there is none. */
static size_t pool_bytes(unsigned queue_count, unsigned queue_depth)
{
	return 8 * MIB;
}

static int probe(struct error *error)
{
	if (nbd_netlink_probe() == 0)
		return 0;
	return error_set(error, -ENODEV,
			 "this kernel has no NBD driver loaded; run 'modprobe nbd' on the host, or "
			 "use --frontend ublk");
}

/* The kernel has a queue for each socket. */
static unsigned count_queues(struct device device)
{
	glob_t queues;

	if (glob(device_sysfs_path(device, "mq/*").text, GLOB_NOSORT, NULL, &queues) != 0)
		return 1;

	unsigned count = (unsigned)min_u64(queues.gl_pathc, VOLUME_QUEUES_MAX);

	globfree(&queues);
	return count;
}

static struct device_info inspect(unsigned index)
{
	struct device device = {&nbd_driver, index};
	struct device_info info = {.queue_count = count_queues(device)};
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

static struct nbd_netlink_device describe(const struct kernel_device *kdev, uint64_t size)
{
	struct nbd_netlink_device device = {
		.index = kdev->device.index,
		.size = round_down(size, kdev->sector_bytes),
		.block_bytes = kdev->sector_bytes,
		.flags = nbd_transmission_flags(kdev->volume, &(struct nbd_negotiated){0}),
		.dead_seconds = min_u64(max_u64(kdev->timeout / SECOND, DEAD_SECONDS_MIN),
					DEAD_SECONDS_MAX),
	};

	text_format(device.backend, sizeof(device.backend), BACKEND_PREFIX "%016" PRIx64,
		    device_mark(&kdev->volume->id));
	return device;
}

/* An older kernel ignores the mark, and the device could then never be told from another's. */
static int check_mark(struct kernel_device *kdev, struct error *error)
{
	if (inspect(kdev->device.index).mark != 0)
		return 0;
	nbd_netlink_disconnect(kdev->device.index);
	nbd_sockets_close(kdev);
	return error_set(error, -EOPNOTSUPP,
			 "this kernel cannot label an NBD device; use Linux 5.14 or later, or "
			 "'serve' with nbd-client");
}

static int connect_new(struct kernel_device *kdev, const struct nbd_netlink_device *description,
		       struct error *error)
{
	struct device device = kdev->device;
	bool has_disk = access(device_sysfs_path(device, "").text, F_OK) == 0;

	/* A device that was still open when it was detached could not be reset then. */
	if (has_disk && nbd_tuning_is_saved(device))
		reset(device.index);
	if (has_disk)
		nbd_tuning_save(device);

	int err = nbd_sockets_connect(kdev, description);

	if (err < 0)
		return refused(error, err, "connect", device.index);
	/* The connect has created the disk. */
	if (!has_disk)
		nbd_tuning_save(device);
	nbd_tuning_apply(device, kdev->volume);
	if (kdev->connection_count > 1 && !kdev->volume->is_read_only)
		nbd_tuning_shorten_discards(device);
	return check_mark(kdev, error);
}

static int bind_device(struct kernel_device *kdev, struct error *error)
{
	struct nbd_netlink_device device = describe(kdev, kdev->volume->size);
	struct nbd_sockets *sockets = NULL;
	int err = kdev->is_taken_back ? 0 : connect_new(kdev, &device, error);

	if (err < 0)
		return err;
	if (kdev->socket_count == 0)
		err = nbd_sockets_reconnect(kdev, &device);
	if (err == 0)
		err = nbd_sockets_create(kdev, &device, &sockets);
	kdev->state = sockets;
	return err < 0 ? refused(error, err, "connect", device.index) : 0;
}

static int grow(struct kernel_device *kdev, uint64_t size, struct error *error)
{
	struct nbd_netlink_device device = describe(kdev, size);
	int err = nbd_netlink_resize(&device);

	return err < 0 ? refused(error, err, "resize", device.index) : 0;
}

static int update_timeout(struct kernel_device *kdev, struct error *error)
{
	struct nbd_netlink_device device = describe(kdev, kdev->volume->size);
	int err = nbd_netlink_set_dead_timeout(&device);

	return err < 0 ? refused(error, err, "change the time-out of", device.index) : 0;
}

static void serve(struct kernel_device *kdev)
{
	nbd_sockets_serve(kdev->state);
}

static void release(struct kernel_device *kdev, struct task *done)
{
	nbd_sockets_stop(kdev->state, done);
	kdev->state = NULL;
}

/* The sockets stay open: the kernel would take 30 s to resend what was sent on a closed one. */
static void suspend(struct kernel_device *kdev, struct task *done)
{
	nbd_sockets_hand_over(kdev->state, done);
	kdev->state = NULL;
}

const struct block_driver nbd_driver = {
	.node_prefix = "nbd",
	.module = "nbd",
	.pool_bytes = pool_bytes,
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
