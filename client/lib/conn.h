/*
 * One try of a path: a control connection, and an I/O queue for each queue in its domain. It fails
 * as a whole. Once closed, it lives on in remote->unfenced until the server has finished with what
 * its I/O queues sent.
 */
#pragma once

#include "client/lib/ctrl_conn.h"
#include "client/lib/io_queue.h"

struct path;
struct client_session;

enum client_conn_state { /* what it waits for; it only ever moves down this list */
	CLIENT_CONN_DIALLING,
	CLIENT_CONN_LOOKING_UP,
	CLIENT_CONN_FOUND, /* the other paths' look-ups, and the session's lease state */
	CLIENT_CONN_OPENING,
	CLIENT_CONN_REGISTERING,
	CLIENT_CONN_JOINING,
	CLIENT_CONN_UP,
	CLIENT_CONN_DETACHING,  /* its I/O queues to leave their links */
	CLIENT_CONN_DESTROYING, /* those links to be destroyed */
	CLIENT_CONN_RELEASING,  /* the pools to be deregistered */
	CLIENT_CONN_HANGING_UP, /* the control link to be destroyed */
	CLIENT_CONN_CLOSED,     /* the fence */
};

struct client_conn_slot {
	struct link_mr *pool_mr;
	struct link *link;
	struct client_io_queue *io_queue;
};

struct client_conn {
	struct client_session *session;
	struct path *path;
	enum client_conn_state state;
	struct ctrl_conn ctrl;
	struct wire_opened opened;
	struct wire_addresses addresses; /* all 0 if the server sends none */
	uint64_t generation;
	uint64_t shown_serial; /* of the checkpoint in its OPEN */
	struct client_conn_slot slots[WIRE_QUEUES_MAX];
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

struct client_conn *client_conn_start(struct path *path, uint64_t connect_timeout);
/* Moves on from what the session has held up: the lease state, fences, and the heartbeat's pace. */
void client_conn_review(struct client_conn *conn);
void client_conn_close(struct client_conn *conn);
/* Ends a closed one: its requests are sent again, or fail if the session has. */
void client_conn_release(struct client_conn *conn);

/* For one that has been opened. */
bool client_conn_is_encrypted(const struct client_conn *conn);
const char *client_conn_data_path(const struct client_conn *conn);

/* opening.c: from LOOKUP to the I/O queues. An error fails the connection. */

int opening_found(struct client_conn *conn, const struct wire_export *export, size_t size,
		  struct error *error);
void opening_send(struct client_conn *conn);
int opening_opened(struct client_conn *conn, const struct wire_opened *opened, size_t size,
		   struct error *error);

/* For opening.c. */

void client_conn_fail(void *context, int code, const struct error *error);
void client_conn_run_job(struct client_conn *conn, void (*work)(struct job *job),
			 void (*done)(struct job *job));
/* For a job's done(): false if the connection is closing, which then goes on. */
bool client_conn_end_job(struct client_conn *conn);
void client_conn_attach_io_queues(struct client_conn *conn);
