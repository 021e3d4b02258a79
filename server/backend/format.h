/* Knows other programs' image formats by their headers. We would serve those bytes as they are. */
#pragma once

#include "server/backend/source.h"

/* The format's name, or NULL. */
const char *format_find(const struct source *source, uint8_t *bounce);
