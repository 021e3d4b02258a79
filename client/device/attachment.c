#include "client/device/attachment.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/daemon/sectors.h"
#include "client/daemon/targets.h"
#include "client/device/lockfile.h"
#include "client/device/users.h"
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/log_output.h"
#include "common/json/report.h"

enum {
	DEVICES_MAX = 1024,
	LOOK_UP_PAUSE_US = 250 * 1000,
};

static struct attachment *attachment_of(struct client *client)
{
	return container_of(client, struct attachment, client);
}

/* Finding the device of a client that has died. */

/* Through whichever target answers. What it takes of --wait is not left for the session. */
static int look_up_export(struct client_settings *settings, struct listed_export *found,
			  struct error *error)
{
	uint64_t deadline = time_add(clock_now(), settings->service.wait);
	int err;

	for (unsigned i = 0; (err = target_look_up(settings, i, found, error)) < 0;) {
		i = (i + 1) % settings->target_count;
		if (i == 0 && (clock_now() >= deadline || error->class == ERROR_DENIED))
			return err;
		usleep(LOOK_UP_PAUSE_US);
	}
	if (settings->service.wait != FOREVER)
		settings->service.wait = deadline - min_u64(deadline, clock_now());
	return 0;
}

static void choose(struct attachment *attachment, struct device device)
{
	attachment->kdev.device = device;
	attachment->has_index = true;
}

static int match_by_export(struct attachment *attachment, const struct orphan *orphans,
			   size_t count, struct error *error)
{
	struct client_settings *settings = &attachment->client.settings;
	struct listed_export found;
	int err = look_up_export(settings, &found, error);

	if (err < 0)
		return err;

	bool is_writer = !settings->is_read_only && !found.is_read_only;

	for (const struct orphan *orphan = orphans; orphan < orphans + count; orphan++) {
		struct device_text path = device_path(orphan->device);

		if (!id_equal(&orphan->export, &found.id) || orphan->is_writer != is_writer)
			continue;
		if (!attachment->has_index && attachment->name == NULL) {
			choose(attachment, orphan->device);
			return 0;
		}
		if (is_writer)
			return error_set(
				error, -EBUSY,
				"this export is %s already, which has lost its client, and a "
				"new device would end its session; take it back with --device "
				"%s, or give it up with 'detach --force %s'",
				path.text, path.text, path.text);
	}
	/* The device's name must be known to be free before a takeover. */
	if (settings->is_takeover && attachment->name == NULL)
		return device_name_check(found.name, NULL, error);
	return 0;
}

int attachment_find_orphan(struct attachment *attachment, struct error *error)
{
	struct orphan *orphans;
	bool is_chosen = false;
	struct device named;

	orphans_await_killed_clients();
	if (!attachment->has_index && attachment->name != NULL &&
	    device_of_name(attachment->name, &named) && lockfile_holder(named) == 0)
		choose(attachment, named);

	size_t count = orphans_find(&orphans);
	int err = 0;

	for (size_t i = 0; i < count && attachment->has_index; i++)
		is_chosen |= device_equal(orphans[i].device, attachment->kdev.device);
	if (!is_chosen &&
	    (count > 0 || (attachment->client.settings.is_takeover && attachment->name == NULL)))
		err = match_by_export(attachment, orphans, count, error);
	free(orphans);
	return err;
}

/* Before connecting. */

/* Without the link, `restart` and `detach --force` use signals. */
static void link_control_socket(const struct attachment *attachment)
{
	const char *socket = attachment->client.service.control.socket.address.sun_path;
	struct error error;

	if (lockfile_link_control(attachment->kdev.device, socket, &error) < 0)
		log_warning("%s", error.text);
}

static int keep_sector_size(struct attachment *attachment, struct error *error)
{
	struct kernel_device *kdev = &attachment->kdev;
	uint32_t given = attachment->client.settings.sector_bytes;

	kdev->sector_bytes = (uint32_t)max_u64(
		device_attribute(kdev->device, "queue/logical_block_size"), SECTOR_BYTES);
	if (given == 0 || given == kdev->sector_bytes)
		return 0;
	return error_set(error, -EINVAL,
			 "%s has %u-byte sectors, which cannot change while it is attached; drop "
			 "--sector-size, or detach it first",
			 device_path(kdev->device).text, kdev->sector_bytes);
}

static int plan_take_back(struct attachment *attachment, const struct device_info *info,
			  struct client_session_settings *settings, struct error *error)
{
	struct device device = attachment->kdev.device;

	attachment->lockfile = lockfile_read(attachment->lockfile_fd);
	if (info->mark != device_mark(&attachment->lockfile.export))
		return error_set(error, -EBUSY,
				 "%s is in use by another program; pick another device",
				 device_path(device).text);
	attachment->kdev.is_taken_back = true;
	text_copy(attachment->client.record_path, PATH_MAX,
		  device_run_path(device, ".record").text);
	attachment->linked_name = device_name(device);
	link_control_socket(attachment);
	settings->resume = attachment->lockfile.export;
	settings->resume_epoch = attachment->lockfile.epoch;
	settings->resume_size = device_size(device);
	settings->needs_all_queues = device.driver->needs_all_queues;
	if (settings->needs_all_queues || settings->queue_count > info->queue_count)
		settings->queue_count = info->queue_count;
	settings->pool_bytes = info->pool_bytes ?: settings->pool_bytes;
	attachment->kdev.connection_count = info->queue_count;
	return keep_sector_size(attachment, error);
}

static bool is_index_taken(struct device device)
{
	struct error ignored;
	int fd;
	int err = device_claim(device, &fd, &ignored);

	fd_close(&fd);
	return err == -EBUSY || device.driver->inspect(device.index).is_deleted;
}

/* Runs before a takeover, so that no client loses its lease to one that then cannot attach. */
static int check_index_free(struct device device, struct error *error)
{
	struct user_wait wait = {0};

	while (is_index_taken(device))
		if (!device_wait_for_user(device, &wait))
			return error_set(error, -EBUSY, "%s is in use; pick another device",
					 device_path(device).text);
	return 0;
}

static void on_device_ended(struct task *task)
{
	client_abort(&container_of(task, struct attachment, kdev.ended)->client, NULL);
}

static int prepare(struct client *client, struct client_session_settings *settings,
		   struct error *error)
{
	struct attachment *attachment = attachment_of(client);
	struct kernel_device *kdev = &attachment->kdev;
	struct device device = kdev->device;

	attachment->lockfile_fd = client->handover.lockfile_fd;
	attachment->claim_fd = -1;
	kdev->main_loop = client->service.main_loop;
	kdev->ended.run = on_device_ended;
	kdev->socket_count = (unsigned)min_u64(client->handover.socket_count, VOLUME_QUEUES_MAX);
	memcpy(kdev->socket_fds, client->handover.socket_fds, sizeof(kdev->socket_fds));

	/* bind_new() renames it once the device's index is known. */
	text_format(client->record_path, PATH_MAX, DEVICE_RUN_DIRECTORY "/%d.record", getpid());

	int err = lockfile_check_directory(error);

	if (err == 0 && attachment->name != NULL)
		err = device_name_check(attachment->name, attachment->has_index ? &device : NULL,
					error);
	if (err < 0 || !attachment->has_index)
		return err;
	err = lockfile_lock(device, &attachment->lockfile_fd, error);
	if (err < 0)
		return err;

	struct device_info info = device.driver->inspect(device.index);

	if (info.is_attached)
		return plan_take_back(attachment, &info, settings, error);
	if (client->is_successor)
		return error_set(error, -ENODEV, "%s went away during the restart; attach it again",
				 device_path(device).text);
	return settings->is_takeover ? check_index_free(device, error) : 0;
}

/* Starting. */

/* Removes what is left of the device if an earlier client was killed while creating it. */
static int remove_incomplete(const struct attachment *attachment, struct error *error)
{
	struct device device = attachment->kdev.device;
	struct device_info info = device.driver->inspect(device.index);
	struct device_lockfile earlier = lockfile_read(attachment->lockfile_fd);

	if (!info.is_incomplete || info.mark != device_mark(&earlier.export))
		return 0;
	log_info("removing what an earlier client left of %s", device_path(device).text);
	return device.driver->remove(device.index, error);
}

static void move_record(struct attachment *attachment)
{
	struct device_text path = device_run_path(attachment->kdev.device, ".record");

	if (rename(attachment->client.record_path, path.text) == 0)
		text_copy(attachment->client.record_path, PATH_MAX, path.text);
}

/* Writes the lock file first, so that a device can be taken back from the moment it exists. */
static int bind_new(struct attachment *attachment, struct error *error)
{
	struct kernel_device *kdev = &attachment->kdev;
	int err = remove_incomplete(attachment, error);

	if (err < 0)
		return err;
	attachment->lockfile = (struct device_lockfile){.export = kdev->volume->id,
							.epoch = attachment->client.snapshot.epoch};
	/* A name that an earlier device of this number left must never lead to the new one. */
	device_name_remove(kdev->device);
	link_control_socket(attachment);
	move_record(attachment);
	err = lockfile_write(attachment->lockfile_fd, &attachment->lockfile, error);
	return err < 0 ? err : kdev->device.driver->bind(kdev, error);
}

/* udev probes an NBD device again after a detach, and the device is busy until it has finished. */
static int bind_chosen(struct attachment *attachment, struct error *error)
{
	struct user_wait wait = {0};
	int err;

	do
		err = bind_new(attachment, error);
	while (err == -EBUSY && device_wait_for_user(attachment->kdev.device, &wait) &&
	       !attachment->kdev.device.driver->inspect(attachment->kdev.device.index).is_attached);
	return err;
}

static int bind_any(struct attachment *attachment, struct error *error)
{
	struct device *device = &attachment->kdev.device;

	for (device->index = 0; device->index < DEVICES_MAX; device->index++) {
		int err = lockfile_lock(*device, &attachment->lockfile_fd, error);

		if (err == 0)
			err = device->driver->inspect(device->index).is_attached
				      ? -EBUSY
				      : bind_new(attachment, error);
		if (err != -EBUSY)
			return err;
		fd_close(&attachment->lockfile_fd);
	}
	return error_set(error, -EBUSY,
			 "the first %d devices are in use; detach one, or give --device",
			 DEVICES_MAX);
}

/* Another device of the same export may have the export's name, which then leads to this disk. */
static bool is_named_elsewhere(const struct attachment *attachment)
{
	const struct volume *volume = attachment->kdev.volume;
	struct device owner;

	return attachment->name == NULL && device_of_name(volume->name, &owner) &&
	       owner.driver->inspect(owner.index).mark == device_mark(&volume->id);
}

static int open_new(struct attachment *attachment, struct error *error)
{
	struct kernel_device *kdev = &attachment->kdev;
	struct sector_choice sectors = {.bytes = attachment->client.settings.sector_bytes};
	int err = 0;

	if (!is_named_elsewhere(attachment))
		err = device_name_check(attachment->name ?: kdev->volume->name, NULL, error);
	if (err == 0 && sectors.bytes == 0)
		err = sectors_choose(kdev->volume, &attachment->client.service.state.state_store,
				     &sectors, error);
	if (err < 0)
		return err;
	kdev->sector_bytes = sectors.bytes;
	return attachment->has_index ? bind_chosen(attachment, error) : bind_any(attachment, error);
}

static int open_device(struct client *client, struct error *error)
{
	struct kernel_device *kdev = &attachment_of(client)->kdev;

	kdev->volume = client->volume;
	kdev->timeout = client->snapshot.reconnect_timeout;
	if (!kdev->is_taken_back)
		return open_new(attachment_of(client), error);
	if (kdev->volume->is_read_only && device_attribute(kdev->device, "ro") == 0)
		return error_set(error, -EROFS,
				 "%s is writable, but this session is read-only; drop --read-only",
				 device_path(kdev->device).text);
	return kdev->device.driver->bind(kdev, error);
}

static void start(struct client *client)
{
	struct kernel_device *kdev = &attachment_of(client)->kdev;

	kdev->device.driver->serve(kdev);
}

static int read_first_sector(struct device device, struct error *error)
{
	_Alignas(SECTOR_SIZE_MAX) char sector[SECTOR_SIZE_MAX];
	int fd = open(device_path(device).text, O_RDONLY | O_DIRECT | O_CLOEXEC);
	int err = fd < 0 || read(fd, sector, sizeof(sector)) < 0 ? -errno : 0;

	fd_close(&fd);
	if (err < 0)
		return error_set(error, err, "cannot read %s: %s; see dmesg and the server's log",
				 device_path(device).text, strerror(-err));
	return 0;
}

/* If a name vanishes even for a moment, systemd may unmount what was mounted by that name. */
static bool has_other_name(const struct attachment *attachment)
{
	struct device named;

	return attachment->name != NULL && !(device_of_name(attachment->name, &named) &&
					     device_equal(named, attachment->kdev.device));
}

/* A new device fails rather than leave its name to another disk. */
static int give_name(struct attachment *attachment, struct error *error)
{
	const struct kernel_device *kdev = &attachment->kdev;
	struct device device = kdev->device;

	if (kdev->is_taken_back && !attachment->client.is_successor && has_other_name(attachment))
		device_name_remove(device);
	if (device_name(device).text[0] != '\0')
		return 0;

	int err = device_name_add(device, attachment->name ?: kdev->volume->name, error);

	if (err == -EEXIST && !kdev->is_taken_back && !is_named_elsewhere(attachment))
		return err;
	if (err < 0)
		log_warning("%s has no stable name: %s", device_path(device).text, error->text);
	device_announce(device, !kdev->is_taken_back);
	return 0;
}

static int check_new_device(const struct kernel_device *kdev, struct error *error)
{
	unsigned odd_bytes = kdev->volume->size % kdev->sector_bytes;
	struct device_text cache = device_sysfs_path(kdev->device, "queue/write_cache");
	char mode[16] = "";

	host_read_text(cache.text, mode, sizeof(mode));
	if (!kdev->volume->is_read_only && strcmp(mode, "write through") == 0)
		return error_set(
			error, -EROFS,
			"%s is 'write through', so the kernel would drop every flush; make "
			"/sys writable, or pick another device",
			cache.text);
	device_drop_default_scheduler(kdev->device);
	if (odd_bytes > 0)
		log_warning("a device holds only whole sectors, so it leaves out the export's last "
			    "%u bytes; use 'serve' if they matter",
			    odd_bytes);
	return read_first_sector(kdev->device, error);
}

static int publish(struct client *client, struct error *error)
{
	struct attachment *attachment = attachment_of(client);
	const struct kernel_device *kdev = &attachment->kdev;
	int err = kdev->is_taken_back ? 0 : check_new_device(kdev, error);

	if (err == 0)
		err = give_name(attachment, error);
	if (err < 0)
		return err;
	if (!client->is_successor)
		attachment->linked_name = device_name(kdev->device);
	sectors_remember(kdev->volume, &client->service.state.state_store, kdev->sector_bytes);
	text_copy(client->address, sizeof(client->address), device_path(kdev->device).text);
	log_info("%s %s", kdev->is_taken_back ? "took back" : "attached", client->address);
	if (!client->is_successor)
		dprintf(STDOUT_FILENO, "%s\n", client->address);
	return 0;
}

/* Serving. */

static int grow(struct client *client, uint64_t size, struct error *error)
{
	struct kernel_device *kdev = &attachment_of(client)->kdev;
	uint64_t usable_size = round_down(size, kdev->sector_bytes);

	if (usable_size <= client->size)
		return 0;

	int err = kdev->device.driver->grow(kdev, usable_size, error);

	if (err == 0)
		log_info("%s has grown to %s", client->address, size_text(usable_size).text);
	return err;
}

static int tune(struct client *client, struct error *error)
{
	struct kernel_device *kdev = &attachment_of(client)->kdev;

	if (kdev->timeout == client->snapshot.reconnect_timeout)
		return 0;
	kdev->timeout = client->snapshot.reconnect_timeout;
	return kdev->device.driver->update_timeout(kdev, error);
}

static void on_changed(struct client *client)
{
	attachment_of(client)->kdev.is_in_outage =
		client_session_status(client->session).state != CLIENT_SESSION_LIVE;
}

static void describe(struct client *client, json_object *report)
{
	struct attachment *attachment = attachment_of(client);

	if (!client->is_published && !client->is_successor)
		return;
	report_put_text(report, "device", device_path(attachment->kdev.device).text);
	state_json_put_number(report, "device_size_bytes",
			      round_down(client->size, attachment->kdev.sector_bytes));
	state_json_put_number(report, "sector_bytes", attachment->kdev.sector_bytes);
	if (attachment->linked_name.text[0] != '\0')
		report_put_text(report, "name", attachment->linked_name.text);
}

static void suspend(struct client *client, struct task *done)
{
	struct kernel_device *kdev = &attachment_of(client)->kdev;

	kdev->device.driver->suspend(kdev, done);
}

static void save(struct client *client, struct handover *handover)
{
	const struct attachment *attachment = attachment_of(client);

	text_copy(handover->subject, sizeof(handover->subject), client->address);
	handover->lockfile_fd = attachment->lockfile_fd;
	handover->socket_count = attachment->kdev.socket_count;
	memcpy(handover->socket_fds, attachment->kdev.socket_fds,
	       sizeof(attachment->kdev.socket_fds));
}

/* Stopping. */

/* A device that cannot be opened has no user to wait for. */
static int claim(struct client *client, enum stop_cause cause, struct error *error)
{
	struct attachment *attachment = attachment_of(client);

	fd_close(&attachment->claim_fd);

	int err =
		device_claim_for_stop(attachment->kdev.device, cause, &attachment->claim_fd, error);

	return err == -EBUSY || err == -EAGAIN ? err : 0;
}

static int remove_device(struct attachment *attachment, struct error *error)
{
	struct device device = attachment->kdev.device;

	device_name_remove(device);
	/* After a detach, another program may have taken this device number. */
	if (device.driver->inspect(device.index).mark != device_mark(&attachment->lockfile.export))
		return 0;
	return device.driver->remove(device.index, error);
}

/* A device that could not be taken back stays for another try, unless a restart was stopped. */
static bool must_stay(const struct attachment *attachment)
{
	const struct client *client = &attachment->client;

	return attachment->kdev.is_taken_back && !client->has_started &&
	       !(client->is_successor && client->is_stop_asked);
}

static int close_device(struct client *client, struct error *error)
{
	struct attachment *attachment = attachment_of(client);
	struct kernel_device *kdev = &attachment->kdev;
	struct device device = kdev->device;
	bool is_claimed = client->has_started && attachment->claim_fd >= 0;

	if (must_stay(attachment) ||
	    (!client->has_started && !kdev->is_taken_back && kdev->state == NULL))
		return 0;
	/* The kernel's removal would wait for requests in sockets that nobody reads. */
	while (!client->has_started && kdev->socket_count > 0)
		fd_close(&kdev->socket_fds[--kdev->socket_count]);

	int written = is_claimed ? device_write_back(device, attachment->claim_fd) : 0;
	int err = remove_device(attachment, error);

	fd_close(&attachment->claim_fd);
	if (is_claimed)
		device_await_removal(device, device_mark(&attachment->lockfile.export));
	device.driver->reset(device.index);
	if (err == 0 && written < 0)
		return error_set(error, -EIO,
				 "%s is detached, but its last writes failed (%s); check the file "
				 "system",
				 device_path(device).text, strerror(-written));
	if (err == 0)
		log_info("detached %s", device_path(device).text);
	return err;
}

static void stop(struct client *client, struct task *done)
{
	struct kernel_device *kdev = &attachment_of(client)->kdev;

	if (kdev->state == NULL) {
		loop_post(client->service.main_loop, done);
	} else if (!must_stay(attachment_of(client))) {
		kdev->device.driver->release(kdev, done);
	} else {
		/* Exit now: any orderly clean-up would remove the device. */
		workers_stop(&client->workers);
		log_flush();
		_exit(EXIT_FAILED);
	}
}

const struct front_end attachment_front_end = {
	.prepare = prepare,
	.open = open_device,
	.publish = publish,
	.grow = grow,
	.tune = tune,
	.claim = claim,
	.close = close_device,
	.start = start,
	.changed = on_changed,
	.describe = describe,
	.stop = stop,
	.suspend = suspend,
	.save = save,
	.variable = "device",
};
