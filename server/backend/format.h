/* Knows other programs' image formats by their first bytes. We serve those bytes as they are. */
#pragma once

#include "server/backend/source.h"

/* Warns of a source that begins like one of them. */
void format_warn(const struct source *source, uint8_t *bounce);
