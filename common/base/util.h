/* Units, arithmetic and allocation that every part uses. */
#pragma once

#include <assert.h>
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

/* Times and durations are nanoseconds in a uint64_t. */
#define MICROSECOND ((uint64_t)1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)
#define FOREVER UINT64_MAX

#define BIT(number) (1U << (number))
#define ARRAY_LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

#ifndef container_of
#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#endif

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

static inline uint64_t round_down(uint64_t value, uint64_t unit)
{
	return value - value % unit;
}

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
	return round_down(value + unit - 1, unit);
}

/* Whether [offset, offset + length) lies within [0, size), with no sum that could wrap. */
static inline bool range_fits(uint64_t offset, uint64_t length, uint64_t size)
{
	return offset <= size && length <= size - offset;
}

/* A sum that stops at FOREVER. */
static inline uint64_t time_add(uint64_t time, uint64_t duration)
{
	return duration > FOREVER - time ? FOREVER : time + duration;
}

uint64_t clock_now(void);

/* Zeroed memory for bookkeeping. If there is none, a program ends and the library waits. */
void *allocate(size_t size) __attribute__((malloc, returns_nonnull));

/* Copies as much as fits, and always terminates. */
void text_copy(char *to, size_t size, const char *from);
void text_format(char *to, size_t size, const char *format, ...) PRINTF_LIKE(3);
void text_append(char *to, size_t size, const char *format, ...) PRINTF_LIKE(3);

/* Closes *fd unless it is negative, and sets it to -1. */
void fd_close(int *fd);

/* A switch that may be left unset, so that a default can apply. */

enum toggle {
	TOGGLE_DEFAULT,
	TOGGLE_ON,
	TOGGLE_OFF,
};

/* Makes a peer's text safe to show in a log or on a terminal. */

/* Copies as much as fits, writing control characters and bytes that are not UTF-8 as \xNN. */
void text_escape(char *to, size_t size, const char *from);
