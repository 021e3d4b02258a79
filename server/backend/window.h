/* Decides whether a backend has a window for the one-sided path, and keeps its mapping. */
#pragma once

#include "server/backend/source.h"

/* Chooses the data path, and maps the source if that or its kind calls for it. */
int window_open(struct source *source, const struct backend_settings *settings,
		struct error *error);
/* Both succeed where nothing is mapped. */
int window_check_room(const struct source *source, uint64_t size, struct error *error);
int window_extend(struct source *source, uint64_t size, struct error *error);
void window_close(struct source *source);
