/*
 * The sources that an export has had, and how the latest was left. With that, a server refuses a
 * copy that is short, stale or left behind.
 */
#pragma once

#include "common/state/state_json.h"
#include "server/export/contents.h"
#include "server/session/env.h"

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
