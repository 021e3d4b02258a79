/*
 * A conn is one path of one client: a control link, and once it has opened an export, the memory
 * and the I/O queues that it was granted. All of it shares one domain, and fails as a whole. A
 * session is the conns that carry the same session id. Everything here runs on the main loop.
 */
#pragma once

#include "common/wire/self_test.h"
#include "server/server.h"
#include "server/session/io_queue.h"

enum conn_state {            /* what it waits for; a conn only ever moves down this list */
	CONN_NEW,            /* HELLO */
	CONN_AUTHENTICATING, /* the TLS handshake */
	CONN_NEGOTIATING,    /* LIST, LOOKUP or OPEN */
	CONN_ADMITTED,       /* the conns that it replaces to go, and its lease to be durable */
	CONN_REGISTERING,    /* its memory */
	CONN_OPEN,           /* nothing: I/O queues join and serve */
	CONN_FINISHING,      /* its I/O queues to answer what they have, and the export's sync */
	CONN_PARTING,        /* the client to read our last word and hang up */
	CONN_DRAINING,       /* its I/O queues' disk I/O, and their links to be destroyed */
	CONN_RELEASING,      /* its memory to be deregistered */
	CONN_HANGING_UP,     /* its control link to be destroyed */
};

struct io_queue_slot {
	struct conn *conn;
	struct id token; /* none once used */
	uint8_t *staging;
	struct link_mr *staging_mr;
	struct link *link;
	struct io_queue *io_queue;
};

/* What an open conn has been given. */
struct conn_resources {
	uint64_t features;
	struct io_queue_plan plan;
	unsigned depth;
	bool is_encrypted;
	struct io_queue_slot slots[WIRE_QUEUES_MAX];
	unsigned joined_count, started_count; /* of I/O queues */
	uint64_t window_bytes;                /* 0 if staged */
	bool may_write_window;
	struct link_mr *window_mr;
	struct error notice; /* why it is less than usual */

	struct job job;
	bool is_job_running;
	int job_result;
	struct error job_error;
};

enum {
	CONN_FENCES_MAX = 32
};

struct conn {
	struct server *server;
	struct list server_node;
	enum conn_state state;
	uint64_t since;
	struct ctrl_msgs msgs;
	struct link_info info; /* of its control link */
	struct mem_account account;
	struct timer silence;  /* restarted by each message */
	struct timer deadline; /* for the present state */
	struct task teardown;
	struct wait_group destroying;
	bool is_stranger; /* it has not authenticated */
	struct self_test *self_test;
	char identity[IDENTITY_BYTES];
	/* The export of the last LOOKUP, by name and instance, since it may be gone by OPEN. */
	char chosen_name[EXPORT_NAME_BYTES];
	struct id chosen_instance;

	/* From PEER_ADMITTED on. */
	struct export *export;
	struct list export_node;
	struct lease_claim claim; /* a reader's has only the session and the holder */
	bool is_writer;
	bool needs_all_io_queues;
	unsigned path;
	uint64_t generation;
	uint64_t state_version; /* to be durable before it may write */
	uint64_t fences[CONN_FENCES_MAX];
	unsigned fence_count;
	struct conn_resources resources;
};

/* conn.c: a conn's life. */

/* Takes the link, unless it fails. */
int conn_create(struct server *server, const struct transport *transport, struct link *link,
		struct error *error);
void conn_enter(struct conn *conn, enum conn_state state);
void conn_finish(struct conn *conn);
/* Whether it has no request in flight, and will start none. */
bool conn_is_quiet(const struct conn *conn);
/* Serves no more, and closes once the client has hung up, or a moment has passed. */
void conn_part(struct conn *conn);
/*
 * Tells the client why, then parts. The code picks the wire reason. A client that has lost its
 * right to the export loses its I/O queues at once.
 */
void conn_dismiss(struct conn *conn, int code, const struct error *error);
/* Closes without a word. Its queue pairs stop at once. The conn stays until its last write has
 * landed, and is freed later. */
void conn_close(struct conn *conn);
/* Logs the cause, and closes. */
void conn_lose(void *context, int code, const struct error *error);
/* For when something that a closing conn waits for has ended. */
void conn_advance(struct conn *conn);
uint64_t conn_oldest_request(const struct conn *conn);
/* The client's name, or its address until it has given one. */
const char *conn_name(const struct conn *conn);

/* visit.c: answers before an export is open. An error dismisses the conn. */

int negotiate_hello(struct conn *conn, const void *message, size_t size, struct error *error);
int negotiate_tls(struct conn *conn, const void *message, size_t size, struct error *error);
int negotiate_list(struct conn *conn, const void *message, size_t size, struct error *error);
int negotiate_lookup(struct conn *conn, const void *message, size_t size, struct error *error);
int negotiate_test(struct conn *conn, const void *message, size_t size, struct error *error);
int negotiate_test_written(struct conn *conn, const void *message, size_t size,
			   struct error *error);
enum access_grade conn_access_grade(const struct conn *conn, const struct export *export);

/* session.c: leases and fences. */

int session_open(struct conn *conn, const void *message, size_t size, struct error *error);
int session_ping(struct conn *conn, const void *message, size_t size, struct error *error);
int session_fence(struct conn *conn, const void *message, size_t size, struct error *error);
int session_close(struct conn *conn, const void *message, size_t size, struct error *error);
/* The first conn that is not parting, of the next session. NULL begins and ends the round. */
struct conn *session_next(struct export *export, const struct conn *previous);
/* Moves on a conn that waits for others to go. */
void session_review(struct conn *conn);
/* Just before OPENED: makes its lease final. False if it has lost that meanwhile. */
bool session_confirm(struct conn *conn);
/* For a conn whose I/O has all ended. */
void session_leave(struct conn *conn);

/* grant.c: memory and I/O queues. */

/* Reads the client's wishes from OPEN. */
int conn_resources_negotiate(struct conn *conn, const struct wire_open *open, struct error *error);
/* Registers the memory, and answers with OPENED. */
void conn_resources_issue(struct conn *conn);
/* Takes the link if the token is one of this conn's. */
bool conn_resources_join(struct conn *conn, struct link *link, const struct id *token);
/* Stops the queue pairs of its I/O queues now, however long their disk I/O takes. */
void conn_resources_cut_io_queues(struct conn *conn);
/* For a conn with no I/O queues left. Advances it when done. */
void conn_resources_release(struct conn *conn);
