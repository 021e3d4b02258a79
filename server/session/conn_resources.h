/* A connection's share of the server's memory: a staging area for each I/O queue. */
#pragma once

#include "server/session/env.h"
#include "server/session/export_view.h"

/* What a client asks for in its OPEN, cut down to what this server supports. */
struct conn_params {
	uint64_t features;
	struct io_queue_plan plan;
	unsigned depth;
	bool needs_all_io_queues;
	bool is_encrypted;
	bool may_write;
};

struct staging_area {
	uint8_t *base;
	struct link_mr *mr; /* NULL if encrypted */
};

struct conn_resources {
	const struct export_view *export;
	struct mem_account *account;
	struct link_pd *pd;
	struct conn_params params; /* conn_resources_reserve() may shrink its plan */

	struct staging_area staging[WIRE_QUEUES_MAX];
	struct error notice; /* why the client gets less than usual; or empty */
};

int conn_params_negotiate(struct conn_params *params, const struct wire_open *open,
			  const struct server_settings *settings, enum link_kind link_kind,
			  struct error *error);

/* Decides the sizes, and charges them to the account. */
int conn_resources_reserve(struct conn_resources *resources, struct error *error);
/* Blocks. Maps and registers what was reserved. Release it even after a failure. */
int conn_resources_register(struct conn_resources *resources, struct error *error);
/* Blocks. No I/O queue may be left. */
void conn_resources_release(struct conn_resources *resources);

/* A clause if the client itself rules out the one-sided path; else NULL. */
const char *conn_params_why_staged(const struct conn_params *params);
/* Adds to the notice that OPENED will carry. */
void conn_resources_notify_staged(struct conn_resources *resources, const char *why);
/* Fills in all but the epoch and the join tokens. */
struct wire_opened conn_resources_describe(const struct conn_resources *resources);
