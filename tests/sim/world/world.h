/* Virtual time and seeded chance. Everything in the simulation runs on one thread. */
#pragma once

#include "common/loop/loop.h"

#define FOR_EACH_IN(item, array, count)                                                            \
	for (typeof(&(array)[0]) item = (array); item < (array) + (count); item++)

void world_begin(uint64_t seed, bool is_traced);
/* Checks that nothing is still scheduled. */
void world_end(void);

uint64_t world_now(void);
/* What happens outside any process is a timer of the world; timer_stop() withdraws it. */
void world_schedule(struct timer *timer, uint64_t delay);
void world_run_for(uint64_t duration);
/* Stops where things are happening, which a span of time seldom does. */
void world_run_events(uint64_t count, uint64_t limit);
/* False if `limit` passed first. */
bool world_run_until(bool (*condition)(void), uint64_t limit);

/* A hash of all that has happened, to show that a seed replays. */
uint64_t world_fingerprint(void);

uint64_t chance_below(uint64_t bound);
uint64_t chance_between(uint64_t lowest, uint64_t highest);
bool chance_one_in(unsigned count);
/* Each order of magnitude is as likely as any other. */
uint64_t chance_scale(uint64_t lowest, uint64_t highest);
#define CHANCE_PICK(...)                                                                           \
	((const uint64_t[]){__VA_ARGS__})[chance_below(ARRAY_LENGTH(((uint64_t[]){__VA_ARGS__})))]

/* Until then, calls that may fail for want of memory, descriptors or disk space sometimes do. */
extern uint64_t shortage_until;
/* 0, or the failure of such a call. */
int shortage_strikes(const char *action, struct error *error);

extern bool world_is_traced;
void world_print(const char *who, const char *format, ...) PRINTF_LIKE(2);
#define trace(...) (world_is_traced ? world_print(__VA_ARGS__) : (void)0)

/* Says what went wrong, and aborts. */
_Noreturn void world_fail(const char *format, ...) PRINTF_LIKE(1);
#define require(condition, ...) ((condition) ? (void)0 : world_fail(__VA_ARGS__))

/* Zeroed memory that belongs to no process; free() takes it. */
void *world_allocate(size_t size) __attribute__((malloc, returns_nonnull));
