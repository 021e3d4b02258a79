/*
 * A peer is one path of one client: a control link, and once it has opened an export, the memory
 * and the I/O queues that it was granted. All of it shares one domain, and fails as a whole. A
 * session is the peers that carry the same session id. Everything here runs on the main loop.
 */
#pragma once

#include "common/wire/self_test.h"
#include "server/server.h"
#include "server/session/io_queue.h"

enum peer_state {            /* what it waits for; a peer only ever moves down this list */
	PEER_NEW,            /* HELLO */
	PEER_AUTHENTICATING, /* the TLS handshake */
	PEER_VISITING,       /* LIST, LOOKUP or OPEN */
	PEER_ADMITTED,       /* the peers that it replaces to go, and its lease to be durable */
	PEER_REGISTERING,    /* its memory */
	PEER_OPEN,           /* nothing: I/O queues join and serve */
	PEER_FINISHING,      /* its I/O queues to answer what they have, and the export's sync */
	PEER_PARTING,        /* the client to read our last word and hang up */
	PEER_DRAINING,       /* its I/O queues' disk I/O, and their links to be destroyed */
	PEER_RELEASING,      /* its memory to be deregistered */
	PEER_HANGING_UP,     /* its control link to be destroyed */
};

struct io_queue_slot {
	struct peer *peer;
	struct id token; /* none once used */
	uint8_t *staging;
	struct link_mr *staging_mr;
	struct link *link;
	struct io_queue *io_queue;
};

/* What an open peer has been given. */
struct grant {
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
	PEER_FENCES_MAX = 32
};

struct peer {
	struct server *server;
	struct list server_node;
	enum peer_state state;
	uint64_t since;
	struct ctrl_msgs msgs;
	struct link_info info; /* of its control link */
	struct budget_account account;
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
	uint64_t history_version; /* to be durable before it may write */
	uint64_t fences[PEER_FENCES_MAX];
	unsigned fence_count;
	struct grant grant;
};

/* peer.c: a peer's life. */

/* Takes the link, unless it fails. */
int peer_create(struct server *server, const struct transport *transport, struct link *link,
		struct error *error);
void peer_enter(struct peer *peer, enum peer_state state);
void peer_finish(struct peer *peer);
/* Whether it has no request in flight, and will start none. */
bool peer_is_quiet(const struct peer *peer);
/* Serves no more, and closes once the client has hung up, or a moment has passed. */
void peer_part(struct peer *peer);
/*
 * Tells the client why, then parts. The code picks the wire reason. A client that has lost its
 * right to the export loses its I/O queues at once.
 */
void peer_dismiss(struct peer *peer, int code, const struct error *error);
/* Closes without a word. Its queue pairs stop at once. The peer stays until its last write has
 * landed, and is freed later. */
void peer_close(struct peer *peer);
/* Logs the cause, and closes. */
void peer_lose(void *context, int code, const struct error *error);
/* For when something that a closing peer waits for has ended. */
void peer_advance(struct peer *peer);
uint64_t peer_oldest_request(const struct peer *peer);
/* The client's name, or its address until it has given one. */
const char *peer_name(const struct peer *peer);

/* visit.c: answers before an export is open. An error dismisses the peer. */

int visit_hello(struct peer *peer, const void *message, size_t size, struct error *error);
int visit_tls(struct peer *peer, const void *message, size_t size, struct error *error);
int visit_list(struct peer *peer, const void *message, size_t size, struct error *error);
int visit_lookup(struct peer *peer, const void *message, size_t size, struct error *error);
int visit_test(struct peer *peer, const void *message, size_t size, struct error *error);
int visit_test_written(struct peer *peer, const void *message, size_t size, struct error *error);
enum access_grade visit_grade(const struct peer *peer, const struct export *export);

/* session.c: leases and fences. */

int session_open(struct peer *peer, const void *message, size_t size, struct error *error);
int session_ping(struct peer *peer, const void *message, size_t size, struct error *error);
int session_fence(struct peer *peer, const void *message, size_t size, struct error *error);
int session_close(struct peer *peer, const void *message, size_t size, struct error *error);
/* The first peer that is not parting, of the next session. NULL begins and ends the round. */
struct peer *session_next(struct export *export, const struct peer *previous);
/* Moves on a peer that waits for others to go. */
void session_review(struct peer *peer);
/* Just before OPENED: makes its lease final. False if it has lost that meanwhile. */
bool session_confirm(struct peer *peer);
/* For a peer whose I/O has all ended. */
void session_leave(struct peer *peer);

/* grant.c: memory and I/O queues. */

/* Reads the client's wishes from OPEN. */
int grant_negotiate(struct peer *peer, const struct wire_open *open, struct error *error);
/* Registers the memory, and answers with OPENED. */
void grant_issue(struct peer *peer);
/* Takes the link if the token is one of this peer's. */
bool grant_join(struct peer *peer, struct link *link, const struct id *token);
/* Stops the queue pairs of its I/O queues now, however long their disk I/O takes. */
void grant_cut_io_queues(struct peer *peer);
/* For a peer with no I/O queues left. Advances it when done. */
void grant_release(struct peer *peer);
