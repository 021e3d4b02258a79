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
/* The peer goes away. */
void puppet_hang_up(struct puppet *puppet);
