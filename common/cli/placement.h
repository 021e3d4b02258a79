/*
 * --cpus, which both programs share. It places the workers and the blocking pool. They are the
 * first to touch buffers and a card's queues, so the kernel puts those on the same NUMA node.
 */
#pragma once

#include "common/cli/options.h"

#define CPUS_HELP "CPUs for I/O, such as 0-7,16 or all (default: near the RDMA card)"

option_parse_fn option_cpus; /* const char * */

/* Before any thread starts. `list` is from option_cpus(), or NULL for the default. */
void placement_apply(const char *list, bool uses_rdma);
