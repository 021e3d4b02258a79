/*
 * How long requests on one I/O queue wait behind each other, in the network and for the CPUs at its
 * ends: the usual time of a round trip, less the best. The server's disk is left out of both.
 */
#pragma once

#include "common/base/util.h"

/* Less is not worth a timer. More is an outage, which must not slow down what follows it. */
#define BACKLOG_MIN (10 * MICROSECOND)
#define BACKLOG_MAX MILLISECOND

enum {
	BACKLOG_SMOOTHING = 32 /* round trips */
};

struct backlog {
	uint64_t best; /* FOREVER at first */
	uint64_t excess;
};

static inline void backlog_note(struct backlog *backlog, uint64_t network_time)
{
	backlog->best = min_u64(backlog->best, network_time);

	uint64_t excess = min_u64(network_time - backlog->best, BACKLOG_MAX);

	backlog->excess = (backlog->excess * (BACKLOG_SMOOTHING - 1) + excess) / BACKLOG_SMOOTHING;
}

static inline uint64_t backlog_time(const struct backlog *backlog)
{
	return backlog->excess >= BACKLOG_MIN ? backlog->excess : 0;
}
