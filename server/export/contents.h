/* Copies, compares and samples the bytes of backends. Every call blocks. */
#pragma once

#include "server/backend/backend.h"
#include "server/filter/write_tracker.h"

enum {
	SPREAD_SAMPLES = 32,
	SAMPLES_MAX = RECENT_WRITES + SPREAD_SAMPLES,
};

struct sample {
	struct byte_range range;
	struct id hash;
};

/*
 * The latest writes come first. A stale copy lacks those, and one that was cut short lacks some of
 * the rest, which are spread over the data.
 */
struct samples {
	unsigned count;
	struct sample items[SAMPLES_MAX];
};

/* `recent` has RECENT_WRITES ranges. There are no samples if the backend cannot be read. */
void contents_sample(struct backend *backend, const struct byte_range *recent,
		     struct samples *samples);
/* These are false too if a backend cannot be read. */
bool contents_match(struct backend *backend, const struct samples *samples);
/* `copy` may be longer. */
bool contents_equal(struct backend *original, struct backend *copy);
/* Of a device, which has no holes, it reads only both ends. */
bool contents_are_blank(struct backend *backend);
/* Makes all of it a hole. False if that fails. */
bool contents_erase(struct backend *backend);

struct copy {
	struct backend *from, *to;
	bool is_blank;       /* the ranges hold only zeroes in `to` */
	uint64_t done_bytes; /* counts what was read or written, but no holes that were skipped */
};

/* Zeroes become holes. So does what lies beyond the end of `from`. */
int contents_copy(struct copy *copy, struct byte_range range, struct error *error);
/* The length of the hole at `offset`, or of some of it; 0 if there is data. */
uint64_t contents_hole_bytes(struct backend *backend, uint64_t offset);
