/*
 * A connection: a control link and, once it has opened an export, its memory and its I/O queues.
 * They share one protection domain, and fail together. It runs on the main loop.
 *
 * Until its OPEN is accepted it is a pending connection, and the server owns it. Then a session
 * does.
 */
#pragma once

#include "common/wire/self_test.h"
#include "common/wire/wire.h"
#include "server/session/client_names.h"
#include "server/session/conn_queues.h"

/* A connection's states, and the rules of each. */

/* Each names what the connection waits for. It only ever moves down this list. */
enum conn_state {
	CONN_NEW,            /* HELLO */
	CONN_AUTHENTICATING, /* the TLS handshake */
	CONN_NEGOTIATING,    /* LIST, LOOKUP or OPEN */
	CONN_ADMITTED,       /* its lease to be durable, and the connections it replaces to close */
	CONN_REGISTERING,    /* its memory to be registered */
	CONN_OPEN,           /* nothing: its I/O queues join and serve */
	CONN_FINISHING,      /* its requests in flight, and then the export's last sync */
	CONN_PARTING,        /* the client to read our last message and hang up */
	CONN_DRAINING,       /* its disk I/O to end, and its I/O queues' links to be destroyed */
	CONN_RELEASING,      /* its memory to be deregistered */
	CONN_HANGING_UP,     /* its control link to be destroyed */
	CONN_STATE_COUNT
};

struct conn;

struct conn_events {
	/* A message that is not the connection's own business. An error dismisses it. */
	int (*received)(struct conn *conn, enum wire_type type, const void *message, size_t size,
			struct error *error);
	/* It closes because of a failure. For the log; `is_hangup` if the client just left. */
	void (*lost)(struct conn *conn, bool is_hangup, const struct error *error);
	/* Last. All its disk I/O has ended, and it is freed on return. */
	void (*closed)(struct conn *conn);

	/* The rest are only for an owner that has admitted it. */

	/* Its state has changed, or that of an I/O queue. */
	void (*changed)(struct conn *conn);
	/* Its memory is ready. The owner calls conn_open() or conn_close(). */
	void (*registered)(struct conn *conn);
	/* From now on the client may write. */
	void (*joined)(struct conn *conn);
};

/* What a session gives to a connection that it admits. */
struct conn_admission {
	const struct conn_events *events;
	void *owner;
	struct id session;
	const struct export_view *export;
	struct io_stats *totals;
	struct conn_params params;
	unsigned path;
	uint64_t generation;
};

/* Its owner may read the fields above the gap. Only conn.c changes any. */
struct conn {
	struct list node; /* for the owner's list */
	void *owner;
	enum conn_state state;
	uint64_t since;
	struct link_info info; /* of the control link */
	bool is_authenticated; /* with --no-auth, true after HELLO */
	char identity[IDENTITY_BYTES];
	char name[CLIENT_DESCRIPTION_BYTES]; /* for the log: all that we know of who it is */
	unsigned path;
	uint64_t generation;

	struct server_env *env;
	const struct conn_events *events;
	struct ctrl_msgs msgs;
	struct mem_account account;
	struct self_test *self_test;
	struct conn_resources resources;
	struct conn_queues queues;
	struct grants grants;
	struct blocking_call memory_call; /* registers or releases the resources */
	struct timer silence;             /* restarted by each message */
	struct timer deadline;            /* for the present state */
	struct task teardown;
	struct wait_group destroying;
};

/* What `status` shows of an admitted connection. */
struct conn_summary {
	const char *data_path;
	const char *why_staged; /* may be empty */
	bool is_encrypted;
	unsigned io_queue_count;
};

/* Whether it still takes messages, and so counts as one of its client's paths. */
static inline bool conn_is_live(const struct conn *conn)
{
	return conn->state < CONN_PARTING;
}

/* Takes the link, unless it fails. Follow it with conn_accept(). */
int conn_create(struct server_env *env, struct link *link, bool pins_memory,
		const struct conn_events *events, void *owner, struct conn **created,
		struct error *error);
void conn_accept(struct conn *conn);

void conn_send(struct conn *conn, const void *message, size_t size);
void conn_send_number(struct conn *conn, enum wire_type type, uint64_t value);
/* Sends the export's durable checkpoint, if it is open and its client knows of such things. */
void conn_announce_checkpoint(struct conn *conn);

/* Opening, step by step. */

/* For the log, once its OPEN has said who the client is. */
void conn_set_name(struct conn *conn, const char *name);
void conn_admit(struct conn *conn, const struct conn_admission *admission);
void conn_register(struct conn *conn);
/* Answers the OPEN. `epoch` is 0 for a reader. */
void conn_open(struct conn *conn, uint64_t epoch);

/* Closing, from the gentlest way to the hardest. */

/* For an open one: takes no more requests, and answers those that it has. */
void conn_finish(struct conn *conn);
/* As conn_finish(), and closes when the client hangs up, or after a second. */
void conn_part(struct conn *conn);
/*
 * Sends a refusal with the error's class and text, and parts. If the class is that the client
 * is denied or its session lost, its I/O queues stop at once.
 */
void conn_dismiss(struct conn *conn, const struct error *error);
/* Stops all its queue pairs at once, with no message. `closed` follows its last disk I/O. */
void conn_close(struct conn *conn);
/* Reports `lost`, and closes. */
void conn_lose(struct conn *conn, const struct error *error);

/* Whether it has no request in flight, and will start none. */
bool conn_is_idle(const struct conn *conn);
/* Whether any I/O queue has ever joined it. */
bool conn_was_used(const struct conn *conn);
uint64_t conn_oldest_request(const struct conn *conn);
void conn_add_stats(const struct conn *conn, struct io_stats *sum, io_stats_adder *add);
struct conn_summary conn_summarize(const struct conn *conn);
