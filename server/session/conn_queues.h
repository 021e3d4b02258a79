/* A connection's I/O queues: their share of the server's memory, their links and their start. */
#pragma once

#include "common/wire/ctrl_msg.h"
#include "server/session/env.h"
#include "server/session/io_queue.h"

/* A connection's share of the server's memory: a staging area for each I/O queue. */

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

/* A connection's I/O queues: accepts each one's link against its join token, and starts it. */

struct conn_queues;

struct conn_queues_events {
	/* Every link has joined, so from now on the client may write. */
	void (*joined)(struct conn_queues *queues);
	void (*started)(struct conn_queues *queues);
	/* A link could not be set up. */
	void (*failed)(struct conn_queues *queues, const struct error *error);
	/* A running I/O queue has broken. */
	void (*broken)(struct conn_queues *queues, const struct error *error);
	/* An I/O queue has become idle, has stopped, or has met a fatal error of the backend. */
	void (*changed)(struct conn_queues *queues);
};

struct io_queue_slot {
	struct conn_queues *queues;
	struct id token; /* unset once used */
	struct link *link;
	struct io_queue *io_queue;
	struct worker *worker; /* the I/O queue's */
};

/* The owner sets the fields above the gap. A zeroed one is valid, and has no I/O queues. */
struct conn_queues {
	struct server_env *env;
	struct id session;
	const struct conn_resources *resources;
	struct grants *grants;
	struct ctrl_msgs *msgs;        /* the control link, for its kind and its keys */
	struct wait_group *destroying; /* counts the links that are being destroyed */
	struct io_stats *totals;       /* each I/O queue adds its counts when it stops */
	const struct conn_queues_events *events;

	struct list node; /* in env->joinable, until they are finished or cut */
	struct io_queue_slot slots[WIRE_QUEUES_MAX];
	unsigned count, joined_count, started_count;
};

/* Makes the join tokens, and puts them into OPENED. */
void conn_queues_invite(struct conn_queues *queues, struct wire_opened *opened);
/* Takes the link, if any connection of the server has given out that token. */
bool conn_queues_join(struct server_env *env, struct link *link, const struct id *token);

/* They take no more requests, and answer those that they have. */
void conn_queues_finish(struct conn_queues *queues);
/* Stops their queue pairs now. Each I/O queue stays until its disk I/O has ended. */
void conn_queues_cut(struct conn_queues *queues);

bool conn_queues_are_idle(const struct conn_queues *queues);
bool conn_queues_are_stopped(const struct conn_queues *queues);
/* When the oldest request now on the disk arrived, or FOREVER. */
uint64_t conn_queues_oldest_request(const struct conn_queues *queues);
/* Adds the counts of those that are still running. */
void conn_queues_add_stats(const struct conn_queues *queues, struct io_stats *sum,
			   io_stats_adder *add);
