/*
 * A note in the state directory that a configured image has existed. If that image is gone later,
 * it counts as missing and `size` creates no blank one. Every call blocks.
 */
#pragma once

#include "common/state/state_store.h"
#include "server/export/export_settings.h"

struct image_note {
	bool is_wanted; /* `size` could create this source at any start */
	bool exists;
	struct error loss; /* if it exists: what to say of an image that is gone */
};

int image_note_find(const struct state_store *state_store, const struct export_settings *settings,
		    struct image_note *note, struct error *error);
int image_note_write(const struct state_store *state_store, const char *source,
		     struct error *error);
void image_note_remove(const struct state_store *state_store, const char *source);
