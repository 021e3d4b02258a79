/* Runs a step in a process of its own, since a thread that the kernel holds cannot be ended. */
#pragma once

#include "common/base/error.h"

typedef int deadline_work_fn(const void *argument, struct error *error);

/* Before threads. Fails with -ETIME, and leaves `error` alone, if the work is still under way. */
int deadline_run(deadline_work_fn *work, const void *argument, unsigned seconds,
		 struct error *error);
