/* Runs a step in a process of its own, since a thread stuck in the kernel would block our exit. */
#pragma once

#include "common/base/error.h"

typedef int deadline_work_fn(const void *argument, struct error *error);

/* Call it before any thread starts. If time runs out, returns -ETIME and does not set `error`. */
int deadline_run(deadline_work_fn *work, const void *argument, unsigned seconds,
		 struct error *error);
