/*
 * The client's end of a control link, on the main loop: it resolves, connects, agrees on a version,
 * authenticates, proves that a full packet gets through, and then keeps the heartbeat.
 */
#pragma once

#include "common/wire/ctrl_msg.h"

/* How to reach a server. It outlives the control connections that use it. */
struct destination {
	struct address address;
	const struct transport *transport;
	const struct keyring *keyring; /* NULL for no authentication */
	bool reloads_key;              /* each connect first reads the key file again */
	struct keyring *reloaded;      /* what `keyring` then is; for the owner to destroy */
	struct link_route route;       /* the peer is the last address that the name had */
	struct sockaddr_storage last_reached;
};

struct ctrl_conn_events {
	void (*ready)(void *context);
	/* After ready(): every message but a refusal. An error fails the control connection. */
	int (*received)(void *context, enum wire_type type, const void *message, size_t size,
			struct error *error);
	/* Once and last. A refusal sets error->class. It may call ctrl_conn_end(). */
	void (*failed)(void *context, int code, const struct error *error);
};

/* The owner may change these at any time. */
struct heartbeat {
	uint64_t interval;
	uint64_t timeout; /* for an answer */
	uint64_t lease;   /* what each ping asks for */
};

#define HEARTBEAT_DEFAULT ((struct heartbeat){SECOND, 3 * SECOND, 0})
#define CONNECT_TIMEOUT_DEFAULT (5 * SECOND)

enum ctrl_conn_state { /* what it waits for */
	CTRL_CONN_NEW,
	CTRL_CONN_RESOLVING,
	CTRL_CONN_CONNECTING,
	CTRL_CONN_MOVING_ON, /* to the name's next address */
	CTRL_CONN_HELLO,
	CTRL_CONN_AUTHENTICATING,
	CTRL_CONN_PROBING,
	CTRL_CONN_READY,
};

struct lookup;

struct ctrl_conn {
	struct ctrl_msgs msgs;
	struct destination *destination;
	const struct ctrl_conn_events *events;
	void *context;
	enum ctrl_conn_state state;
	struct lookup *lookup;
	struct resolved resolved; /* the name's addresses, which are tried in turn */
	unsigned tried_count;
	struct error failures;       /* of those tried so far */
	struct wait_group replacing; /* the link of the last try */
	struct task try_next;
	struct wait_group *ending; /* the owner's, if it has ended us meanwhile */
	struct timer timer;        /* the present step's deadline, and then the heartbeat */
	uint64_t connect_timeout;
	bool has_awaited_delay; /* the link's connect_delay, on top of that */
	uint64_t connect_time;  /* how long that took; 0 until it has worked */
	uint64_t step_started;
	struct heartbeat heartbeat;
	unsigned unanswered_pings;
	uint64_t silence;
};

void ctrl_conn_start(struct ctrl_conn *ctrl, struct loop *main_loop,
		     struct destination *destination, uint64_t connect_timeout,
		     const struct ctrl_conn_events *events, void *context);
/* Destroys the link and its domain, as link_destroy() does. Not within ready() or received(). */
void ctrl_conn_end(struct ctrl_conn *ctrl, struct wait_group *group);

/* With the signature of a link's failure callbacks. */
void ctrl_conn_fail(void *context, int code, const struct error *error);

/* One more than the heartbeat sends. */
void ctrl_conn_ping(struct ctrl_conn *ctrl, uint32_t flags);
/* For LIST and LOOKUP. */
void ctrl_conn_send_name(struct ctrl_conn *ctrl, enum wire_type type, const char *name);
/* Sends an ECHO of WIRE_ECHO_BYTES, and checks its answer. */
void ctrl_conn_send_echo(struct ctrl_conn *ctrl);
int ctrl_conn_check_echo(const void *message, size_t size, struct error *error);
