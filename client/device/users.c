#include "client/device/users.h"

#include <ctype.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <linux/dm-ioctl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/base/host.h"
#include "common/base/log.h"

#define HOLDERS "{.,*p[0-9]*}/holders/*"
#define USER_TIMEOUT SECOND
#define UDEV_NOTICE_TIME (3 * SECOND)
#define UDEV_TIMEOUT (60 * SECOND)

enum {
	USER_PAUSE_US = 100 * 1000
};

static bool is_part_of(const char *path, const char *node)
{
	size_t length = strlen(node);

	return strncmp(path, node, length) == 0 &&
	       (path[length] == '\0' ||
		(path[length] == 'p' && isdigit((unsigned char)path[length + 1])));
}

static bool is_mount_of(const struct mount_entry *mount, const void *node)
{
	return is_part_of(mount->source, node);
}

static bool find_mount(const char *node, struct error *error)
{
	struct mount_entry mount;

	if (!mount_find(is_mount_of, node, &mount))
		return false;
	error_set(error, -EBUSY, "%s is mounted on %s", mount.source, mount.directory);
	return true;
}

/* Device-mapper and md. */
static bool find_holder(struct device device, struct error *error)
{
	glob_t holders;

	if (glob(device_sysfs_path(device, HOLDERS).text, GLOB_BRACE, NULL, &holders) != 0)
		return false;
	error_set(error, -EBUSY, "%s is held by /dev/%s", device_path(device).text,
		  strrchr(holders.gl_pathv[0], '/') + 1);
	globfree(&holders);
	return true;
}

/* A loop device does not open its backing device exclusively. */
static bool find_loop(const char *node, struct error *error)
{
	char backing[64];
	bool is_found = false;
	glob_t loops;

	if (glob("/sys/block/loop*/loop/backing_file", GLOB_NOSORT, NULL, &loops) != 0)
		return false;
	for (size_t i = 0; i < loops.gl_pathc && !is_found; i++) {
		const char *name = loops.gl_pathv[i] + strlen("/sys/block/");

		is_found = host_read_text(loops.gl_pathv[i], backing, sizeof(backing)) == 0 &&
			   is_part_of(backing, node);
		if (is_found)
			error_set(error, -EBUSY, "%s is held by /dev/%.*s", backing,
				  (int)strcspn(name, "/"), name);
	}
	globfree(&loops);
	return is_found;
}

/* Names the descriptor's process in `error`, and returns whether that name matches the pattern. */
static bool name_process(const char *descriptor_path, const char *node, const char *pattern,
			 struct error *error)
{
	long process = strtol(descriptor_path + strlen("/proc/"), NULL, 10);
	char path[64], name[32] = "";

	text_format(path, sizeof(path), "/proc/%ld/comm", process);
	host_read_text(path, name, sizeof(name));
	error_set(error, -EBUSY, "%s is open in process %ld (%s)", node, process, name);
	return fnmatch(pattern, name, FNM_EXTMATCH) == 0;
}

static bool find_process(const char *node, const char *pattern, struct error *error)
{
	bool is_found = false;
	glob_t descriptors;

	if (glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, NULL, &descriptors) != 0)
		return false;
	for (size_t i = 0; i < descriptors.gl_pathc && !is_found; i++) {
		char target[64] = "";

		is_found = readlink(descriptors.gl_pathv[i], target, sizeof(target) - 1) > 0 &&
			   is_part_of(target, node) &&
			   name_process(descriptors.gl_pathv[i], target, pattern, error);
	}
	globfree(&descriptors);
	return is_found;
}

/* A udev worker keeps the disk open throughout an event, even while it runs other programs. */
static bool device_is_open_in_udev(struct device device)
{
	struct error ignored;

	return find_process(device_path(device).text, "@(?udev-worker?|systemd-udevd|udevd)",
			    &ignored);
}

bool device_wait_for_user(struct device device, struct user_wait *wait)
{
	uint64_t now = clock_now();

	if (wait->start == 0)
		wait->start = now;
	if (now == wait->start || device_is_open_in_udev(device))
		wait->last_udev_time = now;
	if (now - wait->last_udev_time > USER_TIMEOUT || now - wait->start > UDEV_TIMEOUT)
		return false;
	if (now - wait->start > UDEV_NOTICE_TIME && !wait->is_logged) {
		log_info("waiting for udev to finish with %s", device_path(device).text);
		wait->is_logged = true;
	}
	usleep(USER_PAUSE_US);
	return true;
}

bool device_find_user(struct device device, struct error *user)
{
	struct device_text node = device_path(device);

	return find_mount(node.text, user) || find_holder(device, user) ||
	       find_loop(node.text, user) || find_process(node.text, "*", user);
}

static bool is_still_attached(struct device device, uint64_t mark)
{
	struct device_info info = device.driver->inspect(device.index);

	return info.is_attached && info.mark == mark;
}

void device_await_removal(struct device device, uint64_t mark)
{
	struct user_wait wait = {0};
	struct error user;

	while (is_still_attached(device, mark)) {
		if (device_wait_for_user(device, &wait))
			continue;
		if (device_find_user(device, &user))
			log_warning("%s, so its number stays taken; release it", user.text);
		return;
	}
}

int device_claim(struct device device, int *fd, struct error *error)
{
	struct device_text node = device_path(device);

	*fd = -1;
	if (device_find_user(device, error))
		return -EBUSY;
	*fd = open(node.text, O_RDONLY | O_EXCL | O_CLOEXEC);
	if (*fd >= 0)
		return 0;
	if (errno == EBUSY)
		return error_set(error, -EBUSY,
				 "%s is held by the kernel, as swap or by a mount in another "
				 "namespace",
				 node.text);
	return error_set(error, -errno, "cannot open %s: %s", node.text, strerror(errno));
}

/* The kernel refuses to remove a device that is open, so these never cut a user off. */

static bool stop_md(const char *name)
{
	char path[96];

	text_format(path, sizeof(path), "/sys/block/%s/md/array_state", name);
	return host_write_text(path, "clear") == 0;
}

static bool remove_dm(const char *name)
{
	struct dm_ioctl request = {.version = {DM_VERSION_MAJOR}, .data_size = sizeof(request)};
	char path[96];

	text_format(path, sizeof(path), "/sys/block/%s/dm/name", name);
	if (host_read_text(path, request.name, sizeof(request.name)) < 0)
		return false;

	int fd = open("/dev/mapper/control", O_RDWR | O_CLOEXEC);
	bool is_removed = fd >= 0 && ioctl(fd, DM_DEV_REMOVE, &request) == 0;

	fd_close(&fd);
	return is_removed;
}

/*
 * systemd takes a mount without _netdev for a local one, and would unmount it only after we have
 * stopped. A unit's client has a mount namespace of its own, so it cannot do that itself.
 */
static bool unmount(const char *directory)
{
	return process_run_program((const char *[]){"/bin/systemctl", "stop", "--quiet",
						    "--job-mode=ignore-dependencies", directory,
						    NULL});
}

/* From the top down. `name` is a whole disk's, such as "md0". */
/* NOLINTNEXTLINE(misc-no-recursion): as deep as the devices are stacked */
static void remove_idle_users(const char *name, bool may_unmount)
{
	char node[48], pattern[96];
	struct mount_entry mount;
	glob_t holders;

	text_format(node, sizeof(node), "/dev/%s", name);
	if (may_unmount && mount_find(is_mount_of, node, &mount) && unmount(mount.directory))
		log_info("unmounted %s", mount.directory);
	text_format(pattern, sizeof(pattern), "/sys/block/%s/" HOLDERS, name);
	if (glob(pattern, GLOB_BRACE, NULL, &holders) != 0)
		return;
	for (size_t i = 0; i < holders.gl_pathc; i++) {
		const char *holder = strrchr(holders.gl_pathv[i], '/') + 1;

		remove_idle_users(holder, may_unmount);
		if (remove_dm(holder) || stop_md(holder))
			log_info("removed /dev/%s, which was idle on top of %s", holder, node);
	}
	globfree(&holders);
}

int device_claim_for_stop(struct device device, enum stop_cause cause, int *fd, struct error *error)
{
	if (cause >= STOP_BY_SYSTEMD)
		remove_idle_users(device_path(device).text + strlen("/dev/"),
				  cause == STOP_BY_SHUTDOWN);

	int err = device_claim(device, fd, error);

	return err == -EBUSY && device_is_open_in_udev(device) ? -EAGAIN : err;
}

static int write_back(int fd)
{
	return sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE_AND_WAIT) == 0 ? 0 : -errno;
}

int device_write_back(struct device device, int fd)
{
	char pattern[sizeof(struct device_text) + sizeof("p[0-9]*")];
	int result = write_back(fd);
	glob_t partitions;

	text_format(pattern, sizeof(pattern), "%sp[0-9]*", device_path(device).text);
	if (glob(pattern, 0, NULL, &partitions) != 0)
		return result;
	for (size_t i = 0; i < partitions.gl_pathc; i++) {
		int partition_fd = open(partitions.gl_pathv[i], O_RDONLY | O_CLOEXEC);
		int err = partition_fd >= 0 ? write_back(partition_fd) : 0;

		result = result < 0 ? result : err;
		fd_close(&partition_fd);
	}
	globfree(&partitions);
	return result;
}
