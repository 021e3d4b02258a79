/* Sets of CPUs. */
#pragma once

#include <sched.h>
#include <stdbool.h>

/* Adds a list in the kernel's form, such as "0-3,8". False if it is not one. */
bool cpus_add_list(cpu_set_t *cpus, const char *list);

/*
 * The CPUs on the NUMA nodes of the RDMA devices whose names match the glob pattern. A device in
 * software has none.
 */
cpu_set_t cpus_near_cards(const char *pattern);
