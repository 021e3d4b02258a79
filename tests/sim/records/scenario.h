#pragma once

#include <stdbool.h>
#include <stdint.h>

/* As scenario_run(), for start-up, reloads and commands. */
uint64_t records_scenario_run(uint64_t seed, bool is_traced);
