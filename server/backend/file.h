/* What memory:SIZE, which is a file with no name, shares with other files. */
#pragma once

#include "server/backend/source.h"

int file_publish(struct backend *backend, struct error *error);
int file_measure(const struct source *source, uint64_t *size);
