/* A change to a running server that takes a while. The server does not stop before it has ended. */
#pragma once

#include "server/daemon.h"

struct change {
	struct daemon *daemon;
	struct list node;
	struct control_call *call; /* NULL if a signal asked for it */
	json_object *notes;
	int result;
	struct error error;
	struct job job;
	void (*next)(struct change *change); /* the step after the present wait */
	unsigned retiring_count;

	/* Exports on their way in. Their names are taken until it ends. */
	const struct export_settings **arrivals;
	struct export **opened;
	unsigned arrival_count, opened_count;
};

/* `change` starts zeroed. */
void change_begin(struct change *change, struct daemon *daemon, struct control_call *call);
/* Answers with the notes, or with the error if `result` is negative. The owner then frees it. */
void change_end(struct change *change);

/* Something that did not go as asked: for the log and the caller. */
void change_note(struct change *change, const char *format, ...) PRINTF_LIKE(2);

/* Fails unless the server is serving, and no other export has the name. Borrows `settings`. */
int change_plan_arrival(struct change *change, const struct export_settings *settings);
/* Opens all of them, and then calls `next`. After a failure, those opened have been closed. */
void change_open_arrivals(struct change *change, void (*next)(struct change *change));
void change_start_arrivals(struct change *change);

void change_retire(struct change *change, struct export *export);
/* Calls `next` once they are gone, which may be at once. */
void change_await_retirements(struct change *change, void (*next)(struct change *change));

int daemon_check_serving(const struct daemon *daemon, struct error *error);
