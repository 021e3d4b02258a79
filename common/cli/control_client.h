/* The other end of the control socket: for commands that talk to a running program. All block. */
#pragma once

#include "common/cli/control.h"
#include "common/cli/options.h"
#include "common/json/json.h"

#define CONTROL_STATUS_TIMEOUT (10 * SECOND)

struct control_target {
	const char *role;     /* "server" or "client" */
	const char *control;  /* --control, or NULL to look in the runtime directory */
	const char *selector; /* a pid, or a status field such as the device; or NULL for any */
	uint64_t timeout;
};

/* --control and --timeout. */
extern const struct option_spec control_target_options[];

json_object *request_create(const char *name);

/*
 * Sends the request and frees it. The caller frees *result; `result` may be NULL. Fails with
 * -EREMOTE if the program refuses, -ENOENT if none listens, and -ECONNRESET if it exits first.
 */
int control_ask_at(const char *path, json_object *request, uint64_t timeout, json_object **result,
		   struct error *error);

/* Lists the programs that match `program`. Free list->paths. Fails with -ENOENT if none does. */
int control_find_all(const struct control_target *program, struct socket_paths *list,
		     struct error *error);
/* Finds the one program that matches. If several do, the error lists them. */
int control_find(const struct control_target *program, struct socket_path *path,
		 struct error *error);

/* control_find(), then control_ask_at(). */
int control_ask(const struct control_target *program, json_object *request, json_object **result,
		struct error *error);
