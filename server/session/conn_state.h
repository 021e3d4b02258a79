/* A connection's states, and the rules of each. */
#pragma once

#include "common/wire/wire.h"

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

struct conn_state_rules {
	unsigned next_states; /* a bit for each state that may follow */
	unsigned messages;    /* a bit for each wire_type that the client may send */
	uint64_t deadline;    /* the longest that it may last; 0 for no limit */
};

extern const struct conn_state_rules conn_state_rules[CONN_STATE_COUNT];
