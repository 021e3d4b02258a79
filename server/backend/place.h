/* Checks that an open source's path still leads to it, and saves one that has been deleted. */
#pragma once

#include "server/backend/source.h"

/* These two never wait for a disk or a network. */
bool place_has_name(const struct source *source);
bool place_is_deleted(const struct source *source);

/* See backend.h. */
enum backend_place place_locate(struct backend *backend, struct error *problem);
int place_rescue(struct backend *backend, struct error *error);
