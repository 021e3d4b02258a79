/* Facts about this machine and this process. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#include "common/base/error.h"

/* Names an export, a boot, a lease or a session. All zeroes means none. */
struct id {
	uint8_t bytes[16];
};

struct id_text {
	char text[2 * sizeof(struct id) + 1];
};

struct id id_random(void);
/* A hash of the text, so the same text gives the same id. */
struct id id_of_text(const char *facts);
struct id id_of_bytes(const void *bytes, size_t size);
/* Runs in constant time, since some ids are secrets. */
bool id_equal(const struct id *a, const struct id *b);
bool id_is_set(const struct id *id);
struct id_text id_text(const struct id *id);
bool id_parse(const char *text, struct id *id);

/* Changes when the kernel restarts, and with it the page cache. */
int host_boot_id(struct id *id, struct error *error);

unsigned host_cpu_count(void);
uint64_t host_ram_bytes(void);

/* The bytes that may be pinned, or UINT64_MAX. */
uint64_t host_memlock_limit(void);

/* Kept free for what the RDMA driver pins by itself, and for short-lived probes. */
#define MEMLOCK_RESERVE_BYTES (256 * KIB)

/* What our buffers and queues may pin: the memlock limit minus MEMLOCK_RESERVE_BYTES. */
uint64_t host_pinnable_bytes(void);

/* What this process has pinned, by the kernel's count, which includes the drivers' queues. */
uint64_t host_pinned_bytes(void);

/* The next step in every message about the memlock limit. */
#define MEMLOCK_ADVICE                                                                             \
	"raise it with 'ulimit -l', LimitMEMLOCK= in the unit, or /etc/security/limits.conf"

/* For the small files of /proc and /sys. Reading drops the final newline. */
int host_read_text(const char *path, char *text, size_t size);
int host_write_text(const char *path, const char *text);

/* Like mkdir -p, with the last directory private. */
int host_make_directory(const char *path, struct error *error);

/* The block devices that are mounted in this process's mount namespace. */

struct mount_entry {
	char source[PATH_MAX]; /* the device's node, with links resolved */
	dev_t device;
	char directory[PATH_MAX];
};

typedef bool mount_filter_fn(const struct mount_entry *mount, const void *context);

/* Blocks. Finds the first mount that `is_wanted` accepts. */
bool mount_find(mount_filter_fn *is_wanted, const void *context, struct mount_entry *mount);
