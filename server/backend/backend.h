/* A backend holds an export's bytes: a file, a block device or memory. */
#pragma once

#include <stdatomic.h>
#include <string.h>

#include "common/base/host.h"
#include "common/disk/disk.h"
#include "common/loop/loop.h"

enum data_path {
	DATA_PATH_AUTO,
	DATA_PATH_ONE_SIDED,
	DATA_PATH_STAGED,
};

enum backend_cache {
	BACKEND_CACHE_DEFAULT = -1,
	BACKEND_CACHE_WRITEBACK,
	BACKEND_CACHE_NONE,
};

struct backend_settings {
	const char *source; /* a path, or memory:SIZE */
	const char *id;     /* replaces the identity that the source has; or NULL */
	uint64_t size;      /* creates a missing file; 0 for never */
	bool must_exist;    /* overrides `size`: nothing is created */
	bool is_draft;      /* a file that is created may have no name until publish() */
	bool is_read_only;
	enum data_path data_path;
	enum backend_cache cache;
	/* The most that can be pinned, given the memlock limit; UINT64_MAX for no limit. */
	uint64_t pinnable_bytes;
};

/* The SIZE of memory:SIZE, or NULL for a path. */
static inline const char *source_memory_size(const char *source)
{
	size_t length = strlen("memory:");

	return strncmp(source, "memory:", length) == 0 ? source + length : NULL;
}

static inline bool source_is_memory(const char *source)
{
	return source_memory_size(source) != NULL;
}

enum pin_mode {
	PIN_NOTHING,
	PIN_HOT_PARTS, /* of the page cache, within the budget */
	PIN_EVERYTHING,
};

#define WHY_STAGED_OVER_TCP "only RDMA reads the page cache one-sided"

/* How much of it the one-sided path may reach. */
struct backend_pinning {
	enum pin_mode mode;
	bool is_writable;
	bool keeps_pages; /* even through a trim or zero */
	uint64_t least_part_bytes;
	uint64_t folio_bytes; /* a trim or zero may drop all of any aligned piece that it touches */
	char why_staged[512]; /* for `auto`: why it is PIN_NOTHING */
};

/* Why acknowledged writes may be gone. Once set it stays, and the backend's disks fail all I/O. */
enum backend_fatal_error {
	BACKEND_OK,
	BACKEND_SYNC_FAILED,
	BACKEND_SHRUNK,
	BACKEND_PAGES_DROPPED, /* by another program, under one-sided writes */
};

/* Whether the path by which a source was opened still leads to it. */
enum backend_place {
	BACKEND_IN_PLACE,
	BACKEND_MOVED,   /* a restart would not find it */
	BACKEND_DELETED, /* its data ends when the backend is closed */
};

/* Of a regular file, which may be sparse. */
struct backend_space {
	bool is_known;
	uint64_t allocated_bytes;
	uint64_t free_bytes; /* on its file system, for a user who is not root */
};

/* What a disk's caller knows that can make its I/O cheaper. */
struct disk_hints {
	void *buffer; /* holds the data of every op, until the disk is closed */
	size_t buffer_bytes;
	bool copies_payloads; /* the loop's own thread moves them over the network */
};

struct backend;

struct backend_ops {
	/* On `loop`'s own thread. Close a disk only when it is idle, and not from within done(). */
	struct disk *(*open_disk)(struct backend *backend, struct loop *loop);
	void (*close_disk)(struct disk *disk);
	/* Before the disk's first op. May be NULL. */
	void (*advise_disk)(struct disk *disk, const struct disk_hints *hints);

	/* The rest may block, and may be called from any thread. */

	/* As DISK_FLUSH: one sync at a time, and a failure is a fatal error. */
	int (*sync)(struct backend *backend);
	/* Adopts the size of a source that has grown; a shrink is a fatal error. */
	void (*check_size)(struct backend *backend);
	int (*grow)(struct backend *backend, uint64_t size, struct error *error);
	/* Unless the source is in place, says so and how to rescue it. May be NULL. */
	enum backend_place (*locate)(struct backend *backend, struct error *trouble);
	/* Copies a deleted source, with no I/O under way. Always fails, and says where it went. */
	int (*rescue)(struct backend *backend, struct error *error);
	/* With no I/O under way: the image format whose header it has, or NULL. May be NULL. */
	const char *(*find_format)(struct backend *backend);
	/* After a failed sync the page cache holds data that the disk lacks. May be NULL. */
	void (*drop_cache)(struct backend *backend);
	/* May be NULL. */
	struct backend_space (*measure_space)(struct backend *backend);
	/* Carries out one op here and now. A change needs the backend to have no open disk. */
	int (*perform)(struct backend *backend, struct disk_op *op);
	/* Gives a draft its name, durably. Does nothing to another source. */
	int (*publish)(struct backend *backend, struct error *error);
	void (*close)(struct backend *backend);

	/* The rest are for pins (server/pins/pins.h), and are not used with PIN_NOTHING. */

	/* On `loop`. From now on another program's open sets `was_opened`, and defers `opened`. */
	int (*watch)(struct backend *backend, struct loop *loop, struct task *opened,
		     struct error *error);
	/* On that loop; clears `was_opened`. Call it with `is_last` before the close. */
	void (*unwatch)(struct backend *backend, bool is_last);
	/* From any thread, and never blocks. True too while the loop has yet to hear of an open. */
	bool (*may_have_been_opened)(struct backend *backend);

	/* These block. Errors are clauses, which follow "staged because". */

	/* While watched. Fails unless no other program can drop a page without a new open. */
	int (*begin_pins)(struct backend *backend, struct error *error);
	/* Once nothing is pinned. Writes that may have gone to dropped pages are a fatal error. */
	void (*end_pins)(struct backend *backend, bool has_unsure_writes);
	/* With PIN_HOT_PARTS, `base` is NULL if a pin would have to read from the disk. */
	int (*map_part)(struct backend *backend, uint64_t offset, uint32_t bytes,
			bool holes_are_cached, void **base, struct error *error);
	void (*unmap_part)(struct backend *backend, void *base, uint32_t bytes);
};

struct backend {
	const struct backend_ops *ops;
	/*
	 * The same after a restart, a reboot and growth, and different for another file at the same
	 * path. A volatile backend's changes whenever its contents are lost, even with --id.
	 */
	struct id id;
	/* What `id` would be without --id. It is unset where moves of the export are not followed.
	 */
	struct id source_id;
	_Atomic uint64_t size;
	_Atomic enum backend_fatal_error fatal_error;
	uint32_t block_bytes; /* the smallest write that needs no read first */
	struct block_limits limits;
	bool is_read_only;
	bool is_device;
	bool is_known_by_path; /* nothing else tells it from another source */
	bool is_rotational;
	bool is_volatile; /* memory, tmpfs: a sync makes nothing durable */
	bool is_direct;   /* O_DIRECT */
	bool can_stall;   /* its I/O may block the loop that submits it */
	bool was_created; /* under its name, so not while it is a draft */
	bool is_draft;
	struct backend_pinning pinning;
	atomic_bool was_opened; /* see watch() */
};

/*
 * Blocks. Locks the source, and fails with -EBUSY if somebody else has it, or with -EINPROGRESS if
 * a killed server's writes are still under way: the caller may try again.
 */
int backend_open(const struct backend_settings *settings, struct backend **backend,
		 struct error *error);

/* The id of a backend with that --id, unless it is volatile. */
struct id backend_hash_id(const char *text);

/* Finds what backend_open() would refuse, as far as that shows without opening the source. */
int source_check(const struct backend_settings *settings, struct error *error);
