/*
 * Tells one source from another by facts that outlast a reboot, which device numbers do not. Their
 * text is a format: if it changed, clients that wait through an upgrade would fail.
 */
#include <fcntl.h>
#include <glob.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "common/base/log.h"
#include "server/backend/file_backend.h"

struct facts {
	char text[1024];
	bool is_stable;   /* the text tells this source from any other at the same path */
	bool is_volatile; /* a reboot empties it */
};

static void describe_file(int fd, struct facts *facts)
{
	struct statfs file_system = {0};
	struct statx status = {0};
	long generation = 0;

	fstatfs(fd, &file_system);
	statx(fd, "", AT_EMPTY_PATH, STATX_INO | STATX_BTIME, &status);

	/* Inode numbers are reused at once; the generation and the time of birth are not. */
	bool has_generation = ioctl(fd, FS_IOC_GETVERSION, &generation) == 0;
	bool has_birth = status.stx_mask & STATX_BTIME;
	uint32_t type = (uint32_t)file_system.f_type;
	bool is_volatile = type == TMPFS_MAGIC || type == HUGETLBFS_MAGIC || type == RAMFS_MAGIC;

	text_append(facts->text, sizeof(facts->text), "inode %llu generation %ld ",
		    (unsigned long long)status.stx_ino, generation);
	if (has_birth)
		text_append(facts->text, sizeof(facts->text), "born %lld.%09u ",
			    (long long)status.stx_btime.tv_sec, status.stx_btime.tv_nsec);
	facts->is_stable = has_generation || has_birth || is_volatile;
	facts->is_volatile |= is_volatile;
}

/* `directory` is a block device's in sysfs. False if the attribute is missing or blank. */
static bool read_attribute(const char *directory, const char *name, char *value, size_t size)
{
	char path[PATH_MAX];

	text_format(path, sizeof(path), "%s/%s", directory, name);
	return host_read_text(path, value, size) == 0 && value[strspn(value, " ")] != '\0';
}

static bool add_attribute(const char *directory, const char *name, struct facts *facts)
{
	char value[256];

	if (!read_attribute(directory, name, value, sizeof(value)))
		return false;
	text_append(facts->text, sizeof(facts->text), "%s %s ", name, value);
	return true;
}

static void describe_loop(const char *directory, const char *backing_file, struct facts *facts)
{
	int fd = open(backing_file, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	struct stat status;

	if (fd >= 0 && fstat(fd, &status) == 0 && S_ISREG(status.st_mode))
		describe_file(fd, facts);
	add_attribute(directory, "loop/offset", facts);
	fd_close(&fd);
}

static bool is_ram_disk(const char *directory)
{
	char name[256];

	return read_attribute(directory, "uevent", name, sizeof(name)) &&
	       (strstr(name, "DEVNAME=ram") != NULL || strstr(name, "DEVNAME=zram") != NULL);
}

static void describe_whole_device(const char *directory, struct facts *facts)
{
	static const char *const unique_names[] = {
		"dm/uuid", "md/uuid", "wwid", "device/wwid", "serial", "device/serial",
	};
	char backing_file[PATH_MAX];

	if (is_ram_disk(directory)) {
		facts->is_volatile = true;
		facts->is_stable = add_attribute(directory, "diskseq", facts);
	} else if (read_attribute(directory, "loop/backing_file", backing_file,
				  sizeof(backing_file))) {
		describe_loop(directory, backing_file, facts);
	}
	for (size_t i = 0; !facts->is_stable && i < ARRAY_LENGTH(unique_names); i++)
		facts->is_stable = add_attribute(directory, unique_names[i], facts);
}

static void describe_device(const char *directory, struct facts *facts)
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
			struct facts facts = {0};

			describe_device(layer.gl_pathv[i], &facts);
			is_volatile |= facts.is_volatile;
		}
		globfree(&layer);
		text_append(pattern, sizeof(pattern), "/slaves/*");
	}
	return is_volatile;
}

static void find_partition_uuid(dev_t device, struct facts *facts)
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

static bool is_rotational(const char *directory)
{
	char value[8];

	return (read_attribute(directory, "queue/rotational", value, sizeof(value)) ||
		read_attribute(directory, "../queue/rotational", value, sizeof(value))) &&
	       value[0] == '1';
}

static void describe(struct file_backend *file, struct facts *facts)
{
	struct stat status = {0};
	char directory[64];

	fstat(file->fd, &status);

	dev_t device = file->kind == FILE_KIND_DEVICE ? status.st_rdev : status.st_dev;

	text_format(directory, sizeof(directory), "/sys/dev/block/%u:%u", major(device),
		    minor(device));
	file->backend.is_rotational = is_rotational(directory);
	if (file->kind != FILE_KIND_DEVICE) {
		describe_file(file->fd, facts);
		return;
	}
	describe_device(directory, facts);
	if (!facts->is_stable)
		find_partition_uuid(device, facts);
	facts->is_volatile |= rests_on_volatile_device(directory);
}

int identity_find(struct file_backend *file, const char *chosen_id, struct error *error)
{
	struct facts facts = {0};
	struct id boot_id = {0};

	if (file->kind == FILE_KIND_MEMORY) {
		file->backend.id = id_random();
		file->backend.is_volatile = true;
		return 0;
	}
	describe(file, &facts);
	if (chosen_id != NULL && !facts.is_volatile)
		facts.text[0] = '\0';
	if (chosen_id != NULL || !facts.is_stable) {
		/* Hashed first, so that no length cuts it short. */
		struct id name = id_of_text(chosen_id != NULL ? chosen_id : file->name);

		text_append(facts.text, sizeof(facts.text), "name %s ", id_text(&name).text);
	}
	if (chosen_id == NULL && !facts.is_stable)
		log_warning("%s has no uuid, serial number or the like, so clients know it by its "
			    "path and would not notice another disk there; give it an --id",
			    file->name);

	int err = facts.is_volatile ? host_boot_id(&boot_id, error) : 0;

	text_append(facts.text, sizeof(facts.text), "boot %s", id_text(&boot_id).text);
	file->backend.id = id_of_text(facts.text);
	file->backend.is_volatile = facts.is_volatile;
	return err;
}
