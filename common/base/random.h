/* The only source of chance, in a file of its own so that a simulation can link a seeded one. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Fit for secrets. */
void random_fill(void *bytes, size_t size);

static inline uint64_t random_u64(void)
{
	uint64_t value;

	random_fill(&value, sizeof(value));
	return value;
}
