/* The server's end of an I/O queue. On a worker, it turns requests into disk I/O and replies. */
#pragma once

#include "common/disk/stats.h"
#include "common/wire/wire.h"
#include "server/filter/filter.h"
#include "server/session/grants.h"

struct io_queue;

/* Called on the main loop. */
struct io_queue_events {
	void (*broken)(void *context, const struct error *error);
	/* The I/O queue has become idle, or the backend has a fatal error. */
	void (*changed)(void *context);
	/* Last. It no longer uses its link, staging area or disks, and is freed on return. */
	void (*stopped)(void *context);
};

struct io_queue_setup {
	struct loop *main_loop, *worker;
	struct link *link;
	const struct disk_stack *disks;
	struct pins *pins;
	struct grants *grants; /* NULL if its client gets none */
	struct id session;
	uint8_t *staging;
	size_t staging_bytes;
	const struct link_mr *staging_mr;
	unsigned depth;
	bool may_write;
	const struct io_queue_events *events;
	void *context;
};

/* io_stats_merge(), or a cheaper function that adds only what its caller needs. */
typedef void io_stats_adder(struct io_stats *sum, const struct io_stats *part);

/* All of these are for the main loop. */

struct io_queue *io_queue_start(const struct io_queue_setup *setup);
/* Takes no more requests, and answers those that it has. */
void io_queue_finish(struct io_queue *io_queue);
/* True once it has been told to finish and has no request on the disk. */
bool io_queue_is_idle(const struct io_queue *io_queue);
/* Leaves the link at once, waits for the disk, and then reports `stopped`. Harmless to repeat. */
void io_queue_stop(struct io_queue *io_queue);
/* When the oldest request now on the disk arrived, or FOREVER. */
uint64_t io_queue_oldest_request(const struct io_queue *io_queue);
const struct io_stats *io_queue_stats(const struct io_queue *io_queue);
