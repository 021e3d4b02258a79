/*
 * The control socket, as a running program serves it on its main loop. A connection carries one
 * line of JSON, {"request": NAME, ...}, and one back: {"result": {...}} or {"error": SENTENCE}.
 */
#pragma once

#include "common/base/unix_socket.h"
#include "common/loop/accept.h"
#include "common/state/state_json.h"

enum {
	CONTROL_REQUEST_BYTES_MAX = 64 * 1024,
	CONTROL_CALLS_MAX = 32,
	/* Calls whose work is under way. The rest of the room keeps `status` within reach. */
	CONTROL_WORKING_CALLS_MAX = 16,
};

struct control_call;

struct control_handler {
	const char *name; /* NULL ends a table */
	/* Must not block. Answers once, now or later; until then `request` stays valid. */
	void (*handle)(void *context, struct control_call *call, json_object *request);
};

struct control {
	struct loop *main_loop; /* NULL while closed */
	const struct control_handler *handlers;
	void *context;
	struct unix_socket socket;
	struct accept_watch watch;
	struct list calls;
	unsigned call_count;
};

/* Blocks for a moment. `control` starts zeroed. */
int control_open(struct control *control, struct loop *main_loop, const char *path,
		 const struct control_handler *handlers, void *context, struct error *error);
/* Hangs up on calls that are unanswered, and frees them. Harmless if it is not open. */
void control_close(struct control *control);

/* Either ends the call, whether or not the caller still waits. Takes `result`; NULL is empty. */
void control_answer(struct control_call *call, json_object *result);
void control_refuse(struct control_call *call, const struct error *error);

/* A request's text argument, borrowed. Fails if it is missing. */
int control_argument(json_object *request, const char *name, const char **text,
		     struct error *error);
