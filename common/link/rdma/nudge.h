/*
 * Soft-iWARP answers a connect before it starts to watch the socket. A first message that arrives
 * in between lies unread until more data comes. So a connector that hears nothing sends an empty
 * RDMA WRITE, which takes no receive and touches no memory.
 */
#pragma once

#include "common/loop/loop.h"

struct nudge {
	struct timer timer;
	uint64_t delay;
};

struct connection;

/* On the user's loop. */
void nudge_start(struct connection *connection);
void nudge_stop(struct nudge *nudge);
