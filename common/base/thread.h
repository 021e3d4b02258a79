/* Starts the threads of the programs and of the library, and chooses their CPUs. */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdbool.h>

#include "common/base/error.h"

/* The thread takes no signals but those that its own faults raise. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
		 struct error *error);

/*
 * For a program, before it has a loop: threads started from now on keep to these CPUs. The main
 * thread does not, so nor do the commands that it runs. The library never calls this.
 */
void thread_confine_new(const cpu_set_t *cpus);
/* How many CPUs a new thread may run on. */
unsigned thread_cpu_count(void);

/* Sets of CPUs. */

/* Adds a list in the kernel's form, such as "0-3,8". False if it is not one. */
bool cpus_add_list(cpu_set_t *cpus, const char *list);

/*
 * The CPUs on the NUMA nodes of the RDMA devices whose names match the glob pattern. A device in
 * software has none.
 */
cpu_set_t cpus_near_cards(const char *pattern);

/*
 * One of a card's interrupt vectors that goes to a CPU in `wanted`, a near one if possible; the
 * next `turn` gives the next. Verbs does not tell where a vector goes, but drivers give them to the
 * `near` CPUs in order, and then to the rest.
 */
unsigned cpus_choose_vector(const cpu_set_t *wanted, const cpu_set_t *near, unsigned vector_count,
			    unsigned turn);
