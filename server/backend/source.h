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
	atomic_bool is_hidden; /* place.c's: deleted, on a file system that renames it for that */
	int tail_fd;           /* buffered, for the partial last block of an O_DIRECT file */
	/* Of the disk below O_DIRECT. They may go out of date, so only speed depends on them. */
	bool has_cheap_fua, has_no_cache;
	uint32_t part_bytes;         /* the most that it takes in one request, or 0 */
	struct mapping mapping;      /* mapping.c's */
	struct source_watch watch;   /* watch.c's */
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
