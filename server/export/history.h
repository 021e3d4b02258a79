/*
 * The sources that an export has had, and how the latest was left. With that, a server refuses a
 * copy that is short, stale or left behind.
 */
#pragma once

#include <limits.h>

#include "common/base/host.h"
#include "common/json/json.h"
#include "common/state/store.h"
#include "server/backend/backend.h"
#include "server/filter/write_tracker.h"
#include "server/session/env.h"

/* Copies, compares and samples the bytes of backends. Every call blocks. */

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

/* Small facts in the state directory, each in a file named by its kind and key. Every call blocks.
 */

struct note {
	bool exists;
	struct id id;         /* if it was written with one */
	char place[PATH_MAX]; /* for messages */
};

int note_read(const struct state_store *store, const char *kind, const char *key, struct note *note,
	      struct error *error);
/* `id` may be NULL. */
int note_write(const struct state_store *store, const char *kind, const char *key,
	       const struct id *id, struct error *error);
void note_remove(const struct state_store *store, const char *kind, const char *key);

enum {
	HISTORY_SOURCES_MAX = 64
};

struct source_history {
	/* The source_id of each, oldest first. Release 0.2.0 lists them only after a move. */
	struct id ids[HISTORY_SOURCES_MAX];
	unsigned count;
	/* Of the latest. */
	char path[PATH_MAX];
	uint64_t size;
	struct samples samples; /* from its last clean close */
	bool are_samples_current;
};

void history_put(json_object *fields, const struct source_history *history);
bool history_get(json_object *fields, struct source_history *history);

/* Whether the export has moved away from that source. */
bool history_has_left(const struct source_history *history, const struct id *source_id);
/* Whether that is its latest source. */
bool history_is_at(const struct source_history *history, const struct id *source_id);
/* Whether the export has had a source before, and this is another. */
bool history_is_new_source(const struct source_history *history, const struct backend *backend);
/* Makes it the latest source. */
void history_note_source(struct source_history *history, const struct backend *backend,
			 const char *path);

/* Blocks. Opens a source only to look at it. NULL if that fails. */
struct backend *history_open_source(const struct server_world *world, const char *path);
/* Blocks. Fails with -ESTALE unless the backend, which is a new source, has the export's data. */
int history_check_copy(const struct source_history *history, const struct server_world *world,
		       struct backend *backend, const char *path, struct error *error);
