#include "common/base/host.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/capability.h>
#include <mntent.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/util.h"

struct id id_random(void)
{
	struct id id;

	random_fill(&id, sizeof(id));
	return id;
}

struct id id_of_text(const char *facts)
{
	return id_of_bytes(facts, strlen(facts));
}

struct id id_of_bytes(const void *bytes, size_t size)
{
	uint8_t digest[SHA256_DIGEST_LENGTH];
	struct id id;

	while (SHA256(bytes, size, digest) == NULL)
		log_fatal_or_pause("OpenSSL has no SHA-256; check its configuration");
	memcpy(id.bytes, digest, sizeof(id.bytes));
	return id;
}

bool id_equal(const struct id *a, const struct id *b)
{
	return CRYPTO_memcmp(a, b, sizeof(*a)) == 0;
}

bool id_is_set(const struct id *id)
{
	return !id_equal(id, &(struct id){0});
}

struct id_text id_text(const struct id *id)
{
	struct id_text result;

	for (size_t i = 0; i < sizeof(id->bytes); i++)
		text_format(result.text + 2 * i, 3, "%02x", id->bytes[i]);
	return result;
}

bool id_parse(const char *text, struct id *id)
{
	size_t size;

	return OPENSSL_hexstr2buf_ex(id->bytes, sizeof(id->bytes), &size, text, '\0') == 1 &&
	       size == sizeof(id->bytes);
}

int host_boot_id(struct id *id, struct error *error)
{
	static const char path[] = "/proc/sys/kernel/random/boot_id";
	char text[64];
	int err = host_read_text(path, text, sizeof(text));

	if (err < 0)
		return error_set(error, err, "cannot read %s: %s; mount /proc", path,
				 strerror(-err));
	*id = id_of_text(text);
	return 0;
}

unsigned host_cpu_count(void)
{
	cpu_set_t cpus;

	if (sched_getaffinity(0, sizeof(cpus), &cpus) != 0)
		return (unsigned)sysconf(_SC_NPROCESSORS_ONLN);
	return (unsigned)CPU_COUNT(&cpus);
}

/* In any other user namespace, as in a rootless container, CAP_IPC_LOCK lifts no limit. */
static bool is_in_initial_user_namespace(void)
{
	const ino_t initial_inode = 0xeffffffd; /* the kernel's PROC_USER_INIT_INO */
	struct stat status;

	return stat("/proc/self/ns/user", &status) != 0 || status.st_ino == initial_inode;
}

static bool may_lock_any_amount(void)
{
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};

	return syscall(SYS_capget, &header, sets) == 0 && (sets[0].effective & BIT(CAP_IPC_LOCK)) &&
	       is_in_initial_user_namespace();
}

uint64_t host_ram_bytes(void)
{
	return (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
}

uint64_t host_memlock_limit(void)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_MEMLOCK, &limit);
	return limit.rlim_cur == RLIM_INFINITY || may_lock_any_amount() ? UINT64_MAX
									: limit.rlim_cur;
}

uint64_t host_pinnable_bytes(void)
{
	uint64_t limit = host_memlock_limit();

	return limit == UINT64_MAX ? limit : limit - min_u64(limit, MEMLOCK_RESERVE_BYTES);
}

uint64_t host_pinned_bytes(void)
{
	char text[4096] = "";

	host_read_text("/proc/self/status", text, sizeof(text));

	const char *line = strstr(text, "\nVmPin:");

	return line != NULL ? strtoull(line + strlen("\nVmPin:"), NULL, 10) * KIB : 0;
}

int host_read_text(const char *path, char *text, size_t size)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return -errno;

	ssize_t length = read(fd, text, size - 1);
	int err = length < 0 ? -errno : 0;

	close(fd);
	if (length > 0 && text[length - 1] == '\n')
		length--;
	text[length > 0 ? length : 0] = '\0';
	return err;
}

int host_write_text(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY | O_CLOEXEC);
	int err = fd < 0 || write(fd, text, strlen(text)) < 0 ? -errno : 0;

	fd_close(&fd);
	return err;
}

int host_make_directory(const char *path, struct error *error)
{
	char part[PATH_MAX];

	text_copy(part, sizeof(part), path);
	for (char *slash = strchr(part, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
		*slash = '\0';
		if (slash[1] != '\0')
			mkdir(part, 0755); /* a failure shows below */
		*slash = '/';
	}
	if (mkdir(part, 0700) != 0 && errno != EEXIST)
		return error_set(error, -errno,
				 "cannot create the directory %s: %s; create it, or choose another",
				 path, strerror(errno));
	return 0;
}

/* The block devices that are mounted in this process's mount namespace. */

/* Looks only at sources in /dev, since any other path may lie on a file system that hangs. */
static bool describe(const struct mntent *line, struct mount_entry *mount)
{
	struct stat status;

	if (strncmp(line->mnt_fsname, "/dev/", strlen("/dev/")) != 0 ||
	    realpath(line->mnt_fsname, mount->source) == NULL || stat(mount->source, &status) < 0)
		return false;
	mount->device = status.st_rdev;
	text_copy(mount->directory, sizeof(mount->directory), line->mnt_dir);
	return true;
}

bool mount_find(mount_filter_fn *is_wanted, const void *context, struct mount_entry *mount)
{
	FILE *table = setmntent("/proc/self/mounts", "re");
	char strings[2 * PATH_MAX];
	struct mntent line;
	bool is_found = false;

	if (table == NULL)
		return false;
	while (!is_found && getmntent_r(table, &line, strings, sizeof(strings)) != NULL)
		is_found = describe(&line, mount) && is_wanted(mount, context);
	endmntent(table);
	return is_found;
}
