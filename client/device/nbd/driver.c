/* /dev/nbdN: the kernel's NBD driver, served through socket pairs. */
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <linux/fs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/device/device.h"
#include "client/device/driver.h"
#include "client/device/nbd/netlink.h"
#include "client/nbd/conn.h"
#include "client/nbd/handshake.h"
#include "client/nbd/listener.h"
#include "common/base/log.h"

/*
 * An NBD disk outlives its connection, and keeps what was written to its queue's attributes in
 * sysfs. So we save them before a device is connected, and restore them once it is gone. The values
 * are kept in /run, since another process may do the restoring. These calls block, and log
 * failures.
 */

/* In this order, since the scheduler resets nr_requests, and any new limit resets read_ahead_kb. */
#define SAVED_ATTRIBUTES                                                                           \
	"{scheduler,iosched/*,nr_requests,max_sectors_kb,nomerges,rq_affinity,iostats,add_random," \
	"rotational,wbt_lat_usec,io_timeout,stable_writes,read_ahead_kb}"

struct value {
	char text[128];
};

static struct device_text saved_path(struct device device)
{
	return device_run_path(device, ".tuning");
}

static struct device_text queue_path(struct device device, const char *attribute)
{
	struct device_text path = device_sysfs_path(device, "queue/");

	text_append(path.text, sizeof(path.text), "%s", attribute);
	return path;
}

/* Empty if it cannot be read. Of a list such as "none [bfq]", returns the selected item. */
static struct value read_value(struct device device, const char *attribute)
{
	struct value raw = {""}, value;

	host_read_text(queue_path(device, attribute).text, raw.text, sizeof(raw.text));

	const char *bracket = strchr(raw.text, '[');
	const char *start = bracket != NULL ? bracket + 1 : raw.text;

	text_format(value.text, sizeof(value.text), "%.*s", (int)strcspn(start, "]"), start);
	return value;
}

/* Skips a write that would change nothing, since some writes freeze the queue. */
static void set_value(struct device device, const char *attribute, const char *value)
{
	struct device_text path = queue_path(device, attribute);
	int err = strcmp(read_value(device, attribute).text, value) == 0
			  ? 0
			  : host_write_text(path.text, value);

	if (err < 0)
		log_warning("cannot set %s to '%s': %s; check that /sys is writable", path.text,
			    value, strerror(-err));
}

static void write_values(struct device device, FILE *file)
{
	struct device_text directory = queue_path(device, "");
	char pattern[sizeof(directory) + sizeof(SAVED_ATTRIBUTES)];
	glob_t paths;

	text_format(pattern, sizeof(pattern), "%s" SAVED_ATTRIBUTES, directory.text);
	if (glob(pattern, GLOB_BRACE, NULL, &paths) != 0)
		return;
	for (size_t i = 0; i < paths.gl_pathc; i++) {
		const char *attribute = paths.gl_pathv[i] + strlen(directory.text);
		struct value value = read_value(device, attribute);

		if (value.text[0] != '\0')
			(void)fprintf(file, "%s %s\n", attribute, value.text);
	}
	globfree(&paths);
}

static void nbd_tuning_save(struct device device)
{
	FILE *file = fopen(saved_path(device).text, "we");

	if (file != NULL)
		write_values(device, file);
	if (file == NULL || fclose(file) != 0)
		log_warning(
			"cannot write %s (%s), so any tuning of %s will outlast a detach; check "
			"that /run has space",
			saved_path(device).text, strerror(errno), device_path(device).text);
}

/* Whether values were saved and have not been restored yet. */
static bool nbd_tuning_is_saved(struct device device)
{
	return access(saved_path(device).text, F_OK) == 0;
}

/* The kernel takes only a multiple of the granularity, as it does for each discard. */
static void lift_discard_limit(struct device device)
{
	uint64_t most = device_attribute(device, "queue/discard_max_hw_bytes");
	uint64_t granularity = device_attribute(device, "queue/discard_granularity");
	struct value value;

	if (device_attribute(device, "queue/discard_max_bytes") == most)
		return;
	text_format(value.text, sizeof(value.text), "%" PRIu64, round_down(most, granularity ?: 1));
	set_value(device, "discard_max_bytes", value.text);
}

/* A leftover "write through" would make the kernel drop the flushes of the device's next user. */
static void clear_overrides(struct device device)
{
	set_value(device, "write_cache", "write back");
	lift_discard_limit(device);
}

static void nbd_tuning_restore(struct device device)
{
	FILE *file = fopen(saved_path(device).text, "re");
	struct value attribute, value;

	if (file == NULL)
		return;
	clear_overrides(device);
	while (fscanf(file, "%127s %127[^\n]", attribute.text, value.text) == 2)
		set_value(device, attribute.text, value.text);
	(void)fclose(file);
	unlink(saved_path(device).text);
}

/* For a device that has just been connected: sets the attributes that the export decides. */
static void nbd_tuning_apply(struct device device, const struct volume *volume)
{
	clear_overrides(device);
	/* Linux 6.1 ignores the export's flag, and 6.12 never clears that of an earlier export. */
	set_value(device, "rotational", volume->is_rotational ? "1" : "0");
}

/* For a device whose requests can time out: limits each discard to 256 MiB. */
static void nbd_tuning_shorten_discards(struct device device)
{
	set_value(device, "discard_max_bytes", "268435456");
}

struct nbd_sockets;

/*
 * The socket pairs between an NBD device and our listener.
 *
 * With one socket, the kernel waits for a reply without limit. With several, it hangs up a socket
 * on which a request has waited 30 s, and sends the request again on another. So we replace each
 * socket that the kernel hangs up, and an outage stays a pause. The listener's fence keeps the
 * first copy of a write from landing after the second.
 */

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

static void nbd_sockets_close(struct kernel_device *kdev)
{
	while (kdev->socket_count > 0)
		fd_close(&kdev->socket_fds[--kdev->socket_count]);
}

static int nbd_sockets_connect(struct kernel_device *kdev, const struct nbd_netlink_device *device)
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

/* For a device whose client has died. */
static int nbd_sockets_reconnect(struct kernel_device *kdev,
				 const struct nbd_netlink_device *device)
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
 * Under a rate limit, every backlog would time out and be sent again. The time-out starts short,
 * since it is also how long I/O stalls after the client is killed. A request keeps the time-out
 * that it began with, so only later ones gain.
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

/* Blocks. Prepares to serve kdev->socket_fds. `device` is copied. */
static int nbd_sockets_create(struct kernel_device *kdev, const struct nbd_netlink_device *device,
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

/* Posts kdev->ended when the kernel disconnects the device. */
static void nbd_sockets_serve(struct nbd_sockets *sockets)
{
	sockets->listener =
		nbd_listener_start(sockets->kdev->main_loop, sockets->kdev->volume, NULL);
	for (unsigned i = 0; i < sockets->kdev->socket_count; i++)
		watch_slot(&sockets->slots[i]);
	review(sockets);
}

static void nbd_sockets_stop(struct nbd_sockets *sockets, struct task *done)
{
	sockets->done = done;
	review(sockets);
}

/* Both free `sockets`, and post `done`. A hand-over leaves kdev->socket_fds open. */
static void nbd_sockets_hand_over(struct nbd_sockets *sockets, struct task *done)
{
	sockets->is_handed_over = true;
	nbd_sockets_stop(sockets, done);
}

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
