/* A block device as a source. */
#include <fcntl.h>
#include <glob.h>
#include <linux/fs.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/host.h"
#include "server/backend/source.h"

/* Opening. */

static dev_t device_number(int fd)
{
	struct stat status = {0};

	fstat(fd, &status);
	return status.st_rdev;
}

static bool is_mount_of(const struct mount_entry *mount, const void *device)
{
	return mount->device == *(const dev_t *)device;
}

static int explain_busy(const char *name, int path_fd, struct error *error)
{
	dev_t device = device_number(path_fd);
	struct mount_entry mount;

	if (mount_find(is_mount_of, &device, &mount))
		return error_set(error, -EBUSY, "it is mounted on %s; unmount it first",
				 mount.directory);
	return error_set(error, -EBUSY,
			 "it is in use: a partition of it is mounted, or another export, LVM, RAID "
			 "or swap holds it; release it first (see 'lsblk %s')",
			 name);
}

static bool is_write_protected(int device_fd)
{
	int is_protected = 0;

	return ioctl(device_fd, BLKROGET, &is_protected) == 0 && is_protected;
}

static int open_exclusively(struct source *source, int path_fd, struct error *error)
{
	bool is_read_only = source->backend.is_read_only;
	int err = path_check_type(path_fd, S_IFBLK, error);

	if (err < 0)
		return err;

	int fd = fd_reopen(path_fd, (is_read_only ? O_RDONLY : O_RDWR) | O_EXCL);

	if (fd == -EBUSY)
		return explain_busy(source->name, path_fd, error);
	if (fd < 0)
		return path_explain_refusal(source, path_fd, fd, error);
	source->fd = fd;
	if (!is_read_only && is_write_protected(fd))
		return path_explain_refusal(source, path_fd, -EROFS, error);
	return lock_source(source, error);
}

static int device_measure(const struct source *source, uint64_t *size)
{
	return errno_unless(ioctl(source->fd, BLKGETSIZE64, size) == 0);
}

static int examine(struct source *source, struct error *error)
{
	struct sysfs_directory sysfs = sysfs_directory_of(device_number(source->fd));
	struct block_limits *limits = &source->backend.limits;
	uint64_t size = 0;
	int err = device_measure(source, &size);

	if (err < 0)
		return error_set(error, err, "it cannot be examined: %s; check the kernel's log",
				 strerror(-err));
	source->backend.size = size;
	ioctl(source->fd, BLKSSZGET, &limits->logical_block_size);
	ioctl(source->fd, BLKPBSZGET, &limits->physical_block_size);
	ioctl(source->fd, BLKIOMIN, &limits->minimum_io_size);
	ioctl(source->fd, BLKIOOPT, &limits->optimal_io_size);
	/* Only whole pages are trimmed. */
	limits->discard_granularity = (uint32_t)max_u64(
		sysfs_queue_number(sysfs.path, "discard_granularity"), getpagesize());
	return 0;
}

static int device_open(struct source *source, const struct backend_settings *settings,
		       struct error *error)
{
	int path_fd = open(settings->source, O_PATH | O_CLOEXEC);

	if (path_fd < 0)
		return path_explain_lookup(-errno, error);
	source->kind = SOURCE_DEVICE;

	int err = open_exclusively(source, path_fd, error);

	if (err == -EBUSY)
		err = lock_explain_holder(path_fd, error);
	fd_close(&path_fd);
	return err < 0 ? err : examine(source, error);
}

/* Identity. In these, `directory` is a block device's in sysfs. */

static bool add_attribute(const char *directory, const char *name, struct identity_facts *facts)
{
	char value[256];

	if (!sysfs_read(directory, name, value, sizeof(value)))
		return false;
	text_append(facts->text, sizeof(facts->text), "%s %s ", name, value);
	return true;
}

static void describe_loop(const char *directory, const char *backing_file,
			  struct identity_facts *facts)
{
	int fd = open(backing_file, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	struct stat status;

	if (fd >= 0 && fstat(fd, &status) == 0 && S_ISREG(status.st_mode))
		identity_describe_file(fd, facts);
	add_attribute(directory, "loop/offset", facts);
	fd_close(&fd);
}

static bool is_ram_disk(const char *directory)
{
	char name[256];

	return sysfs_read(directory, "uevent", name, sizeof(name)) &&
	       (strstr(name, "DEVNAME=ram") != NULL || strstr(name, "DEVNAME=zram") != NULL);
}

static void describe_whole_device(const char *directory, struct identity_facts *facts)
{
	static const char *const unique_names[] = {
		"dm/uuid", "md/uuid", "wwid", "device/wwid", "serial", "device/serial",
	};
	char backing_file[PATH_MAX];

	if (is_ram_disk(directory)) {
		facts->is_volatile = true;
		facts->is_stable = add_attribute(directory, "diskseq", facts);
	} else if (sysfs_read(directory, "loop/backing_file", backing_file, sizeof(backing_file))) {
		describe_loop(directory, backing_file, facts);
	}
	for (size_t i = 0; !facts->is_stable && i < ARRAY_LENGTH(unique_names); i++)
		facts->is_stable = add_attribute(directory, unique_names[i], facts);
}

static void describe_device(const char *directory, struct identity_facts *facts)
{
	char whole[PATH_MAX];

	text_format(whole, sizeof(whole), "%s%s", directory,
		    add_attribute(directory, "start", facts) ? "/.." : "");
	describe_whole_device(whole, facts);
}

/* LVM or RAID over a RAM disk comes back with the same uuid, and nothing in it. */
static bool rests_on_volatile_device(const char *directory)
{
	char pattern[PATH_MAX];
	bool is_volatile = false;
	glob_t layer;

	text_format(pattern, sizeof(pattern), "%s/slaves/*", directory);
	while (!is_volatile && glob(pattern, 0, NULL, &layer) == 0) {
		for (size_t i = 0; i < layer.gl_pathc; i++) {
			struct identity_facts facts = {0};

			describe_device(layer.gl_pathv[i], &facts);
			is_volatile |= facts.is_volatile;
		}
		globfree(&layer);
		text_append(pattern, sizeof(pattern), "/slaves/*");
	}
	return is_volatile;
}

static void find_partition_uuid(dev_t device, struct identity_facts *facts)
{
	struct stat status;
	glob_t links;

	if (glob("/dev/disk/by-partuuid/*", 0, NULL, &links) != 0)
		return;
	for (size_t i = 0; !facts->is_stable && i < links.gl_pathc; i++) {
		facts->is_stable =
			stat(links.gl_pathv[i], &status) == 0 && status.st_rdev == device;
		if (facts->is_stable)
			text_append(facts->text, sizeof(facts->text), "%s ", links.gl_pathv[i]);
	}
	globfree(&links);
}

static int device_identify(struct source *source, const char *chosen_id, struct error *error)
{
	dev_t device = device_number(source->fd);
	struct sysfs_directory sysfs = sysfs_directory_of(device);
	struct identity_facts facts = {0};

	source->backend.is_rotational = sysfs_is_rotational(sysfs.path);
	describe_device(sysfs.path, &facts);
	if (!facts.is_stable)
		find_partition_uuid(device, &facts);
	facts.is_volatile |= rests_on_volatile_device(sysfs.path);
	return identity_from_facts(source, &facts, chosen_id, error);
}

static bool device_matches(const char *text)
{
	struct stat status;

	return stat(text, &status) == 0 && S_ISBLK(status.st_mode);
}

const struct source_type device_source_type = {
	.matches = device_matches,
	.check = path_check,
	.open = device_open,
	.identify = device_identify,
	.measure = device_measure,
};
