/* What all parts of one server share. It belongs to the main loop. */
#pragma once

#include "common/auth/keyring.h"
#include "common/cli/options.h"
#include "common/state/store.h"
#include "common/wire/wire.h"
#include "server/filter/filter.h"
#include "server/pins/parts.h"
#include "server/pins/pins.h"
#include "server/session/mem_quota.h"
#include "server/session/worker_table.h"

/* What the server runs on: the real thing, or a simulation. */
struct server_world {
	struct loop *main_loop;
	struct loop *const *workers;
	unsigned worker_count;
	const struct state_store *state_store;
	/* Lasts until the next boot at least, even if the first one's disk fails. May be NULL. */
	const struct state_store *spare_store;
	struct id boot;
	struct worker_starter *worker_starter;
	uint64_t (*available_ram)(void); /* blocks; counts the page cache in */
	/* As backend_open() and unlink(). Both block. */
	int (*open_backend)(const struct backend_settings *settings, struct backend **backend,
			    struct error *error);
	int (*remove_source)(const char *source);
};

struct server_settings {
	const struct keyring *keyring; /* NULL for --no-auth */
	enum toggle encrypt;
	unsigned max_clients;
	struct mem_quota_limits limits;
	uint64_t pin_budget_bytes;
};

struct server_env {
	struct server_world world;
	struct server_settings settings;
	struct mem_quota mem_quota;
	struct pin_budget pin_budget;
	struct worker_table workers;
	unsigned connected_count; /* of sessions, which --max-clients limits */
	struct list joinable;     /* the conn_queues that accept a join token */
	struct wait_group holds;  /* exports, pending connections and changes that a stop awaits */
};

static inline void server_env_hold(struct server_env *env)
{
	wait_group_add(&env->holds);
}

static inline void server_env_release(struct server_env *env)
{
	wait_group_done(&env->holds, env->world.main_loop);
}

/* What sessions and connections know of their export. Only the export changes it. */

struct export_view {
	const char *name;
	struct id instance;           /* new each time that the export is opened */
	struct id cache;              /* new when unflushed writes may have been lost */
	struct checkpoint checkpoint; /* the latest that is durable */
	struct disk_stack disks;
	struct pins *pins;
	bool demands_one_sided; /* --data-path one-sided: refuse a client that encrypts */
};

/* As wire_violation(). A client that broke the protocol is denied, since it would do so again. */
static inline int client_violation(struct error *error, const char *what)
{
	int err = wire_violation(error, what);

	error->class = ERROR_DENIED;
	return err;
}
