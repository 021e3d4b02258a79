#include "common/base/quantity.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

struct unit {
	const char *suffix;
	uint64_t factor;
};

/* `units` ends with a NULL suffix. */
static bool parse_with_unit(const char *text, const struct unit *units, uint64_t *value)
{
	char *suffix;

	if (!isdigit((unsigned char)text[0]))
		return false;
	errno = 0;
	uint64_t count = strtoull(text, &suffix, 10);

	if (errno != 0)
		return false;
	for (; units->suffix != NULL; units++)
		if (strcasecmp(suffix, units->suffix) == 0)
			return !__builtin_mul_overflow(count, units->factor, value);
	return false;
}

int number_parse(const char *text, uint64_t lowest, uint64_t highest, uint64_t *number,
		 struct error *error)
{
	static const struct unit none[] = {{"", 1}, {0}};

	if (parse_with_unit(text, none, number) && *number >= lowest && *number <= highest)
		return 0;
	return error_set(error, -EINVAL,
			 "'%s' is not valid; give a whole number from %" PRIu64 " to %" PRIu64,
			 text, lowest, highest);
}

int size_parse(const char *text, uint64_t *bytes, struct error *error)
{
	static const struct unit units[] = {
		{"", 1},    {"K", KIB},   {"KiB", KIB},     {"M", MIB},         {"MiB", MIB},
		{"G", GIB}, {"GiB", GIB}, {"T", KIB * GIB}, {"TiB", KIB * GIB}, {0},
	};
	static const struct unit unclear_units[] = {
		{"KB", 1}, {"MB", 1}, {"GB", 1}, {"TB", 1}, {0}};

	if (parse_with_unit(text, units, bytes) && *bytes <= INT64_MAX)
		return 0;
	if (parse_with_unit(text, unclear_units, bytes))
		return error_set(
			error, -EINVAL,
			"'%s' could count in powers of 1000 or of 1024; write %.*s for 1024, "
			"or give the number of bytes",
			text, (int)strlen(text) - 1, text);
	return error_set(error, -EINVAL,
			 "'%s' is not a size; give a whole number with K, M, G or T, such as 10G",
			 text);
}

int duration_parse(const char *text, uint64_t *duration, struct error *error)
{
	static const struct unit units[] = {
		{"", SECOND},       {"ms", MILLISECOND},  {"s", SECOND},
		{"m", 60 * SECOND}, {"h", 3600 * SECOND}, {0},
	};

	if (strcasecmp(text, "forever") == 0) {
		*duration = FOREVER;
		return 0;
	}
	if (parse_with_unit(text, units, duration))
		return 0;
	return error_set(error, -EINVAL,
			 "'%s' is not a time; give a whole number with ms, s or m, or 'forever'",
			 text);
}

/* `units` goes from large to small, and ends with a factor of 1. */
static struct quantity_text format_with_unit(uint64_t value, const struct unit *units)
{
	struct quantity_text result;

	while (value < units->factor && units->factor > 1)
		units++;
	text_format(result.text, sizeof(result.text), "%.*f %s", value % units->factor != 0,
		    (double)value / (double)units->factor, units->suffix);
	return result;
}

struct quantity_text size_text(uint64_t bytes)
{
	static const struct unit units[] = {
		{"TiB", KIB * GIB}, {"GiB", GIB}, {"MiB", MIB}, {"KiB", KIB}, {"bytes", 1},
	};

	return format_with_unit(bytes, units);
}

struct quantity_text duration_text(uint64_t duration)
{
	static const struct unit units[] = {
		{"h", 3600 * SECOND}, {"min", 60 * SECOND}, {"s", SECOND},
		{"ms", MILLISECOND},  {"us", MICROSECOND},  {"ns", 1},
	};

	if (duration == 0)
		return (struct quantity_text){"0 s"};
	if (duration == FOREVER)
		return (struct quantity_text){"forever"};
	return format_with_unit(duration, units);
}
