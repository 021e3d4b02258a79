/* A change to a running server that takes a while. The server does not stop before it has ended. */
#pragma once

#include "server/daemon.h"

struct admin_op {
	struct daemon *daemon;
	struct control_call *call; /* NULL if a signal asked for it */
	json_object *answer, *notes;
	struct list queue_node;
	void (*start)(struct admin_op *op); /* set while it waits in the queue */
	int result;
	struct error error;
	struct blocking_call blocking;     /* for any step */
	void (*next)(struct admin_op *op); /* the step after the present wait */
	unsigned retiring_count;
	struct list arrivals; /* exports on their way in, whose names are taken meanwhile */
};

static inline struct admin_op *admin_op_of(struct blocking_call *call)
{
	return container_of(call, struct admin_op, blocking);
}

/* `op` starts zeroed. */
void admin_op_begin(struct admin_op *op, struct daemon *daemon, struct control_call *call);
/*
 * For one that reads or writes the config files. Calls `start` once the server is ready and all
 * earlier such operations have ended, which may be at once.
 */
void admin_op_enqueue(struct admin_op *op, void (*start)(struct admin_op *op));
/* Starts the first operation of the queue, if it may start. */
void admin_ops_resume(struct daemon *daemon);
/* Takes the outcome of a blocking step. */
void admin_op_take_result(struct admin_op *op, int result, const struct error *error);
/* Sends the answer, or the error if `result` is negative. The owner then frees it. */
void admin_op_end(struct admin_op *op);

/* Something that did not go as asked: for the log and the caller. */
void admin_op_note(struct admin_op *op, const char *format, ...) PRINTF_LIKE(2);

/* Fails unless the server is serving, and no other export has the name. Borrows `settings`. */
int admin_op_plan_arrival(struct admin_op *op, const struct export_settings *settings);
/* Opens all of them, and then calls `next`. After a failure, those opened have been closed. */
void admin_op_open_arrivals(struct admin_op *op, void (*next)(struct admin_op *op));
void admin_op_start_arrivals(struct admin_op *op);

void admin_op_retire(struct admin_op *op, struct export *export);
/* Calls `next` once they are gone, which may be at once. */
void admin_op_await_retirements(struct admin_op *op, void (*next)(struct admin_op *op));

int daemon_check_serving(const struct daemon *daemon, struct error *error);
