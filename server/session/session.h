/*
 * A session: one client's hold on one export, across paths and reconnects. It owns the client's
 * identity, role, lease, connections, fences and counters. It runs on the main loop.
 *
 * It keeps a client's old writes from landing on its new ones: a connection is opened, and a fence
 * answered, only once the connections that it supersedes have ended all their disk I/O.
 */
#pragma once

#include "server/session/conn.h"
#include "server/session/lease.h"

/* A client's OPEN, decoded: which session it joins, and what it asks for. */

struct session_request {
	struct conn *conn;
	struct lease_claim claim; /* who it says that it is; a reader's lease fields mean nothing */
	bool is_writer;
	bool is_takeover, is_handover;
	bool excludes_writers; /* a reader that will not share; its epoch is its writer mark */
	unsigned path;
	uint64_t generation;
	struct conn_params params;
	struct checkpoint seen; /* the latest that the session has been told of; or none */
	uint64_t
		state_version; /* the export's state must be durable up to this, before it writes */
};

/* Decodes who the client is. That cannot fail, so that every refusal can name it. */
void session_request_decode(struct session_request *request, struct conn *conn,
			    const struct wire_open *open);
/* Decodes and checks the rest of the `size` bytes of the message. */
int session_request_negotiate(struct session_request *request, const struct wire_open *open,
			      size_t size, const struct server_settings *settings,
			      struct error *error);

enum session_state {
	SESSION_NEW,
	SESSION_CONNECTED, /* it has a live connection */
	SESSION_DRAINING,  /* all its connections are closing */
	SESSION_AWAY,      /* it has no connection, but keeps its writer's lease */
	SESSION_ENDED,     /* it has neither, and its owner frees it */
	SESSION_STATE_COUNT
};

struct session_host;

struct session_events {
	/* Something has happened that a session may wait for. Call session_review() soon. */
	void (*changed)(struct session_host *host);
	/* The leases must be saved. Returns the version of the state that will hold the change. */
	uint64_t (*save_leases)(struct session_host *host);
	/* A writer's last connection has closed, perhaps with writes that nobody has flushed. */
	void (*writer_left)(struct session_host *host);
};

/* What the sessions of one export share. */
struct session_host {
	struct server_env *env;
	const struct export_view *export;
	struct lease_table *leases;
	const struct session_events *events;
};

/* The writer mark of a reader, for a time when there is no writer. */
uint64_t session_host_reader_mark(const struct session_host *host);

struct session;

/* What others may know of a session. */
struct session_info {
	enum session_state state;
	uint64_t since;
	bool is_writer;
	bool excludes_writers;
	bool is_handover;         /* it has come by a live migration */
	struct lease_claim claim; /* with its id and names, as of its latest OPEN */
	struct list conns;        /* of struct conn, oldest first */
};

/* The new session goes to the end of `list`. Follow it with session_add_conn(). */
struct session *session_create(struct session_host *host, struct list *list);
/* The same for the holder of a lease from the state file, who is away. */
void session_restore(struct session_host *host, struct list *list, struct lease *lease);
/* Only one that has ended, or is away. */
void session_destroy(struct session *session);

/* NULL begins and ends the list. */
struct session *session_after(const struct list *list, const struct session *previous);

/* Declares `item`. The body may destroy it, but no other. */
#define session_for_each(item, list)                                                               \
	for (struct session *item = session_after(list, NULL), *item##_next;                       \
	     item != NULL && (item##_next = session_after(list, item), true); item = item##_next)

const struct session_info *session_info(const struct session *session);

#define session_for_each_conn(item, session)                                                       \
	list_for_each(item, &session_info(session)->conns, struct conn, node)

/* NULL for a reader, and for a writer that has lost it. */
struct lease *session_lease(const struct session *session);

/* Checks that an OPEN with this session's id comes from its client, and is not out of date. */
int session_check_request(const struct session *session, const struct session_request *request,
			  struct error *error);
/* Takes over the request's connection. A writer's lease must have been granted. */
void session_add_conn(struct session *session, const struct session_request *request);

/* Whether a connection waits to be opened, and the state that it needs is durable. */
bool session_is_ready_to_open(const struct session *session, uint64_t saved_version);
/* Opens those that wait, as far as the connections that they replace have closed. */
void session_open_conns(struct session *session);
/* Answers fences, notices a lost lease, and tells the client of other writers. */
void session_review(struct session *session);

/* Closes its connections if it may not stay beside `newcomer`. Returns true while any is left. */
bool session_yield_to(struct session *session, const struct session *newcomer);
/* Dismisses the connections that wait for a version of the state that could not be saved. */
void session_refuse_unsaved(struct session *session, uint64_t saved_version,
			    const struct error *error);
/* For an export that closes: open connections finish, and the rest are dismissed with `error`. */
void session_finish(struct session *session, const struct error *error);
void session_dismiss(struct session *session, const struct error *error);
/* Dismisses it, and frees its lease. */
void session_evict(struct session *session, const struct error *error);
void session_announce_checkpoint(struct session *session);

/* Whether it has no request in flight, and will start none. */
bool session_is_idle(const struct session *session);
/* When its oldest request now on the disk arrived, or FOREVER. */
uint64_t session_oldest_request(const struct session *session);
void session_add_stats(const struct session *session, struct io_stats *sum, io_stats_adder *add);
