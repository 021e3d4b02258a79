/* What the files of this directory share: the open source behind a backend. */
#pragma once

#include <limits.h>
#include <pthread.h>
#include <sys/types.h>

#include "server/backend/backend.h"

enum file_kind {
	FILE_KIND_REGULAR,
	FILE_KIND_DEVICE,
	FILE_KIND_TMPFS,
	FILE_KIND_HUGETLBFS,
	FILE_KIND_MEMORY,
};

enum {
	/* The pool threads that one backend may hold up. Each has a bounce buffer for O_DIRECT. */
	POOL_SLOTS = 32,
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
struct range_lock {
	pthread_mutex_t lock;
	struct list payloads_awaiting_slot, others_awaiting_slot;
	struct list awaiting_range;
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

struct file_backend {
	struct backend backend;
	char name[PATH_MAX];
	enum file_kind kind;
	unsigned long file_system; /* its magic number */
	int fd;                    /* holds the locks */
	int tail_fd;               /* buffered, for the partial last block of an O_DIRECT file */
	int pulse_fd;              /* holds the lock that says that we are alive */
	size_t page_bytes;         /* the huge page, on hugetlbfs */
	uint8_t *bounce_buffers;
	struct mapping mapping;
	pthread_mutex_t resize_lock;
	struct range_lock range_lock;
	struct syncer syncer;
};

static inline struct file_backend *file_backend_of(struct backend *backend)
{
	return container_of(backend, struct file_backend, backend);
}

/* Whether reads and writes never wait for a disk. */
static inline bool file_is_in_memory(const struct file_backend *file)
{
	return file->kind != FILE_KIND_REGULAR && file->kind != FILE_KIND_DEVICE;
}

/* A pin keeps the pages that it found, so nothing may then take a page out of the source. */
static inline bool file_may_be_pinned(const struct file_backend *file)
{
	return file->backend.window.base != NULL;
}

static inline bool file_has_failed(const struct file_backend *file)
{
	return atomic_load(&file->backend.fatal_error) != BACKEND_OK;
}

static inline int errno_unless(bool has_succeeded)
{
	return has_succeeded ? 0 : -errno;
}

/* source.c */

/* Opens or creates the source and locks it. Sets the descriptor, the medium and the size. */
int source_open(struct file_backend *file, const struct backend_settings *settings,
		struct error *error);
/* Gives a new descriptor for the same file, or a negative errno. */
int source_reopen(int fd, int flags);

/* lock.c */

int source_lock(struct file_backend *file, struct error *error);
/* For a source that is in use: -EINPROGRESS and a new sentence if by a killed server, or -EBUSY. */
int source_explain_holder(int path_fd, struct error *error);
/* The sentence for a device that could not be opened exclusively. */
int device_explain_busy(const char *name, dev_t device, struct error *error);

/* memory.c */

int memory_parse_size(const char *text, uint64_t *size, struct error *error);
int memory_open(struct file_backend *file, const char *size_text, struct error *error);
/* What can be taken without swapping, and within this process's control group. */
uint64_t memory_available_bytes(void);
/* Allocates every page of the first `size` bytes of a source in memory, extending it if need be. */
int memory_allocate(const struct file_backend *file, uint64_t size, struct error *error);
uint64_t memory_missing_bytes(const struct file_backend *file, uint64_t size);

/* identity.c */

/* Sets the backend's id, is_volatile and is_rotational. */
int identity_find(struct file_backend *file, const char *chosen_id, struct error *error);

/* window.c */

/* Chooses the data path, and maps the source if that or its medium calls for it. */
int window_open(struct file_backend *file, const struct backend_settings *settings,
		struct error *error);
/* Both succeed where nothing is mapped. */
int window_check_room(const struct file_backend *file, uint64_t size, struct error *error);
int window_extend(struct file_backend *file, uint64_t size, struct error *error);
void window_close(struct file_backend *file);

/* size.c */

/* Never waits for a disk or a network. */
int size_measure(const struct file_backend *file, uint64_t *size);
/* Damages the backend if the source has shrunk. Never waits either. */
void size_detect_shrink(struct file_backend *file);
void size_check(struct backend *backend);
int size_grow(struct backend *backend, uint64_t size, struct error *error);
/* True for the first damage, which the caller then logs. */
bool file_set_fatal_error(struct file_backend *file, enum backend_fatal_error fatal_error);

/* sync.c */

int sync_now(struct backend *backend);
/* Also the file's times, which the data does not need. */
int sync_with_times(struct backend *backend);

/* place.c */

enum backend_place place_locate(struct backend *backend, struct error *trouble);

/* format.c */

/* Warns of a source that begins like another program's image format. */
void format_warn(const struct file_backend *file);

/* disk.c */

struct disk *file_disk_open(struct backend *backend, struct loop *loop);
void file_disk_close(struct disk *interface);

/* batch.c */

enum {
	BATCH_OPS_MAX = 64
};

/* Tries reads and writes of a tmpfs file. Gives a bit for each that is done; do the rest singly. */
uint64_t batch_transfer(const struct file_backend *file, struct disk_op *const *ops,
			unsigned count);

/* transfer.c and space.c. These block; `bounce` is a pool slot's buffer, for O_DIRECT. */

int transfer_read(const struct file_backend *file, uint8_t *data, uint64_t offset, size_t length,
		  uint8_t *bounce);
int transfer_write(const struct file_backend *file, const uint8_t *data, uint64_t offset,
		   size_t length, uint8_t *bounce);
/* Where the partial last block of an O_DIRECT file begins; the size, if there is none. */
uint64_t transfer_tail_offset(const struct file_backend *file);

int space_trim(const struct file_backend *file, const struct disk_op *op);
int space_zero(const struct file_backend *file, const struct disk_op *op, uint8_t *bounce);
int space_cache(const struct file_backend *file, const struct disk_op *op);
int space_extents(struct file_backend *file, struct disk_op *op);
