/*
 * Tells whether any acknowledged write is not yet known to be durable. Writes are grouped into
 * numbered periods, and sending a flush ends a period. All queues share one tracker, but only the
 * first write of a period changes it, so that they do not fight over its cache line.
 */
#pragma once

#include <stdatomic.h>

#include "common/base/util.h"

struct flush_tracker {
	_Atomic uint64_t written; /* the latest period that has a write */
	_Atomic uint64_t ended;   /* the latest for which a flush has been sent */
	_Atomic uint64_t flushed; /* the latest for which one has succeeded */
};

static inline void raise_to(_Atomic uint64_t *value, uint64_t least)
{
	uint64_t seen = atomic_load(value);

	while (seen < least && !atomic_compare_exchange_weak(value, &seen, least))
		continue;
}

/* For a write that the server has answered, before its caller hears of that. */
static inline void flush_tracker_note_write(struct flush_tracker *tracker)
{
	raise_to(&tracker->written, atomic_load(&tracker->ended) + 1);
}

/* Just before a flush is sent. Returns the period that it covers. */
static inline uint64_t flush_tracker_begin_flush(struct flush_tracker *tracker)
{
	uint64_t period = atomic_load(&tracker->written);

	raise_to(&tracker->ended, period);
	return period;
}

static inline void flush_tracker_end_flush(struct flush_tracker *tracker, uint64_t period)
{
	raise_to(&tracker->flushed, period);
}

static inline bool flush_tracker_is_dirty(const struct flush_tracker *tracker)
{
	return atomic_load(&tracker->flushed) < atomic_load(&tracker->written);
}
