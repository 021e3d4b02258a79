/* Makes a peer's text safe to show in a log or on a terminal. */
#pragma once

#include <stddef.h>

/* Copies as much as fits, writing control characters and bytes that are not UTF-8 as \xNN. */
void text_escape(char *to, size_t size, const char *from);
