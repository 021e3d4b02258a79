/* A store holds an export's bytes: a file, a block device or memory. */
#pragma once

#include <stdatomic.h>
#include <string.h>

#include "common/base/host.h"
#include "common/block_limits.h"
#include "common/disk.h"
#include "common/loop/loop.h"

enum data_path {
	DATA_PATH_AUTO,
	DATA_PATH_ONE_SIDED,
	DATA_PATH_STAGED,
};

enum store_cache {
	STORE_CACHE_DEFAULT = -1,
	STORE_CACHE_WRITEBACK,
	STORE_CACHE_NONE,
};

struct store_settings {
	const char *source; /* a path, or memory:SIZE */
	const char *id;     /* replaces the identity that the source has; or NULL */
	uint64_t size;      /* creates a missing file; 0 for never */
	bool must_exist;    /* whatever the size */
	bool is_read_only;
	enum data_path data_path;
	enum store_cache cache;
	/* The most that a window may be, given the memlock limit; UINT64_MAX for no limit. */
	uint64_t pinnable_bytes;
};

static inline bool source_is_memory(const char *source)
{
	return strncmp(source, "memory:", strlen("memory:")) == 0;
}

/* The whole store, mapped, for the one-sided path. It stays in place when the store grows. */
struct store_window {
	void *base; /* NULL if the store is staged */
	bool is_writable;
	char why_staged[256]; /* for `auto`: why there is none, as a clause */
};

/* Why acknowledged writes may be gone. Once set it stays, and the store's disks fail all I/O. */
enum store_damage {
	STORE_INTACT,
	STORE_SYNC_FAILED,
	STORE_SHRUNK,
};

/* What shows that a file was written to. All zeroes for a source on which that cannot be relied. */
struct store_stamp {
	uint64_t size;
	uint64_t modified; /* in nanoseconds */
};

/* Where a source is, as against the path that it was opened by. */
enum store_place {
	STORE_IN_PLACE,
	STORE_MOVED,   /* a restart would not find it */
	STORE_DELETED, /* its data ends when the store is closed */
};

struct store;

struct store_ops {
	/* On `loop`'s own thread. Close a disk only when it is idle, and not from within done(). */
	struct disk *(*open_disk)(struct store *store, struct loop *loop);
	void (*close_disk)(struct disk *disk);

	/* The rest may block, and may be called from any thread. */

	/* As DISK_FLUSH: one sync at a time, and a failure damages the store. */
	int (*sync)(struct store *store);
	/* Adopts the size of a source that has grown; one that has shrunk damages the store. */
	void (*check_size)(struct store *store);
	int (*grow)(struct store *store, uint64_t size, struct error *error);
	/* Takes the stamp, and then syncs it with the data. May be NULL. */
	struct store_stamp (*durable_stamp)(struct store *store);
	/* Unless the source is in place, says so and how to rescue it. May be NULL. */
	enum store_place (*locate)(struct store *store, struct error *trouble);
	void (*close)(struct store *store);
};

struct store {
	const struct store_ops *ops;
	/*
	 * The same after a restart, a reboot and growth, and different for another file at the same
	 * path. A volatile store's changes whenever its contents are lost, even with --id.
	 */
	struct id id;
	_Atomic uint64_t size;
	_Atomic enum store_damage damage;
	uint32_t block_bytes; /* the smallest write that needs no read first */
	struct block_limits limits;
	bool is_read_only;
	bool is_rotational;
	bool is_volatile; /* memory, tmpfs: a sync makes nothing durable */
	bool is_direct;   /* O_DIRECT */
	bool was_created;
	struct store_stamp first_stamp;
	struct store_window window;
};

/*
 * Blocks. Locks the source, and fails with -EBUSY if somebody else has it, or with -EINPROGRESS if
 * a killed server's writes are still under way: the caller may try again.
 */
int store_open(const struct store_settings *settings, struct store **store, struct error *error);

/* Finds what store_open() would refuse, as far as that shows without opening the source. */
int source_check(const struct store_settings *settings, struct error *error);
