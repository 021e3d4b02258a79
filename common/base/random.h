/* The only source of randomness. It has its own file, so the simulation can link a seeded one. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Cryptographically secure. */
void random_fill(void *bytes, size_t size);

static inline uint64_t random_u64(void)
{
	uint64_t value;

	random_fill(&value, sizeof(value));
	return value;
}
