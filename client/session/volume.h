/* What a front end serves: one export, reached through a queue on each worker. */
#pragma once

#include <stdatomic.h>

#include "common/base/host.h"
#include "common/disk/disk.h"
#include "common/link/address.h"
#include "common/loop/loop.h"

enum {
	VOLUME_QUEUES_MAX = 64,
	VOLUME_POOL_BYTES_MIN = 512 * 1024,
};

struct volume_queue {
	struct loop *loop;
	struct disk *disk; /* takes reads and writes of any length that fits the pool */
	/*
	 * Registered memory. A front end either divides it and has all its data here, or leaves it
	 * alone: then data that is in no registered buffer is copied through it.
	 */
	uint8_t *pool;
	size_t pool_bytes;
};

struct volume {
	char name[EXPORT_NAME_BYTES];
	struct id id;
	_Atomic uint64_t size;      /* may grow */
	uint32_t block_bytes;       /* the smallest efficient write; any alignment works */
	struct block_limits limits; /* of the server's disk */
	bool is_read_only;
	bool is_rotational;
	unsigned queue_depth; /* how many operations each disk keeps in flight */
	unsigned queue_count;
	struct volume_queue queues[VOLUME_QUEUES_MAX];
};
