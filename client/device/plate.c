#include "client/device/plate.h"

#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Not in a service's runtime directory, which goes when the service does. */
#define PLATE_DIRECTORY "/run/rdma-nbd-devices"

static int open_plate(struct device device, int flags)
{
	char path[64];

	text_format(path, sizeof(path), PLATE_DIRECTORY "/%s%u", device.driver->node_prefix,
		    device.index);
	return open(path, flags | O_CLOEXEC, 0600);
}

static int cannot_write(int err, struct error *error)
{
	return error_set(error, err,
			 "cannot write in " PLATE_DIRECTORY ": %s; make that directory writable",
			 strerror(-err));
}

int plate_lock(struct device device, int *fd, struct error *error)
{
	struct flock lock = {.l_type = F_WRLCK};
	int err = host_make_directory(PLATE_DIRECTORY, error);

	if (err < 0)
		return err;
	if (*fd < 0)
		*fd = open_plate(device, O_RDWR | O_CREAT);
	if (*fd < 0)
		return cannot_write(-errno, error);
	if (fcntl(*fd, F_SETLK, &lock) == 0)
		return 0;
	fd_close(fd);
	return error_set(error, -EBUSY,
			 "%s has a running client, process %d; detach it, or pick another device",
			 device_path(device).text, (int)plate_holder(device));
}

struct plate plate_read(int fd)
{
	struct plate plate = {0};

	if (pread(fd, &plate, sizeof(plate), 0) < 0)
		return (struct plate){0};
	plate.refusal[sizeof(plate.refusal) - 1] = '\0';
	return plate;
}

int plate_write(int fd, const struct plate *plate, struct error *error)
{
	ssize_t count = pwrite(fd, plate, sizeof(*plate), 0);

	return count == sizeof(*plate) ? 0 : cannot_write(count < 0 ? -errno : -ENOSPC, error);
}

struct plate plate_of(struct device device)
{
	int fd = open_plate(device, O_RDONLY);
	struct plate plate = fd >= 0 ? plate_read(fd) : (struct plate){0};

	fd_close(&fd);
	return plate;
}

pid_t plate_holder(struct device device)
{
	struct flock lock = {.l_type = F_WRLCK};
	int fd = open_plate(device, O_RDONLY);
	bool is_held = fd >= 0 && fcntl(fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;

	fd_close(&fd);
	if (!is_held)
		return 0;
	return lock.l_pid > 0 ? lock.l_pid : -1;
}

size_t plate_list(struct device **devices)
{
	size_t count = 0;
	glob_t plates;

	*devices = NULL;
	if (glob(PLATE_DIRECTORY "/*", 0, NULL, &plates) != 0)
		return 0;
	*devices = allocate(plates.gl_pathc * sizeof(**devices));
	for (size_t i = 0; i < plates.gl_pathc; i++) {
		struct device_text node;
		struct error ignored;

		text_format(node.text, sizeof(node.text), "/dev/%s", basename(plates.gl_pathv[i]));
		count += device_parse(node.text, &(*devices)[count], &ignored) == 0;
	}
	globfree(&plates);
	return count;
}
