/*
 * A virtio block device on a volume. Each of its queues runs on one of the volume's workers, which
 * copies the data between the guest's memory and its pool. These calls are for the main loop.
 */
#pragma once

#include <linux/virtio_blk.h>
#include <pthread.h>

#include "client/session/volume.h"
#include "client/vhost/ring.h"
#include "common/base/arena.h"

enum {
	BLOCK_QUEUES_MAX = 256 /* qemu wants one for each of the guest's CPUs */
};

struct block_queue {
	/* The owner may set these, and owns the descriptors, which are -1 if there are none. */
	struct ring ring;
	int call_fd, error_fd;
	bool is_enabled;

	struct block_worker *worker;
	bool is_started;
	int new_kick_fd; /* until the worker takes it */
	int kick_fd;
	struct watch kicks;
	struct block_request *requests; /* by head */
	unsigned request_count;         /* in flight */
};

struct block_worker {
	struct block_device *device;
	const struct volume_queue *volume_queue;
	pthread_mutex_t lock;
	struct arena arena;
	struct block_chunk *chunks; /* by their first page in the pool */
	struct list waiting;        /* requests that need space in the pool */
	struct list ended;          /* chunks */
	bool is_settling;
	struct task run;
	struct task wake, settle, flush; /* from the main loop */
	struct task answer;              /* to it */
};

/* Change it, its queues or its memory only between block_lock() and block_unlock(). */
struct block_device {
	struct guest_memory memory;
	uint64_t features; /* that the guest has accepted */
	bool is_paused;
	unsigned queue_count; /* no later queue has been used */
	struct block_queue queues[BLOCK_QUEUES_MAX];
	atomic_bool is_broken; /* by a bad ring, until every queue has stopped */
	struct error fault;

	const struct volume *volume;
	uint32_t sector_bytes;
	struct loop *main_loop;
	struct block_worker workers[VOLUME_QUEUES_MAX];
	struct wait_group answers;
	struct disk_op flush;
};

void block_init(struct block_device *device, struct loop *main_loop, const struct volume *volume,
		uint32_t sector_bytes);
/* Once it has been abandoned, and has settled. */
void block_destroy(struct block_device *device);

uint64_t block_offered_features(const struct block_device *device);
struct virtio_blk_config block_config(const struct block_device *device);

/* Keeps the workers out. Unlocking has them look at their queues again. */
void block_lock(struct block_device *device);
void block_unlock(struct block_device *device);

/* These need the lock. */

/* Takes over `kick_fd`. A started queue only gets that descriptor. */
void block_start_queue(struct block_queue *queue, int kick_fd);
/* It takes no more requests, and finishes those that it has. */
void block_stop_queue(struct block_queue *queue);
/* After a change of the memory, or of a ring's addresses. */
void block_map_queues(struct block_device *device);
/* Stops every queue, and never touches this guest's memory again. */
void block_abandon(struct block_device *device);

/* These defer `done`. Only one may be under way. */

/* Waits until no stopped queue has a request on the disk. */
void block_settle(struct block_device *device, struct task *done);
void block_flush(struct block_device *device, struct task *done);
