/*
 * The control socket, as a running program serves it on its main loop. A connection carries one
 * line of JSON, {"request": NAME, ...}, and one back: {"result": {...}} or {"error": SENTENCE}.
 */
#pragma once

#include "common/base/error.h"
#include "common/base/unix_socket.h"
#include "common/json/json.h"
#include "common/loop/loop.h"

enum {
	CONTROL_REQUEST_BYTES_MAX = 64 * 1024,
	CONTROL_CALLS_MAX = 32,
	/* Calls that wait for their handler. The other slots stay free for `status`. */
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

/* Each of these ends the call, even if the caller has gone. They free `result`; NULL means {}. */
void control_answer(struct control_call *call, json_object *result);
void control_refuse(struct control_call *call, const struct error *error);
/* Answers "status" with `report`, and adds the count of dropped log lines to it. */
void control_answer_status(struct control_call *call, json_object *report);

/* A request's text argument, borrowed. Fails if it is missing. */
int control_argument(json_object *request, const char *name, const char **text,
		     struct error *error);

/* The user's runtime directory, which holds a server-*.sock or client-*.sock for each program. */

struct socket_path {
	char text[256];
};

struct socket_paths {
	struct socket_path *paths; /* to be freed */
	unsigned count;
};

/* Creates the directory if need be, and names a socket for this process. */
int control_directory_reserve(const char *role, struct socket_path *path, struct error *error);

/* Lists the sockets of running programs, sorted by name. Removes those that dead programs left. */
int control_directory_list(const char *role, struct socket_paths *list, struct error *error);
