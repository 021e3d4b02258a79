/* The caller's own memory, registered so that data moves to and from it with no copy. */
#pragma once

#include "common/link/link.h"

enum {
	BUFFERS_MAX = 64
};

struct buffer {
	void *base; /* NULL in a free slot */
	size_t size;
};

/* What a session wants registered on each of its connections. */
struct buffer_table {
	struct buffer slots[BUFFERS_MAX];
	uint64_t version; /* counts the changes */
};

/* What one connection has registered. */
struct buffer_mrs {
	struct link_mr *mrs[BUFFERS_MAX];
	unsigned count;
};

int buffer_table_add(struct buffer_table *table, struct buffer buffer, struct error *error);
int buffer_table_remove(struct buffer_table *table, const void *base, struct error *error);

static inline bool mr_holds(const struct link_mr *mr, const void *data, size_t length)
{
	return range_fits((uintptr_t)data - (uintptr_t)mr->base, length, mr->size);
}

/* The region that holds all of these bytes, or NULL. */
static inline const struct link_mr *buffer_mrs_find(const struct buffer_mrs *set, const void *data,
						    size_t length)
{
	for (unsigned i = 0; i < set->count; i++)
		if (mr_holds(set->mrs[i], data, length))
			return set->mrs[i];
	return NULL;
}

/* Keeps one connection's registered buffers in step with the session's table. On the main loop. */

enum conn_buffers_state { /* what it waits for; each leads to the next */
	BUFFERS_IDLE,
	BUFFERS_WITHDRAWING, /* the I/O queues to finish with the buffers that are to go */
	BUFFERS_REGISTERING,
	BUFFERS_PUBLISHING, /* the I/O queues to learn of the new ones */
};

struct client_io_queue;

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
