#include "tests/sim/world/world.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/random.h"
#include "common/loop/driver.h"

#define FIRST_MOMENT (1000 * SECOND)

bool world_is_traced;
uint64_t shortage_until;

static struct {
	struct loop loop; /* only its timers are used */
	uint64_t now;
	uint64_t chance;
} world;

/* SplitMix64. */
static uint64_t chance_next(void)
{
	uint64_t value = world.chance += 0x9e3779b97f4a7c15;

	value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
	value = (value ^ value >> 27) * 0x94d049bb133111eb;
	return value ^ value >> 31;
}

uint64_t chance_below(uint64_t bound)
{
	return chance_next() % bound;
}

uint64_t chance_between(uint64_t lowest, uint64_t highest)
{
	return lowest + chance_below(highest - lowest + 1);
}

bool chance_one_in(unsigned count)
{
	return chance_below(count) == 0;
}

uint64_t chance_scale(uint64_t lowest, uint64_t highest)
{
	uint64_t floor = lowest << chance_below(64 - (unsigned)__builtin_clzll(highest / lowest));

	return chance_between(floor, min_u64(2 * floor, highest));
}

int shortage_strikes(const char *action, struct error *error)
{
	if (world.now >= shortage_until || !chance_one_in(4))
		return 0;
	return error_set(error, -ENOMEM, "cannot %s during the shortage", action);
}

/* Takes the place of common/base/random.c. */
void random_fill(void *bytes, size_t size)
{
	for (size_t done = 0; done < size; done += sizeof(uint64_t)) {
		uint64_t value = chance_next();

		memcpy((char *)bytes + done, &value, min_u64(sizeof(value), size - done));
	}
}

uint64_t world_now(void)
{
	return world.now;
}

uint64_t world_fingerprint(void)
{
	return world.chance ^ world.now;
}

static uint64_t read_clock(struct loop *loop)
{
	return world.now;
}

void world_begin(uint64_t seed, bool is_traced)
{
	static const struct loop_driver driver = {.now = read_clock};

	world_is_traced = is_traced;
	shortage_until = 0;
	world.now = FIRST_MOMENT;
	world.chance = seed;
	world.chance = chance_next();
	loop_init(&world.loop, &driver);
}

void world_end(void)
{
	require(list_is_empty(&world.loop.timers), "something is still scheduled at the end");
}

void world_schedule(struct timer *timer, uint64_t delay)
{
	timer_start(timer, &world.loop, delay);
}

/* Runs the next event, unless it lies beyond `end`. */
static bool step(uint64_t end)
{
	struct timer *timer = list_first(&world.loop.timers, struct timer, node);
	bool is_due = timer != NULL && timer->deadline <= end;

	world.loop.now = world.now = is_due ? timer->deadline : end;
	if (is_due) {
		timer_stop(timer);
		timer->expired(timer);
	}
	return is_due;
}

void world_run_for(uint64_t duration)
{
	for (uint64_t end = world.now + duration; step(end);)
		continue;
}

void world_run_events(uint64_t count, uint64_t limit)
{
	for (uint64_t end = world.now + limit; count > 0 && step(end);)
		count--;
}

bool world_run_until(bool (*condition)(void), uint64_t limit)
{
	for (uint64_t end = world.now + limit; !condition();)
		if (!step(end))
			return false;
	return true;
}

static void print_line(const char *who, const char *format, va_list arguments)
	__attribute__((format(printf, 2, 0)));

static void print_line(const char *who, const char *format, va_list arguments)
{
	uint64_t elapsed = world.now - FIRST_MOMENT;
	char text[2048];

	vsnprintf(text, sizeof(text), format, arguments);
	fprintf(stderr, "%4" PRIu64 ".%06" PRIu64 " %-8s %s\n", elapsed / SECOND,
		elapsed % SECOND / MICROSECOND, who, text);
}

void world_print(const char *who, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	print_line(who, format, arguments);
	va_end(arguments);
}

void world_fail(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	print_line("FAILED", format, arguments);
	va_end(arguments);
	abort();
}

void *world_allocate(size_t size)
{
	void *memory = calloc(1, size);

	require(memory != NULL, "out of memory");
	return memory;
}
