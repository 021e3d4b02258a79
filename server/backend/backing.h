/* What the files of this directory share: the open source behind a store. */
#pragma once

#include <limits.h>
#include <pthread.h>
#include <sys/types.h>

#include "server/backend/store.h"

enum medium {
	MEDIUM_FILE,
	MEDIUM_DEVICE,
	MEDIUM_TMPFS,
	MEDIUM_HUGETLBFS,
	MEDIUM_MEMORY,
};

enum {
	/* The helper threads that one store may hold up. Each has a bounce buffer for O_DIRECT. */
	HELPER_SLOTS = 32,
	/* Of those, the ones that trims and the like must leave to reads and writes. */
	PAYLOAD_SLOTS = 8,
	BOUNCE_BYTES = 64 * 1024,
};

/* Address space that is set aside, of which the first `mapped_bytes` show the source. */
struct mapping {
	uint8_t *base;
	size_t mapped_bytes;
	size_t room_bytes;
	bool is_writable;
};

/* See gate.c. */
struct gate {
	pthread_mutex_t lock;
	struct list payloads_awaiting_slot, others_awaiting_slot;
	struct list awaiting_claim;
	struct list sharing;
	struct list excluding;
	uint32_t busy_slots;  /* a bit for each */
	unsigned other_count; /* of those, held by requests with no payload */
};

/* See sync.c. */
struct syncer {
	pthread_mutex_t turn; /* held for the whole of a sync */
	pthread_mutex_t lock; /* guards the rest */
	struct list waiting;
	bool has_leader;
};

struct backing {
	struct store store;
	char name[PATH_MAX];
	enum medium medium;
	unsigned long file_system; /* its magic number */
	int fd;                    /* holds the locks */
	int tail_fd;               /* buffered, for the partial last block of an O_DIRECT file */
	int pulse_fd;              /* holds the lock that says that we are alive */
	size_t page_bytes;         /* the huge page, on hugetlbfs */
	uint8_t *bounce_buffers;
	struct mapping mapping;
	pthread_mutex_t resize_lock;
	struct gate gate;
	struct syncer syncer;
};

static inline struct backing *backing_of(struct store *store)
{
	return container_of(store, struct backing, store);
}

/* Whether reads and writes never wait for a disk. */
static inline bool backing_is_in_memory(const struct backing *backing)
{
	return backing->medium != MEDIUM_FILE && backing->medium != MEDIUM_DEVICE;
}

/* A pin keeps the pages that it found, so nothing may then take a page out of the source. */
static inline bool backing_may_be_pinned(const struct backing *backing)
{
	return backing->store.window.base != NULL;
}

static inline bool backing_is_damaged(const struct backing *backing)
{
	return atomic_load(&backing->store.damage) != STORE_INTACT;
}

static inline int errno_unless(bool has_succeeded)
{
	return has_succeeded ? 0 : -errno;
}

/* source.c */

/* Opens or creates the source and locks it. Sets the descriptor, the medium and the size. */
int source_open(struct backing *backing, const struct store_settings *settings,
		struct error *error);
/* Gives a new descriptor for the same file, or a negative errno. */
int source_reopen(int fd, int flags);

/* lock.c */

int source_lock(struct backing *backing, struct error *error);
/* For a source that is in use: -EINPROGRESS and a new sentence if by a killed server, or -EBUSY. */
int source_explain_holder(int path_fd, struct error *error);
/* The sentence for a device that could not be opened exclusively. */
int device_explain_busy(const char *name, dev_t device, struct error *error);

/* memory.c */

int memory_parse_size(const char *text, uint64_t *size, struct error *error);
int memory_open(struct backing *backing, const char *size_text, struct error *error);
/* What can be taken without swapping, and within this process's control group. */
uint64_t memory_available_bytes(void);
/* Allocates every page of the first `size` bytes of a source in memory, extending it if need be. */
int memory_allocate(const struct backing *backing, uint64_t size, struct error *error);
uint64_t memory_missing_bytes(const struct backing *backing, uint64_t size);

/* identity.c */

/* Sets the store's id, is_volatile and is_rotational. */
int identity_find(struct backing *backing, const char *chosen_id, struct error *error);

/* window.c */

/* Chooses the data path, and maps the source if that or its medium calls for it. */
int window_open(struct backing *backing, const struct store_settings *settings,
		struct error *error);
/* Both succeed where nothing is mapped. */
int window_check_room(const struct backing *backing, uint64_t size, struct error *error);
int window_extend(struct backing *backing, uint64_t size, struct error *error);
void window_close(struct backing *backing);

/* size.c */

/* Never waits for a disk or a network. */
int size_measure(const struct backing *backing, uint64_t *size);
/* Damages the store if the source has shrunk. Never waits either. */
void size_detect_shrink(struct backing *backing);
void size_check(struct store *store);
int size_grow(struct store *store, uint64_t size, struct error *error);
/* True for the first damage, which the caller then logs. */
bool backing_damage(struct backing *backing, enum store_damage damage);

/* sync.c */

int sync_now(struct store *store);
/* Also the file's times, which the data does not need. */
int sync_with_times(struct store *store);

/* place.c */

enum store_place place_locate(struct store *store, struct error *trouble);

/* format.c */

/* Warns of a source that begins like another program's image format. */
void format_warn(const struct backing *backing);

/* disk.c */

struct disk *store_disk_open(struct store *store, struct loop *loop);
void store_disk_close(struct disk *interface);

/* batch.c */

enum {
	BATCH_OPS_MAX = 64
};

/* Tries reads and writes of a tmpfs file. Gives a bit for each that is done; do the rest singly. */
uint64_t batch_transfer(const struct backing *backing, struct disk_op *const *ops, unsigned count);

/* transfer.c and space.c. These block; `bounce` is a helper slot's buffer, for O_DIRECT. */

int transfer_read(const struct backing *backing, uint8_t *data, uint64_t offset, size_t length,
		  uint8_t *bounce);
int transfer_write(const struct backing *backing, const uint8_t *data, uint64_t offset,
		   size_t length, uint8_t *bounce);
/* Where the partial last block of an O_DIRECT file begins; the size, if there is none. */
uint64_t transfer_tail_offset(const struct backing *backing);

int space_trim(const struct backing *backing, const struct disk_op *op);
int space_zero(const struct backing *backing, const struct disk_op *op, uint8_t *bounce);
int space_cache(const struct backing *backing, const struct disk_op *op);
int space_extents(struct backing *backing, struct disk_op *op);
