/* Worker threads, each running one loop. */
#pragma once

#include <pthread.h>

#include "common/loop/loop.h"

enum {
	WORKERS_MAX = 64
};

struct workers {
	unsigned count;
	struct loop *loops[WORKERS_MAX];
	pthread_t threads[WORKERS_MAX];
};

int workers_start(struct workers *workers, unsigned count, enum spin_policy spin,
		  struct error *error);
/* Whatever is still on their loops is abandoned. */
void workers_stop(struct workers *workers);
