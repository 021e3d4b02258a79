/*
 * One try of a path: a dialogue, and a lane for each queue in its domain. It fails as a whole. Once
 * closed, it lives on in remote->unfenced until the server has finished with what its lanes sent.
 */
#pragma once

#include "client/lib/ctrl_conn.h"
#include "client/lib/io_queue.h"

struct path;
struct remote;

enum connection_state { /* what it waits for; it only ever moves down this list */
	CONNECTION_DIALLING,
	CONNECTION_LOOKING_UP,
	CONNECTION_FOUND, /* the other paths' look-ups, and the remote's ticket */
	CONNECTION_OPENING,
	CONNECTION_REGISTERING,
	CONNECTION_JOINING,
	CONNECTION_UP,
	CONNECTION_DETACHING,  /* its lanes to leave their links */
	CONNECTION_DESTROYING, /* those links to be destroyed */
	CONNECTION_RELEASING,  /* the pools to be deregistered */
	CONNECTION_HANGING_UP, /* the control link to be destroyed */
	CONNECTION_CLOSED,     /* the fence */
};

struct connection_slot {
	struct link_region *pool_region;
	struct link *link;
	struct lane *lane;
};

struct connection {
	struct remote *remote;
	struct path *path;
	enum connection_state state;
	struct dialogue dialogue;
	struct wire_opened opened;
	struct wire_addresses addresses; /* all 0 if the server sends none */
	uint64_t generation;
	uint64_t shown_serial; /* of the checkpoint in its OPEN */
	struct connection_slot slots[WIRE_QUEUES_MAX];
	unsigned slot_count;
	unsigned joined_count, attached_count;
	struct timer join_deadline;
	struct task teardown;
	struct wait_group destroying;

	struct job job;
	bool is_job_running;
	int job_result;
	struct error job_error;

	struct list unfenced_node;
	uint64_t fence_askers[WIRE_PATHS_MAX]; /* the generation on each path that has asked */
};

struct connection *connection_start(struct path *path, uint64_t connect_timeout);
/* Moves on from what the remote has held up: the ticket, fences, and the heartbeat's pace. */
void connection_review(struct connection *connection);
void connection_close(struct connection *connection);
/* Ends a closed one: its pieces are sent again, or fail if the remote has. */
void connection_release(struct connection *connection);

/* For one that has been opened. */
bool connection_is_encrypted(const struct connection *connection);
const char *connection_data_path(const struct connection *connection);

/* opening.c: from LOOKUP to the lanes. An error fails the connection. */

int opening_found(struct connection *connection, const struct wire_export *export, size_t size,
		  struct error *error);
void opening_send(struct connection *connection);
int opening_opened(struct connection *connection, const struct wire_opened *opened, size_t size,
		   struct error *error);

/* For opening.c. */

void connection_fail(void *context, int code, const struct error *error);
void connection_run_job(struct connection *connection, void (*work)(struct job *job),
			void (*done)(struct job *job));
/* For a job's done(): false if the connection is closing, which then goes on. */
bool connection_end_job(struct connection *connection);
void connection_attach_lanes(struct connection *connection);
