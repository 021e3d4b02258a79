/* Starts the threads of the programs and of the library. */
#pragma once

#include <pthread.h>

#include "common/base/error.h"

/* The thread takes no signals but those that its own faults raise. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
		 struct error *error);
