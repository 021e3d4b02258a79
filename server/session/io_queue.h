/* The server's end of one queue's link: on a worker, it turns requests into disk I/O and replies.
 */
#pragma once

#include "common/stats.h"
#include "common/wire/wire.h"
#include "server/backend/backend.h"

struct io_queue;

/* Called on the main loop. */
struct io_queue_events {
	void (*broken)(void *context, int code, const struct error *error);
	/* The backend is damaged, or the I/O queue has become quiet. */
	void (*changed)(void *context);
	/* Last. It is done with the link, the staging area and the backend, and is freed on return.
	 */
	void (*stopped)(void *context, struct io_queue *io_queue);
};

struct io_queue_setup {
	struct loop *main_loop, *worker;
	struct link *link;
	struct backend *backend;
	uint8_t *staging;
	size_t staging_bytes;
	const struct link_mr *staging_mr;
	unsigned depth;
	bool may_write;
	uint64_t features;
	struct io_stats *stats;
	const struct io_queue_events *events;
	void *context;
};

/* All of these are for the main loop. */

struct io_queue *io_queue_start(const struct io_queue_setup *setup);
/* Takes no more requests, and answers those that it has. */
void io_queue_finish(struct io_queue *io_queue);
/* Whether that is done. */
bool io_queue_is_quiet(const struct io_queue *io_queue);
/* Leaves the link at once, and waits for the disk. It reports no breakage now. Harmless to repeat.
 */
void io_queue_stop(struct io_queue *io_queue);
/* When the oldest request now on the disk arrived, or FOREVER. */
uint64_t io_queue_oldest_request(const struct io_queue *io_queue);
