/* A client's machine: it runs the real session, under an application that the model watches. */
#pragma once

#include "client/session/session.h"
#include "tests/sim/model.h"
#include "tests/sim/world/network.h"
#include "tests/sim/world/state_store.h"

enum {
	CALLERS_MAX = 8
};

struct client_plan {
	bool is_writer, is_shared;
	unsigned path_count, queue_count;
	enum link_kind kinds[CABLES_MAX];
	uint64_t timeout;
};

enum start_kind {
	START_FRESH,
	START_TAKEOVER,
	START_ON_TWO_DISKS, /* its last target names another export */
	START_RESUME,       /* fresh, if there is no session to resume */
};

enum client_state {
	CLIENT_DOWN,
	CLIENT_STARTING,
	CLIENT_READY,
	CLIENT_DRAINING, /* waits for its callers */
	CLIENT_STOPPING,
};

/* Submits one operation after another. */
struct caller {
	struct client_host *host;
	const struct volume_queue *queue;
	uint8_t *buffer;
	struct task submit;
	struct disk_op op;
	struct operation *operation;
	bool is_busy;
	bool has_seen_failure;
};

struct client_host {
	unsigned index;
	struct client_plan plan;
	struct sim_state_store state_store;
	struct life *life; /* the latest */
	unsigned run_count;
	struct id export_id; /* as the latest life found it */
	uint64_t epoch;
	bool is_detached; /* its session is not to be resumed */
	bool has_two_disks;
	bool has_lost_targets;
	struct resume_record *record; /* in memory that a power loss clears */

	enum client_state state;
	struct process *process;
	struct client_session *session;
	struct keyring *keyring;
	uint64_t wait;
	bool keeps_lease;
	struct task start, review, stopped, change_targets;
	struct timer exit_timer;

	struct caller callers[CALLERS_MAX];
	unsigned caller_count, busy_count;
	unsigned operations_left;
	struct disk_op chosen; /* the next operation, if it has a length; else chance decides */
	/* The callers' own memory, which is registered now and then. NULL if they use the pools. */
	struct buffer memory;
	bool is_registered, is_registering;
	struct task switch_registration;
};

void client_host_begin(struct client_host *host, unsigned index, const struct client_plan *plan);
void client_host_end(struct client_host *host);

/* Each does nothing in a state where it makes no sense. */
void client_host_start(struct client_host *host, enum start_kind kind, uint64_t wait);
void client_host_stop(struct client_host *host, bool keeps_lease);
void client_host_kill(struct client_host *host, enum ending ending);

/* Adds a target, removes one, or both. The plan stays as it is, for the next start. */
void client_host_change_targets(struct client_host *host);

/* Ready, and not failed. */
bool client_host_is_working(const struct client_host *host);

/* workload.c */

void workload_begin(struct client_host *host);
void workload_end(struct client_host *host);
void workload_on_registered(void *context, int result, const struct error *error);
/* For a client that is idle: one operation, on that block. */
void workload_add_one(struct client_host *host, enum disk_command command, unsigned block);
/* The operations are made as soon as the client is ready. */
void workload_add(struct client_host *host, unsigned operation_count);
