/* A backend over the medium, whose operations take effect and complete late, in any order. */
#pragma once

#include "server/backend/backend.h"
#include "tests/sim/world/process.h"

/* The caller may change these at any time. */
struct backend_faults {
	uint64_t slow_until; /* some operations are held until then */
	bool fails_next_sync;
	void (*sync_failed)(void);
	uint64_t shared_until; /* another program has the source open until then */
	void (*pages_dropped)(void);
};

/* With `is_writable` it is as on tmpfs: nothing outlasts the host. */
struct backend *sim_backend_open(const struct id *id, const struct backend_pinning *pinning,
				 struct backend_faults *faults);
/* Another program opens it, and may at once drop all its pages, though it changes no byte. */
void sim_backend_open_elsewhere(struct backend *backend, bool drops_pages);
