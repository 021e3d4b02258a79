/* One run of `bench`: a handle of the library under load, with the signals and socket of a client.
 */
#pragma once

#include "client/bench/load.h"
#include "client/bench/report.h"
#include "common/cli/service.h"

#define BENCH_QUEUE_BYTES_MAX (8 * MIB)

struct bench_plan {
	const char *targets[RDMA_NBD_TARGETS_MAX + 1]; /* ends with NULL */
	struct rdma_nbd_options options;
	uint64_t reconnect_timeout;
	struct service_settings service;
	struct load_plan load; /* for all queues together, with no blocks yet */
	uint64_t duration;
};

/* Returns the exit status. A result with no queues means that it was stopped before any load. */
int bench_run(const struct bench_plan *plan, struct bench_result *result);
