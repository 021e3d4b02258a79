/* The steps of an attachment that block. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/device/attachment.h"
#include "client/device/users.h"
#include "common/base/log.h"

enum {
	DEVICES_MAX = 1024
};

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
	attachment->requested_size = device_size(device);
	/* If this start fails, the next must still be able to resume. */
	attachment->client.keeps_lease = true;
	settings->resume = attachment->lockfile.export;
	settings->resume_epoch = attachment->lockfile.epoch;
	settings->resume_size = attachment->requested_size;
	settings->needs_all_queues = device.driver->needs_all_queues;
	if (settings->needs_all_queues || settings->queue_count > info->queue_count)
		settings->queue_count = info->queue_count;
	settings->pool_bytes = info->pool_bytes ?: settings->pool_bytes;
	attachment->kdev.connection_count = info->queue_count;
	settings->is_takeover = false;
	/* A stop before the device is served again would leave its users hanging. */
	attachment->client.holds_stop = attachment->is_restarted;
	if (attachment->is_restarted)
		settings->wait = max_u64(settings->wait, settings->reconnect_timeout);
	return keep_sector_size(attachment, error);
}

/* If the device with our --name has lost its client, we take it back, as a restarted unit must. */
static void adopt_orphan_of_name(struct attachment *attachment)
{
	struct device named;

	if (attachment->has_index || attachment->name == NULL ||
	    !device_of_name(attachment->name, &named) ||
	    named.driver != attachment->kdev.device.driver || lockfile_holder(named) > 0)
		return;
	attachment->kdev.device = named;
	attachment->has_index = true;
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

int attachment_plan(struct attachment *attachment, struct client_session_settings *settings,
		    struct error *error)
{
	attachment->kdev.sector_bytes =
		attachment->client.settings.sector_bytes ?: SECTOR_SIZE_DEFAULT;
	adopt_orphan_of_name(attachment);

	struct device device = attachment->kdev.device;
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
	if (attachment->is_restarted)
		return error_set(error, -ENODEV, "%s went away during the restart; attach it again",
				 device_path(device).text);
	return settings->is_takeover ? check_index_free(device, error) : 0;
}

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

/* Writes the lock file first, so that a device can be taken back from the moment it exists. */
static int bind_new(struct attachment *attachment, struct error *error)
{
	struct kernel_device *kdev = &attachment->kdev;
	int err = remove_incomplete(attachment, error);

	if (err < 0)
		return err;
	attachment->lockfile =
		(struct device_lockfile){.export = kdev->volume->id, .epoch = attachment->epoch};
	attachment->requested_size = round_down(kdev->volume->size, kdev->sector_bytes);
	/* A name that an earlier device of this number left must never lead to the new one. */
	device_name_remove(kdev->device);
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

int attachment_bind(struct attachment *attachment, struct error *error)
{
	struct kernel_device *kdev = &attachment->kdev;

	if (!kdev->is_taken_back)
		return attachment->has_index ? bind_chosen(attachment, error)
					     : bind_any(attachment, error);
	if (kdev->volume->is_read_only && device_attribute(kdev->device, "ro") == 0)
		return error_set(error, -EROFS,
				 "%s is writable, but this session is read-only; drop --read-only",
				 device_path(kdev->device).text);
	return kdev->device.driver->bind(kdev, error);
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

/* Without the link, `restart` and `detach --force` use signals. */
static void link_control_socket(const struct attachment *attachment)
{
	const char *socket = attachment->client.service.control.socket.address.sun_path;
	struct error error;

	if (lockfile_link_control(attachment->kdev.device, socket, &error) < 0)
		log_warning("%s", error.text);
}

int attachment_publish(struct attachment *attachment, struct error *error)
{
	struct kernel_device *kdev = &attachment->kdev;
	struct device device = kdev->device;
	unsigned odd_bytes = kdev->volume->size % kdev->sector_bytes;

	link_control_socket(attachment);
	sector_size_check(kdev->volume, kdev->sector_bytes);
	if (kdev->is_taken_back && !attachment->is_restarted && has_other_name(attachment))
		device_name_remove(device);
	if (device_name(device).text[0] == '\0' &&
	    device_name_add(device, attachment->name ?: kdev->volume->name, error) < 0)
		log_warning("%s has no stable name: %s", device_path(device).text, error->text);
	attachment->linked_name = device_name(device);
	if (kdev->is_taken_back)
		return 0;
	device_drop_default_scheduler(device);
	if (odd_bytes > 0)
		log_warning("a device holds only whole sectors, so it leaves out the export's last "
			    "%u bytes; use 'serve' if they matter",
			    odd_bytes);
	return read_first_sector(device, error);
}

static int remove_device(struct attachment *attachment, struct error *error)
{
	struct device device = attachment->kdev.device;

	device_name_remove(device);
	/* Once detached, the index may have gone to another program. */
	if (device.driver->inspect(device.index).mark != device_mark(&attachment->lockfile.export))
		return 0;
	return device.driver->remove(device.index, error);
}

int attachment_remove(struct attachment *attachment, struct error *error)
{
	struct device device = attachment->kdev.device;
	int err = remove_device(attachment, error);

	device.driver->reset(device.index);
	return err;
}

int attachment_remove_if_unused(struct attachment *attachment, struct error *error)
{
	struct device device = attachment->kdev.device;
	int fd;
	int err = device_claim(device, &fd, error);

	if (err == -EBUSY)
		return device_is_open_in_udev(device) ? -EAGAIN : err;

	int written = err == 0 ? device_write_back(device, fd) : 0;

	err = remove_device(attachment, error);
	if (err == 0 && written < 0)
		err = error_set(error, -EIO,
				"%s is detached, but its last writes failed (%s); check the file "
				"system",
				device_path(device).text, strerror(-written));
	fd_close(&fd);
	device_await_removal(device, device_mark(&attachment->lockfile.export));
	device.driver->reset(device.index);
	return err;
}
