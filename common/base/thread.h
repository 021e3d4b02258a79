/* Starts the threads of the programs and of the library. */
#pragma once

#include <pthread.h>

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
