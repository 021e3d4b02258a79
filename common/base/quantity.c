#include "common/base/quantity.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
	DECIMALS_MAX = 6,     /* so that no fraction of a unit overflows */
	SIZE_GRAIN = 4 << 10, /* so that 1.1G is a whole number of sectors */
};

struct unit {
	const char *suffix;
	uint64_t factor;
};

/* Each list goes from large to small. Of two names for a unit, messages use the first. */
static const struct unit size_units[] = {
	{"TiB", KIB *GIB}, {"T", KIB *GIB}, {"GiB", GIB}, {"G", GIB}, {"MiB", MIB}, {"M", MIB},
	{"KiB", KIB},      {"K", KIB},      {"bytes", 1}, {"", 1},    {0},
};
static const struct unit time_units[] = {
	{"h", 3600 * SECOND}, {"min", 60 * SECOND}, {"m", 60 * SECOND}, {"s", SECOND}, {"", SECOND},
	{"ms", MILLISECOND},  {"us", MICROSECOND},  {"ns", 1},          {0},
};

/* Moves `text` past the digits. Fails if there are none, or too many. */
static bool take_digits(const char **text, uint64_t *number)
{
	char *end;

	if (!isdigit((unsigned char)**text))
		return false;
	errno = 0;
	*number = strtoull(*text, &end, 10);
	*text = end;
	return errno == 0;
}

/*
 * Reads "10G", "1.5G" or "1.5 GiB". A fraction of a large unit is rounded up to a multiple of
 * `grain`. A fraction of a small one must come out whole.
 */
static bool parse_with_unit(const char *text, const struct unit *unit, uint64_t grain,
			    uint64_t *value)
{
	uint64_t whole, numerator = 0, denominator = 1;

	if (!take_digits(&text, &whole))
		return false;
	if (*text == '.') {
		const char *digit = ++text;

		if (!take_digits(&text, &numerator) || text - digit > DECIMALS_MAX)
			return false;
		for (; digit < text; digit++)
			denominator *= 10;
	}
	if (text[0] == ' ' && text[1] != '\0')
		text++;
	while (unit->suffix != NULL && strcasecmp(text, unit->suffix) != 0)
		unit++;
	if (unit->suffix == NULL)
		return false;

	uint64_t scaled = numerator * unit->factor;

	if (unit->factor <= grain && scaled % denominator != 0)
		return false;

	uint64_t step = unit->factor > grain ? grain : 1;
	uint64_t fraction = (scaled + denominator * step - 1) / (denominator * step) * step;

	return !__builtin_mul_overflow(whole, unit->factor, value) &&
	       !__builtin_add_overflow(*value, fraction, value);
}

int number_parse(const char *text, uint64_t lowest, uint64_t highest, uint64_t *number,
		 struct error *error)
{
	const char *rest = text;

	if (take_digits(&rest, number) && *rest == '\0' && *number >= lowest && *number <= highest)
		return 0;
	return error_set(error, -EINVAL,
			 "'%s' is not valid; give a whole number from %" PRIu64 " to %" PRIu64,
			 text, lowest, highest);
}

int size_parse(const char *text, uint64_t *bytes, struct error *error)
{
	static const struct unit unclear_units[] = {
		{"KB", MIB}, {"MB", MIB}, {"GB", MIB}, {"TB", MIB}, {0}};

	if (parse_with_unit(text, size_units, SIZE_GRAIN, bytes) && *bytes <= INT64_MAX)
		return 0;
	if (parse_with_unit(text, unclear_units, 1, bytes))
		return error_set(
			error, -EINVAL,
			"'%s' could count in powers of 1000 or of 1024; write %.*s for 1024, "
			"or give the number of bytes",
			text, (int)strlen(text) - 1, text);
	return error_set(error, -EINVAL,
			 "'%s' is not a size; give a number with K, M, G or T, such as 10G or 1.5T",
			 text);
}

int duration_parse(const char *text, uint64_t *duration, struct error *error)
{
	if (strcasecmp(text, "forever") == 0) {
		*duration = FOREVER;
		return 0;
	}
	if (parse_with_unit(text, time_units, 1, duration))
		return 0;
	return error_set(error, -EINVAL,
			 "'%s' is not a time; give a number with ms, s, m or h, or 'forever'",
			 text);
}

static struct quantity_text format_with_unit(uint64_t value, const struct unit *units)
{
	struct quantity_text result;

	while (value < units->factor && units->factor > 1)
		units++;
	assert(units->factor > 0); /* each list has a unit of 1 */
	text_format(result.text, sizeof(result.text), "%.*f %s", value % units->factor != 0,
		    (double)value / (double)units->factor, units->suffix);
	return result;
}

struct quantity_text size_text(uint64_t bytes)
{
	return format_with_unit(bytes, size_units);
}

struct quantity_text duration_text(uint64_t duration)
{
	if (duration == 0)
		return (struct quantity_text){"0 s"};
	if (duration == FOREVER)
		return (struct quantity_text){"forever"};
	return format_with_unit(duration, time_units);
}
