/* The steps in an attachment's life that block. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/device/attachment.h"
#include "common/base/log.h"

enum {
	DEVICES_MAX = 1024
};

static int keep_sector_size(struct attachment *attachment, struct error *error)
{
	struct binding *binding = &attachment->binding;
	uint32_t given = attachment->client.settings.sector_bytes;

	binding->sector_bytes = (uint32_t)max_u64(
		device_attribute(binding->device, "queue/logical_block_size"), SECTOR_BYTES);
	if (given == 0 || given == binding->sector_bytes)
		return 0;
	return error_set(error, -EINVAL,
			 "%s has %u-byte sectors, which cannot change while it is attached; drop "
			 "--sector-size, or detach it first",
			 device_path(binding->device).text, binding->sector_bytes);
}

static int plan_take_back(struct attachment *attachment, const struct device_facts *facts,
			  struct client_session_settings *settings, struct error *error)
{
	struct device device = attachment->binding.device;

	attachment->plate = plate_read(attachment->plate_fd);
	if (facts->mark != device_mark(&attachment->plate.export))
		return error_set(error, -EBUSY,
				 "%s is in use by another program; pick another device",
				 device_path(device).text);
	attachment->binding.is_taken_back = true;
	attachment->size = device_size(device);
	/* If this start fails, the next must still be able to resume. */
	attachment->client.keeps_lease = true;
	settings->resume = attachment->plate.export;
	settings->resume_epoch = attachment->plate.epoch;
	settings->resume_size = attachment->size;
	settings->queue_count = facts->queue_count;
	settings->needs_all_queues = true;
	settings->is_takeover = false;
	/* To stop before the device is served again would leave its users hanging. */
	attachment->client.holds_stop = attachment->is_restarted;
	if (attachment->is_restarted)
		settings->wait = max_u64(settings->wait, settings->reconnect_timeout);
	return keep_sector_size(attachment, error);
}

/* A name whose client has died stands for its device, so a service takes that back by itself. */
static void adopt_orphan_of_name(struct attachment *attachment)
{
	struct device named;

	if (attachment->has_index || attachment->name == NULL ||
	    !device_of_name(attachment->name, &named) ||
	    named.driver != attachment->binding.device.driver || plate_holder(named) > 0)
		return;
	attachment->binding.device = named;
	attachment->has_index = true;
}

int attachment_plan(struct attachment *attachment, struct client_session_settings *settings,
		    struct error *error)
{
	attachment->binding.sector_bytes =
		attachment->client.settings.sector_bytes ?: SECTOR_SIZE_DEFAULT;
	adopt_orphan_of_name(attachment);

	struct device device = attachment->binding.device;
	int err = 0;

	if (attachment->name != NULL)
		err = device_name_check(attachment->name, attachment->has_index ? &device : NULL,
					error);
	if (err < 0 || !attachment->has_index)
		return err;
	err = plate_lock(device, &attachment->plate_fd, error);
	if (err < 0)
		return err;

	struct device_facts facts = device.driver->inspect(device.index);

	if (facts.is_attached)
		return plan_take_back(attachment, &facts, settings, error);
	if (attachment->is_restarted)
		return error_set(error, -ENODEV, "%s went away during the restart; attach it again",
				 device_path(device).text);
	return 0;
}

/* What a client left that was killed while it made the device. We hold the lock that it held. */
static int remove_half_made(const struct attachment *attachment, struct error *error)
{
	struct device device = attachment->binding.device;
	struct device_facts facts = device.driver->inspect(device.index);
	struct plate earlier = plate_read(attachment->plate_fd);

	if (!facts.is_half_made || facts.mark != device_mark(&earlier.export))
		return 0;
	log_info("removing what an earlier client left of %s", device_path(device).text);
	return device.driver->remove(device.index, error);
}

/* The plate comes first, so that there is never a device that cannot be taken back. */
static int bind_new(struct attachment *attachment, struct error *error)
{
	struct binding *binding = &attachment->binding;
	int err = remove_half_made(attachment, error);

	if (err < 0)
		return err;
	attachment->plate =
		(struct plate){.export = binding->volume->id, .epoch = attachment->epoch};
	attachment->size = round_down(binding->volume->size, binding->sector_bytes);
	/* A name that an earlier device of this number left must never lead to the new one. */
	device_name_remove(binding->device);
	err = plate_write(attachment->plate_fd, &attachment->plate, error);
	return err < 0 ? err : binding->device.driver->bind(binding, error);
}

/* udev looks into an NBD device once more after a detach, and keeps its number taken meanwhile. */
static int bind_chosen(struct attachment *attachment, struct error *error)
{
	struct user_wait wait = {0};
	int err;

	do
		err = bind_new(attachment, error);
	while (err == -EBUSY && device_wait_for_user(attachment->binding.device, &wait) &&
	       !attachment->binding.device.driver->inspect(attachment->binding.device.index)
			.is_attached);
	return err;
}

static int bind_any(struct attachment *attachment, struct error *error)
{
	struct device *device = &attachment->binding.device;

	for (device->index = 0; device->index < DEVICES_MAX; device->index++) {
		int err = plate_lock(*device, &attachment->plate_fd, error);

		if (err == 0)
			err = device->driver->inspect(device->index).is_attached
				      ? -EBUSY
				      : bind_new(attachment, error);
		if (err != -EBUSY)
			return err;
		fd_close(&attachment->plate_fd);
	}
	return error_set(error, -EBUSY,
			 "the first %d devices are in use; detach one, or give --device",
			 DEVICES_MAX);
}

int attachment_bind(struct attachment *attachment, struct error *error)
{
	struct binding *binding = &attachment->binding;

	if (!binding->is_taken_back)
		return attachment->has_index ? bind_chosen(attachment, error)
					     : bind_any(attachment, error);
	if (binding->volume->is_read_only && device_attribute(binding->device, "ro") == 0)
		return error_set(error, -EROFS,
				 "%s is writable, but this session is read-only; drop --read-only "
				 "here and on the server",
				 device_path(binding->device).text);
	return binding->device.driver->bind(binding, error);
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

int attachment_present(struct attachment *attachment, struct error *error)
{
	struct binding *binding = &attachment->binding;
	struct device device = binding->device;
	unsigned odd_bytes = binding->volume->size % binding->sector_bytes;

	sector_size_check(binding->volume, binding->sector_bytes);
	if (binding->is_taken_back && attachment->name != NULL && !attachment->is_restarted)
		device_name_remove(device);
	if (device_name(device).text[0] == '\0' &&
	    device_name_add(device, attachment->name ?: binding->volume->name, error) < 0)
		log_warning("%s has no stable name: %s", device_path(device).text, error->text);
	attachment->linked_name = device_name(device);
	if (binding->is_taken_back)
		return 0;
	if (odd_bytes > 0)
		log_warning("a device has whole sectors, so the export's last %u bytes are out of "
			    "reach; use 'serve' if they matter",
			    odd_bytes);
	return read_first_sector(device, error);
}

static int check_key(const struct client *client, struct error *error)
{
	struct keyring *keyring;
	int err = security_load(&client->settings.route.security, false, &keyring, error);

	keyring_destroy(keyring);
	return err;
}

/* The successor finds the lease in this file, and must replace the file before it connects. */
static int check_lease_file(const struct client *client, struct error *error)
{
	const struct state_file *file = client->session->lease_state.file;

	if (file == NULL ||
	    (eaccess(file->place, W_OK) == 0 && eaccess(client->service.state.path, W_OK) == 0))
		return 0;
	return error_set(error, -errno,
			 "a new client could not write %s: %s; mend that, or unmount and attach "
			 "afresh",
			 file->place, strerror(errno));
}

int attachment_check_successor(struct attachment *attachment, struct error *error)
{
	const struct client *client = &attachment->client;
	int err = check_key(client, error);

	if (err == 0)
		err = check_lease_file(client, error);
	if (err == 0)
		err = client_check_pidfile(&client->settings, error);
	if (err < 0)
		return error_prefix(error, err, "the old client carries on");
	return process_check_successor(&attachment->process, error);
}

static int remove_device(struct attachment *attachment, struct error *error)
{
	struct device device = attachment->binding.device;

	device_name_remove(device);
	/* Once detached, the index may have gone to another program. */
	if (device.driver->inspect(device.index).mark != device_mark(&attachment->plate.export))
		return 0;
	return device.driver->remove(device.index, error);
}

int attachment_remove(struct attachment *attachment, struct error *error)
{
	struct device device = attachment->binding.device;
	int err = remove_device(attachment, error);

	device.driver->tidy(device.index);
	return err;
}

int attachment_remove_if_unused(struct attachment *attachment, struct error *error)
{
	struct device device = attachment->binding.device;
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
	device.driver->tidy(device.index);
	return err;
}
