/* A link whose peer is the fuzzer. It checks what the code under test sends, and then drops it. */
#pragma once

#include "common/link/link.h"
#include "tests/fuzz/fuzz.h"

enum puppet_state {
	PUPPET_NEW,
	PUPPET_CONNECTED,
	PUPPET_RUNNING,
	PUPPET_STOPPED,
	PUPPET_DESTROYED,
};

/* The target owns the struct, which stays valid after link_destroy(). */
struct puppet {
	struct link link;
	enum puppet_state state;
	bool has_hung_up;
	bool is_refused;
	struct link_setup setup;
	const struct link_user *user;
	void *user_context;
	uint8_t *sent; /* the latest message */
	size_t sent_bytes;
	unsigned notice_count; /* calls of transferred() that are due */
};

/* As a listener would give it. link_accept() also stands in for connecting. */
void puppet_init(struct puppet *puppet);
/* Gives the user a message, if it runs and the message fits, and settles the loop. */
void puppet_deliver(struct puppet *puppet, struct input message);

enum {
	TROUPE_SIZE = 16
};

/* The links of one run, in the order in which they were made. */
struct troupe {
	struct puppet puppets[TROUPE_SIZE];
	unsigned count;
};

/* A step of the input is an action, a number, and a chunk. The number is mostly a link's. */
enum troupe_action {
	TROUPE_SEND,    /* the chunk */
	TROUPE_CONNECT, /* the target's to define */
	TROUPE_HANG_UP,
	TROUPE_WAIT,    /* for that many tenths of a second */
	TROUPE_REFLECT, /* sends back the latest message */
	TROUPE_ACTION_COUNT
};

/* NULL once all are used. */
struct puppet *troupe_add(struct troupe *troupe);
/* Takes one step. `connect` may be NULL. */
void troupe_step(struct troupe *troupe, struct input *input, void (*connect)(unsigned number));
void troupe_hang_up(struct troupe *troupe);
