#include "client/nbd/devices.h"

#include <glob.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/device/nbd/netlink.h"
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

static bool has(const struct served_devices *list, const struct served_device *wanted)
{
	for (unsigned i = 0; i < list->count; i++)
		if (list->devices[i].pid == wanted->pid &&
		    device_equal(list->devices[i].device, wanted->device))
			return true;
	return false;
}

static void add_connection(struct served_devices *found, struct device device,
			   const struct nbd_peer *peer)
{
	unsigned i = 0;

	while (i < found->count && !device_equal(found->devices[i].device, device))
		i++;
	if (i == found->count)
		found->devices[found->count++] =
			(struct served_device){device, peer->pid, 0, peer->is_adopted, -1};
	found->devices[i].connection_count++;
}

/* nbd-client exits once the kernel has its socket. A pid of 0 is in another namespace. */
static bool has_no_process(const struct nbd_peer *peer)
{
	return peer->pid <= 0 || (kill(peer->pid, 0) < 0 && errno == ESRCH);
}

void served_devices_find(const struct nbd_peer_list *peers, struct served_devices *found)
{
	glob_t pid_files = {0};
	bool has_any = peers->count > 0 && glob(SYSFS_PREFIX "*/pid", 0, NULL, &pid_files) == 0;
	/* sysfs shows the process ids of the initial namespace, and a socket those of ours. */
	bool can_match = has_any && device_shares_pids_with_kernel();

	*found = (struct served_devices){0};
	for (unsigned i = 0; i < peers->count; i++) {
		const struct nbd_peer *peer = &peers->peers[i];
		/* The kernel understands only simple replies. */
		bool may_be_kernel = has_any && !peer->negotiated.has_structured_replies;
		struct device device;

		if (may_be_kernel && can_match && peer->pid > 0 &&
		    find_by_pid(&pid_files, peer->pid, &device)) {
			add_connection(found, device, peer);
			continue;
		}
		found->may_lack_one |= may_be_kernel && has_no_process(peer);
		found->has_program = true;
		found->program_pid = peer->pid;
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

/* nbd-client does not ask for the sector size, and takes 512 unless it is told another. */
static bool misplaces_partitions(struct device device, const struct sector_choice *sectors)
{
	uint64_t bytes = device_attribute(device, "queue/logical_block_size");
	struct device_text path = device_path(device);

	if (!sectors->has_partitions || bytes == sectors->bytes)
		return false;
	log_error("hanging up on %s, whose %u-byte sectors would misplace the partitions; "
		  "connect it with '-b %u', or give 'serve' --sector-size %u if "
		  "the table was made for that",
		  path.text, (unsigned)bytes, sectors->bytes, (unsigned)bytes);
	return true;
}

bool served_devices_welcome(struct nbd_listener *listener, const struct sector_choice *sectors,
			    struct served_devices *refused)
{
	struct nbd_peer_list one = {.count = 1};
	struct nbd_peer *peer = &one.peers[0];
	struct served_devices found;
	bool has_new = false;

	while (nbd_listener_take_new_peer(listener, peer)) {
		served_devices_find(&one, &found);
		if (found.count == 0)
			continue;
		has_new = true;
		if (!peer->is_adopted && misplaces_partitions(found.devices[0].device, sectors)) {
			nbd_listener_hang_up(listener, peer->pid);
			if (refused->count < ARRAY_LENGTH(refused->devices))
				refused->devices[refused->count++] = found.devices[0];
		} else if (has_ample_send_buffer()) {
			nbd_listener_note_kernel(listener, peer);
		}
	}
	return has_new;
}

static struct nbd_netlink_device change_of(struct device device)
{
	struct nbd_netlink_device change = {.index = device.index};

	host_read_text(device_sysfs_path(device, "backend").text, change.backend,
		       sizeof(change.backend));
	return change;
}

/*
 * The kernel fails a device for good when its requests time out, as in an outage or under a rate
 * limit. Only a device with one connection can have no time-out at all.
 */
static void lift_timeout(const struct served_device *served)
{
	struct nbd_netlink_device change = change_of(served->device);
	bool has_several = served->connection_count > 1;
	int err = nbd_netlink_set_timeout(&change, has_several ? ENDLESS_TIMEOUT_SECONDS : 0);

	if (err < 0 && has_several &&
	    device_attribute(served->device, "queue/io_timeout") / 1000 < ENDLESS_TIMEOUT_SECONDS)
		log_warning(
			"cannot lift the time-out of %s (%s), so a long wait would fail it; run "
			"the client as root, or give nbd-client -t %d",
			device_path(served->device).text, strerror(-err), ENDLESS_TIMEOUT_SECONDS);
}

void served_devices_tune(const struct served_devices *found, const struct served_devices *tuned)
{
	for (unsigned i = 0; i < found->count; i++) {
		const struct served_device *served = &found->devices[i];

		if (has(tuned, served))
			continue;
		lift_timeout(served);
		/* The scheduler of an older device, or of one with several queues, is a choice. */
		if (!served->is_adopted && geteuid() == 0 &&
		    nbd_driver.inspect(served->device.index).queue_count == 1)
			device_drop_default_scheduler(served->device);
	}
}

static void grow(struct device device, uint64_t old_size, uint64_t size)
{
	uint64_t sector_bytes =
		max_u64(device_attribute(device, "queue/logical_block_size"), SECTOR_BYTES);
	struct nbd_netlink_device change = change_of(device);
	struct device_text path = device_path(device);
	uint64_t present_size = device_size(device);

	change.size = round_down(size, sector_bytes);
	if (present_size >= change.size)
		return;
	if (round_down(present_size, sector_bytes) != round_down(old_size, sector_bytes)) {
		log_warning("%s does not grow, since it did not have the export's size; connect it "
			    "again to use the new space",
			    path.text);
		return;
	}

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
		grow(found->devices[i].device, old_size, size);
}

void served_devices_release(struct served_devices *claimed)
{
	while (claimed->count > 0)
		fd_close(&claimed->devices[--claimed->count].claim_fd);
}

/* Without the right to open the device, not all of its users can be seen. */
static int claim(struct served_device *served, enum stop_cause cause, struct error *error)
{
	int err = device_claim_for_stop(served->device, cause, &served->claim_fd, error);

	if (err == 0 || err == -EBUSY || err == -EAGAIN)
		return err;
	return error_set(error, -EBUSY, "%s is still connected, until 'nbd-client -d'",
			 device_path(served->device).text);
}

int served_devices_claim(struct served_devices *found, enum stop_cause cause, struct error *error)
{
	int err = 0;

	if (found->may_lack_one)
		err = error_set(error, -EBUSY,
				"an NBD device may still be connected, until 'nbd-client -d'");
	else if (found->has_program && cause == STOP_BY_COMMAND)
		err = error_set(error, -EBUSY, "process %d is connected to the socket",
				found->program_pid);
	for (unsigned i = 0; i < found->count && err == 0; i++)
		err = claim(&found->devices[i], cause, error);
	if (err < 0)
		served_devices_release(found);
	return err;
}

int served_devices_write_back(const struct served_devices *claimed, struct error *error)
{
	for (unsigned i = 0; i < claimed->count; i++) {
		const struct served_device *served = &claimed->devices[i];
		int err = device_write_back(served->device, served->claim_fd);

		if (err < 0)
			return error_set(error, err,
					 "the last writes to %s failed (%s); check the file system",
					 device_path(served->device).text, strerror(-err));
	}
	return 0;
}

void served_devices_disconnect(const struct served_devices *claimed)
{
	for (unsigned i = 0; i < claimed->count; i++)
		if (nbd_netlink_disconnect(claimed->devices[i].device.index) == 0)
			log_info("disconnected %s", device_path(claimed->devices[i].device).text);
}

void served_devices_warn_of_stop(const struct served_devices *found,
				 const struct served_devices *claimed)
{
	for (unsigned i = 0; i < found->count; i++) {
		struct device_text path = device_path(found->devices[i].device);
		struct error user;

		if (!has(claimed, &found->devices[i]) &&
		    device_find_user(found->devices[i].device, &user))
			log_error("stopping while %s, so what the kernel has not yet written is "
				  "lost; release it, run 'nbd-client -d %s' and check its file "
				  "system",
				  user.text, path.text);
		else
			log_warning("stopping while %s is connected, so its I/O fails from now on; "
				    "run 'nbd-client -d %s'",
				    path.text, path.text);
	}
}
