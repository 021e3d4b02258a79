/* Turns what the caller gives to rdma_nbd_open() into what a session is started with. */
#pragma once

#include "client/lib/call.h"
#include "client/session/session.h"
#include "common/loop/spinner.h"
#include "common/state/directory.h"

struct open_plan {
	struct client_session_settings settings;
	struct keyring *keyring; /* the plan's own; NULL for no authentication */
	struct state_directory state_directory;
	enum spin_policy wait_spin;
};

/* Blocks. On failure there is nothing to destroy. */
int open_plan_make(struct open_plan *plan, const char *target,
		   const struct rdma_nbd_options *options, struct error *error);
void open_plan_destroy(struct open_plan *plan);
/* Also checks that this process can use a link of that kind. */
int open_plan_parse_target(const char *text, struct target *target, struct error *error);
