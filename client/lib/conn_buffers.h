/* Keeps one connection's registered buffers in step with the session's table. On the main loop. */
#pragma once

#include "client/lib/io_queue.h"

enum conn_buffers_state { /* what it waits for; each leads to the next */
	BUFFERS_IDLE,
	BUFFERS_WITHDRAWING, /* the I/O queues to finish with the buffers that are to go */
	BUFFERS_REGISTERING,
	BUFFERS_PUBLISHING, /* the I/O queues to learn of the new ones */
};

struct conn_buffers {
	struct loop *main_loop;
	struct link_pd *pd; /* NULL on a connection that can only copy */
	unsigned uses;
	struct task *updated;
	struct client_io_queue *const *io_queues;
	unsigned io_queue_count;

	enum conn_buffers_state state;
	bool is_stopped;
	struct buffer_table table, earlier_table; /* as of the latest update, and the one before */
	struct buffer_mrs registered;
	struct buffer_mrs published; /* the I/O queues read this until they have all answered */
	struct wait_group answers;
	struct task answered;
	struct blocking_call call;
	int result; /* of the latest update */
	struct error error;
};

/* Defers `updated` at the end of each update. */
void conn_buffers_init(struct conn_buffers *buffers, struct loop *main_loop, struct link_pd *pd,
		       unsigned uses, struct task *updated);
/* While it is idle. Returns what the I/O queues start with; later updates reach them. */
const struct buffer_mrs *conn_buffers_attach(struct conn_buffers *buffers,
					     struct client_io_queue *const *io_queues,
					     unsigned count);

/* Starts an update, unless one is under way or none is needed. */
void conn_buffers_update(struct conn_buffers *buffers, const struct buffer_table *table);
bool conn_buffers_match(const struct conn_buffers *buffers, const struct buffer_table *table);
/* Fails if the latest update left a buffer unregistered. */
int conn_buffers_result(const struct conn_buffers *buffers, struct error *error);

/* Cuts an update short. Call it before the I/O queues are detached. */
void conn_buffers_stop(struct conn_buffers *buffers);
bool conn_buffers_is_idle(const struct conn_buffers *buffers);
/* Blocks. Once it is idle and the links are destroyed. */
void conn_buffers_deregister(struct conn_buffers *buffers);
