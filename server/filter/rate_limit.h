/*
 * A filter that limits requests and bytes a second, for a whole export and for each of its clients.
 * Clients that compete for the export's limit get equal shares, whatever their queue depths.
 */
#pragma once

#include "server/filter/filter.h"

#define RATE_BURST_DEFAULT (100 * MILLISECOND)

/* A second's worth. 0 means no limit. */
struct rate {
	unsigned iops;
	uint64_t bytes;
};

struct rate_limits {
	struct rate export, client;
	uint64_t burst; /* allowance that goes unused is saved up for at most this long */
};

static inline bool rate_limits_are_set(const struct rate_limits *limits)
{
	return limits->export.iops > 0 || limits->export.bytes > 0 || limits->client.iops > 0 ||
	       limits->client.bytes > 0;
}

bool rate_limits_equal(const struct rate_limits *a, const struct rate_limits *b);

struct rate_limiter;

/* On any thread. It starts with no limits. The other calls are for `main_loop`. */
struct rate_limiter *rate_limiter_create(struct loop *main_loop);
/* Once its disks are closed. */
void rate_limiter_destroy(struct rate_limiter *limiter);
struct filter *rate_limiter_filter(struct rate_limiter *limiter);

/* It applies at once, also to the requests that are waiting. */
void rate_limiter_set(struct rate_limiter *limiter, const struct rate_limits *limits);
/* How many requests have had to wait. */
uint64_t rate_limiter_delayed_count(struct rate_limiter *limiter);
