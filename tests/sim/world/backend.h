/* A backend over the medium, whose operations take effect and complete late, in any order. */
#pragma once

#include "server/backend/backend.h"
#include "tests/sim/world/process.h"

enum window_kind {
	WINDOW_NONE,
	WINDOW_READS,
	WINDOW_WRITES, /* as on tmpfs: nothing outlasts the host */
};

/* The caller may change these at any time. */
struct backend_faults {
	uint64_t slow_until; /* some operations are held until then */
	bool fails_next_sync;
	void (*sync_failed)(void);
};

struct backend *sim_backend_open(const struct id *id, enum window_kind window,
				 struct backend_faults *faults);
