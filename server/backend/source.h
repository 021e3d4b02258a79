/*
 * An open source: the descriptor behind a backend, and what is known of it. Opening fills it in.
 * After that only its size, its fatal error, the length of its mapping and what serves pins change.
 */
#pragma once

#include <limits.h>
#include <pthread.h>
#include <sys/types.h>

#include "server/backend/backend.h"

struct source;

/* What differs between a file, a block device and memory. backend.c has the table of them. */
struct source_type {
	/* Whether SOURCE, as the operator wrote it, is of this type. NULL for the last. */
	bool (*matches)(const char *text);
	/* Finds what open() would refuse, as far as that shows without opening anything. */
	int (*check)(const struct backend_settings *settings, struct error *error);
	/* Opens or creates it, and locks it. Sets `fd`, `kind`, and the backend's size and limits.
	 */
	int (*open)(struct source *source, const struct backend_settings *settings,
		    struct error *error);
	/* Sets the backend's id, is_volatile and is_rotational. `chosen_id` is --id, or NULL. */
	int (*identify)(struct source *source, const char *chosen_id, struct error *error);
	/* Gives its present size. It never waits for a disk or a network. */
	int (*measure)(const struct source *source, uint64_t *size);
	/* NULL for a type whose space is all allocated. */
	struct backend_space (*measure_space)(const struct source *source);
};

extern const struct source_type file_source_type, device_source_type, memory_source_type;

/* Where its bytes are, which decides how I/O is done. */
enum source_kind {
	SOURCE_FILE, /* on a disk or a network */
	SOURCE_DEVICE,
	SOURCE_TMPFS,
	SOURCE_HUGETLBFS,
	SOURCE_MEMORY,
};

/* Address space that is set aside, of which the first `mapped_bytes` show the source. */
struct mapping {
	uint8_t *base;
	size_t mapped_bytes;
	size_t room_bytes;
};

struct source_watch {
	struct list node;
	int descriptor;
	struct task *opened;    /* NULL while nobody is to be told */
	atomic_uint open_count; /* of a device, by other programs */
};

/* A private copy of a file's last page. The kernel takes it away if the file is ever truncated. */
struct canary {
	uint32_t *page;
	_Atomic uint32_t value; /* that it holds; 0 while it is not set */
};

struct source {
	struct backend backend;
	const struct source_type *type;
	char name[PATH_MAX];
	enum source_kind kind;
	unsigned long file_system; /* its magic number */
	size_t page_bytes;         /* the huge page, on hugetlbfs */
	int fd;                    /* holds the locks */
	atomic_bool had_name;      /* not so a memfd, or a draft */
	atomic_bool is_hidden;     /* deleted, on a file system that renames it for that */
	int tail_fd;               /* buffered, for the partial last block of an O_DIRECT file */
	/* Of the disk below O_DIRECT. They may go out of date, so only speed depends on them. */
	bool has_cheap_fua, has_no_cache;
	uint32_t part_bytes;         /* the most that it takes in one request, or 0 */
	struct mapping mapping;      /* size.c's */
	struct source_watch watch;   /* pinning.c's */
	struct list lock_node;       /* lock.c's */
	bool fills_holes;            /* pinning.c's: for memory that is to be pinned */
	atomic_bool had_holes;       /* pinning.c's: since pins began */
	struct canary canary;        /* size.c's */
	pthread_mutex_t resize_lock; /* size.c's */
};

static inline struct source *source_of(struct backend *backend)
{
	return container_of(backend, struct source, backend);
}

/* Whether reads and writes never wait for a disk. */
static inline bool source_is_in_memory(const struct source *source)
{
	return source->kind != SOURCE_FILE && source->kind != SOURCE_DEVICE;
}

static inline bool source_has_failed(const struct source *source)
{
	return atomic_load(&source->backend.fatal_error) != BACKEND_OK;
}

/* Returns true for the first fatal error, which the caller then logs. */
static inline bool source_set_fatal_error(struct source *source,
					  enum backend_fatal_error fatal_error)
{
	enum backend_fatal_error expected = BACKEND_OK;

	return atomic_compare_exchange_strong(&source->backend.fatal_error, &expected, fatal_error);
}

static inline int errno_unless(bool has_succeeded)
{
	return has_succeeded ? 0 : -errno;
}

/* Opening a source by its path, with a message for each way in which that can fail. */

/* Returns a new descriptor for the same file, or a negative errno. */
int fd_reopen(int fd, int flags);

/*
 * `path_fd` is O_PATH, since to really open a FIFO or a tape just to examine it could hang.
 * Fails unless it is of `type`, which is S_IFREG or S_IFBLK.
 */
int path_check_type(int path_fd, mode_t type, struct error *error);
/* For --check: the type and the permissions of a path that exists. */
int path_check(const struct backend_settings *settings, struct error *error);

/* These return `err`. The first is for a path that leads nowhere, the second for a failed open. */
int path_explain_lookup(int err, struct error *error);
int path_explain_refusal(const struct source *source, int path_fd, int err, struct error *error);

/* A block device's attributes in sysfs. */

struct sysfs_directory {
	char path[64];
};

struct sysfs_directory sysfs_directory_of(dev_t device);
/* Returns false if the attribute is missing or blank. */
bool sysfs_read(const char *directory, const char *name, char *value, size_t size);
/* An attribute of its request queue, which a partition shares with its disk. 0 if there is none. */
uint32_t sysfs_queue_number(const char *directory, const char *name);
/* Whether it is known to have no volatile write cache. */
bool sysfs_is_write_through(const char *directory);

static inline bool sysfs_is_rotational(const char *directory)
{
	return sysfs_queue_number(directory, "rotational") == 1;
}

/*
 * Tells one source from another by facts that outlast a reboot, which device numbers do not. Their
 * text is a format: if it changed, clients that wait through an upgrade would fail.
 */

struct identity_facts {
	char text[1024];
	bool is_stable;   /* the text tells this source from any other at the same path */
	bool is_volatile; /* a reboot empties it */
};

/* Adds the facts of an inode. */
void identity_describe_file(int fd, struct identity_facts *facts);
/* Sets the backend's id, source_id and is_volatile. `chosen_id` is --id, or NULL. */
int identity_from_facts(struct source *source, const struct identity_facts *facts,
			const char *chosen_id, struct error *error);

/* Checks that an open source's path still leads to it, and saves one that has been deleted. */

/* These two never wait for a disk or a network. */
bool place_has_name(const struct source *source);
bool place_is_deleted(const struct source *source);

/* See backend.h. */
enum backend_place place_locate(struct backend *backend, struct error *problem);
int place_rescue(struct backend *backend, struct error *error);

/*
 * Keeps other users off a source, by the convention that qemu and its tools follow: a lock on one
 * byte announces a use, and a lock on another forbids that use to everybody else. An OFD lock lasts
 * as long as any I/O on its descriptor, even after the process was killed.
 */

/* Fails with -EBUSY if another program uses the source in a way that conflicts with ours. */
int lock_source(struct source *source, struct error *error);
/* After -EBUSY. If a killed server holds it, rewrites the error and returns -EINPROGRESS. */
int lock_explain_holder(int path_fd, struct error *error);
/* Closes its descriptor, whether it was locked or not. */
void lock_close_source(struct source *source);

/* What memory:SIZE, which is a file with no name, shares with other files. */

int file_publish(struct backend *backend, struct error *error);

/* Allocating a source that lives in RAM, without running the host out of memory. */

/*
 * What can be taken without swapping, and within this process's control group. The kernel counts
 * the page cache in, even what is pinned of it.
 */
uint64_t ram_available_bytes(void);
/* Allocates every page of the first `size` bytes of a source in memory, extending it if need be. */
int ram_allocate(const struct source *source, uint64_t size, struct error *error);
uint64_t ram_missing_bytes(const struct source *source, uint64_t size);

/* Shows a source in memory. One that has no write(), or no need of it, is kept mapped whole. */

/* Maps a range over reserved address space at `start`, which is NULL if none could be had. */
int mapping_show(const struct source *source, void *start, uint64_t offset, size_t length,
		 bool is_writable, struct error *error);

/* These are for the whole mapping, and succeed for a source that needs none. */
int mapping_open(struct source *source, struct error *error);
void mapping_close(struct source *source);

/* Growth, and noticing a shrink. */

/* Sets the fatal error if the source has shrunk. It never waits for a disk or a network. */
void size_detect_shrink(struct source *source);
/* These block. The first adopts the size of a source that has grown. */
void size_check(struct backend *backend);
int size_grow(struct source *source, uint64_t size, struct error *error);

/* While the canary is set, a shrink shows even if the file has grown again since. */
int size_set_canary(struct source *source, struct error *error);
void size_clear_canary(struct source *source);
void size_free_canary(struct source *source);

/*
 * Blocking reads and writes, at any alignment. Only memory:SIZE is copied through its mapping. A
 * mapped file would raise SIGBUS when full or shrunk, allocate the holes that are read, and count
 * as our resident memory.
 */

enum {
	BOUNCE_BYTES = 64 * 1024
};

/* With O_DIRECT, `bounce` is a page-aligned buffer of that size. */
int transfer_read(const struct source *source, uint8_t *data, uint64_t offset, size_t length,
		  uint8_t *bounce);
int transfer_write(const struct source *source, const uint8_t *data, uint64_t offset, size_t length,
		   uint8_t *bounce);
/* Where the partial last block of an O_DIRECT file begins; the size, if there is none. */
uint64_t transfer_tail_offset(const struct source *source);

/* The commands that move no payload: trim, zero, cache and extents. All of them block. */

/* `bounce` is as for transfer_write(). */
int space_trim(const struct source *source, const struct disk_op *op);
int space_zero(const struct source *source, const struct disk_op *op, uint8_t *bounce);
int space_cache(const struct source *source, const struct disk_op *op);
int space_extents(struct source *source, struct disk_op *op);

/*
 * Notices that another program opens a source. The kernel queues the event before that open()
 * returns, and so before the program can drop a page.
 */

int watch_source(struct backend *backend, struct loop *loop, struct task *opened,
		 struct error *error);
void unwatch_source(struct backend *backend, bool is_last);
bool source_may_have_been_opened(struct backend *backend);

/* Decides how much of a source may be pinned, and maps its parts. See backend.h for each call. */

/* Sets backend->pinning. Fails only for --data-path one-sided. */
int pinning_choose(struct source *source, const struct backend_settings *settings,
		   struct error *error);

int pinning_map_part(struct backend *backend, uint64_t offset, uint32_t bytes,
		     bool holes_are_cached, void **base, struct error *error);
void pinning_unmap_part(struct backend *backend, void *base, uint32_t bytes);
int pinning_begin(struct backend *backend, struct error *error);
/* Before a write, which could fill the holes that pinning_end() looks for. It never blocks. */
void pinning_note_holes(struct source *source);
void pinning_end(struct backend *backend, bool has_unsure_writes);
