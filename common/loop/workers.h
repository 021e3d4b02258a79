/* Worker threads, each running one loop. */
#pragma once

#include <pthread.h>

#include "common/loop/loop.h"

enum {
	WORKERS_MAX = 64
};

/* These two are for a single worker. Whatever is still on its loop at the stop is abandoned. */
int worker_start(struct loop **loop, pthread_t *thread, enum spin_policy spin, struct error *error);
void worker_stop(struct loop *loop, pthread_t thread);

struct workers {
	unsigned count;
	struct loop *loops[WORKERS_MAX];
	pthread_t threads[WORKERS_MAX];
};

int workers_start(struct workers *workers, unsigned count, enum spin_policy spin,
		  struct error *error);
void workers_stop(struct workers *workers);
