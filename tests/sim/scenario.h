#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Aborts if a promise is broken. Gives the run's fingerprint. */
uint64_t scenario_run(uint64_t seed, bool is_traced);
