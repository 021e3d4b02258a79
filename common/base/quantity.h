/* Numbers, sizes and times as people write and read them. */
#pragma once

#include "common/base/error.h"

int number_parse(const char *text, uint64_t lowest, uint64_t highest, uint64_t *number,
		 struct error *error);
/* "4096", "64K", "1.5G": powers of 1024. */
int size_parse(const char *text, uint64_t *bytes, struct error *error);
/* "500ms", "30s", "10m", "forever"; a bare number is seconds. */
int duration_parse(const char *text, uint64_t *duration, struct error *error);

/* The parsers accept these. Returned by value, for use within one call: log_info("%s",
 * size_text(size).text). */
struct quantity_text {
	char text[32];
};

struct quantity_text size_text(uint64_t bytes);
struct quantity_text duration_text(uint64_t duration);
