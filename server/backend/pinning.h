/* Decides how much of a source may be pinned, and maps its parts. See backend.h for each call. */
#pragma once

#include "server/backend/source.h"

/* Sets backend->pinning. Fails only for --data-path one-sided. */
int pinning_choose(struct source *source, const struct backend_settings *settings,
		   struct error *error);

int pinning_map_part(struct backend *backend, uint64_t offset, uint32_t bytes,
		     bool holes_are_cached, void **base, struct error *error);
void pinning_unmap_part(struct backend *backend, void *base, uint32_t bytes);
int pinning_begin(struct backend *backend, struct error *error);
/* Before a write, which could fill the holes that pinning_end() looks for. It never blocks. */
void pinning_note_holes(struct source *source);
void pinning_end(struct backend *backend, bool has_unsure_writes);
