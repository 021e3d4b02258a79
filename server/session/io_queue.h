/* The server's end of one queue's link: on a worker, it turns requests into disk I/O and replies.
 */
#pragma once

#include "common/stats.h"
#include "common/wire/wire.h"
#include "server/backend/store.h"

struct server_lane;

/* Called on the home loop. */
struct server_lane_events {
	void (*broken)(void *context, int code, const struct error *error);
	/* The store is damaged, or the lane has become quiet. */
	void (*changed)(void *context);
	/* Last. It is done with the link, the staging area and the store, and is freed on return.
	 */
	void (*stopped)(void *context, struct server_lane *lane);
};

struct server_lane_setup {
	struct loop *home, *worker;
	struct link *link;
	struct store *store;
	uint8_t *staging;
	size_t staging_bytes;
	const struct link_region *staging_region;
	unsigned depth;
	bool may_write;
	uint64_t features;
	struct io_stats *stats;
	const struct server_lane_events *events;
	void *context;
};

/* All of these are for the home loop. */

struct server_lane *server_lane_start(const struct server_lane_setup *setup);
/* Takes no more requests, and answers those that it has. */
void server_lane_finish(struct server_lane *lane);
/* Whether that is done. */
bool server_lane_is_quiet(const struct server_lane *lane);
/* Leaves the link at once, and waits for the disk. It reports no breakage now. Harmless to repeat.
 */
void server_lane_stop(struct server_lane *lane);
/* When the oldest request now on the disk arrived, or FOREVER. */
uint64_t server_lane_oldest_request(const struct server_lane *lane);
