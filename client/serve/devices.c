#include "client/serve/devices.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/device/nbd/netlink.h"
#include "client/device/users.h"
#include "common/base/log.h"
#include "common/base/quantity.h"

#define SYSFS_PREFIX "/sys/block/nbd"

/*
 * A device remembers the process that set it up, and a socket the process that connected it. That
 * process has ended, and its id may have been used again, so two matches prove nothing.
 */
static bool find_by_pid(const glob_t *pid_files, pid_t pid, struct device *found)
{
	unsigned match_count = 0;

	for (size_t i = 0; i < pid_files->gl_pathc; i++) {
		const char *number = pid_files->gl_pathv[i] + strlen(SYSFS_PREFIX);
		struct device device = {&nbd_driver, (unsigned)strtoul(number, NULL, 10)};

		if (device_attribute(device, "pid") == (uint64_t)pid) {
			*found = device;
			match_count++;
		}
	}
	return match_count == 1;
}

static void add_once(struct served_devices *found, struct device device)
{
	for (unsigned i = 0; i < found->count; i++)
		if (device_equal(found->devices[i], device))
			return;
	found->devices[found->count++] = device;
}

void served_devices_find(const struct nbd_peer_list *peers, struct served_devices *found)
{
	glob_t pid_files;

	found->count = 0;
	/* sysfs shows the process ids of the initial namespace, and a socket those of ours. */
	if (peers->count == 0 || !device_shares_pids_with_kernel() ||
	    glob(SYSFS_PREFIX "*/pid", 0, NULL, &pid_files) != 0)
		return;
	for (unsigned i = 0; i < peers->count; i++) {
		const struct nbd_peer *peer = &peers->peers[i];
		struct device device;

		/* The kernel understands only simple replies. */
		if (peer->pid > 0 && !peer->negotiated.has_structured_replies &&
		    find_by_pid(&pid_files, peer->pid, &device))
			add_once(found, device);
	}
	globfree(&pid_files);
}

/* nbd-client leaves its socket with the system's default. */
static bool has_ample_send_buffer(void)
{
	char text[32] = "";

	host_read_text("/proc/sys/net/core/wmem_default", text, sizeof(text));
	return strtoull(text, NULL, 10) >= 64 * KIB;
}

void served_devices_welcome(struct nbd_listener *listener, struct served_devices *untuned)
{
	struct nbd_peer_list one = {.count = 1};
	struct nbd_peer *peer = &one.peers[0];
	struct served_devices found;

	while (nbd_listener_take_new_peer(listener, peer)) {
		served_devices_find(&one, &found);
		if (found.count == 0)
			continue;
		if (has_ample_send_buffer())
			nbd_listener_note_kernel(listener, peer);
		/* The scheduler of an older device, or of one with several queues, is a choice. */
		if (!peer->is_adopted && geteuid() == 0 && untuned->count < NBD_CONNS_MAX &&
		    nbd_driver.inspect(found.devices[0].index).queue_count == 1)
			add_once(untuned, found.devices[0]);
	}
}

void served_devices_tune(const struct served_devices *found)
{
	for (unsigned i = 0; i < found->count; i++)
		device_drop_default_scheduler(found->devices[i]);
}

static void grow(struct device device, uint64_t old_size, uint64_t size)
{
	uint64_t sector_bytes =
		max_u64(device_attribute(device, "queue/logical_block_size"), SECTOR_BYTES);
	struct nbd_netlink_device change = {.index = device.index,
					    .size = round_down(size, sector_bytes)};
	struct device_text path = device_path(device);
	uint64_t present_size = device_size(device);

	if (present_size >= change.size)
		return;
	if (round_down(present_size, sector_bytes) != round_down(old_size, sector_bytes)) {
		log_warning("%s does not grow, since it did not have the export's size; connect it "
			    "again to use the new space",
			    path.text);
		return;
	}
	host_read_text(device_sysfs_path(device, "backend").text, change.backend,
		       sizeof(change.backend));

	int err = nbd_netlink_resize(&change);

	if (err < 0)
		log_warning(
			"cannot grow %s: %s; run the client as root, or connect the device again",
			path.text, strerror(-err));
	else
		log_info("%s has grown to %s", path.text, size_text(change.size).text);
}

void served_devices_grow(const struct served_devices *found, uint64_t old_size, uint64_t size)
{
	for (unsigned i = 0; i < found->count; i++)
		grow(found->devices[i], old_size, size);
}

void served_devices_warn_of_stop(const struct served_devices *found)
{
	for (unsigned i = 0; i < found->count; i++) {
		struct device_text path = device_path(found->devices[i]);
		struct error user;

		if (device_find_user(found->devices[i], &user))
			log_error(
				"stopping while %s: ALL THAT THE KERNEL HAS NOT YET WRITTEN TO %s "
				"IS LOST, and its I/O fails from now on; release it, run "
				"'nbd-client -d %s' and check its file system, and use 'restart' "
				"for an upgrade",
				user.text, path.text, path.text);
		else
			log_warning("stopping while %s is connected, so its I/O fails from now on; "
				    "run 'nbd-client -d %s'",
				    path.text, path.text);
	}
}
