/*
 * The lowest filter. It always remembers where the latest writes went. For a move it also lists
 * every change to what has been copied, holds writes back while that list is long, and pauses I/O.
 */
#pragma once

#include "server/filter/filter.h"

enum {
	RECENT_WRITES = 32,
	CHANGES_MAX = 8192,
	CHANGE_BYTES_MIN = 16 * 1024, /* what the smallest write counts as, for the quota */
};

enum tracker_mode {
	TRACKER_OFF,
	TRACKER_LISTING,
	TRACKER_PAUSED, /* it lists too */
};

struct byte_range {
	uint64_t offset, length;
};

struct change_list {
	unsigned count;
	struct byte_range ranges[CHANGES_MAX];
};

struct write_tracker;

/* On any thread. */
struct write_tracker *write_tracker_create(void);
/* Once its disks are closed. */
void write_tracker_destroy(struct write_tracker *tracker);
struct filter *write_tracker_filter(struct write_tracker *tracker);

/* While no disk is open. An unused slot has no length. */
struct byte_range *write_tracker_recent(struct write_tracker *tracker);

/* The rest are for any thread. A mode other than TRACKER_OFF needs the filters in the path. */

/* Each I/O queue also changes over to the stack's present backend, before its next op. */
void write_tracker_set_mode(struct write_tracker *tracker, enum tracker_mode mode);
/* Whether every I/O queue is in that mode. In a pause, none has an op at the backend. */
bool write_tracker_is_settled(struct write_tracker *tracker);
/* Call this before reading up to `end`. Changes from there on are not listed. */
void write_tracker_set_frontier(struct write_tracker *tracker, uint64_t end);
/* Empties the list into `changes`, and lets writes of `quota_bytes` through until the next call. */
void write_tracker_take_changes(struct write_tracker *tracker, struct change_list *changes,
				uint64_t quota_bytes);
