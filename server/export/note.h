/* Small facts in the state directory, each in a file named by its kind and key. Every call blocks.
 */
#pragma once

#include <limits.h>

#include "common/base/host.h"
#include "common/state/state_store.h"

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
