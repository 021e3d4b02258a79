/* The steps that all requests about one export share: finding it, --save, and the answer. */
#pragma once

#include "server/admin/admin_op.h"
#include "server/admin/drop_in.h"

struct admin_request;

struct request_type {
	/* If it succeeds it must call request_end(), at once or later. */
	int (*start)(struct admin_request *request);
	bool can_save;
	enum drop_in_change change;
};

struct admin_request {
	struct admin_op op;
	const struct request_type *type;
	json_object *message; /* valid until the answer, as is all text that is taken from it */
	const char *name;
	struct export *export;
	bool has_acted; /* the server is now as was asked, so --save commits even after an error */

	struct export_settings settings; /* add, set */
	uint64_t size;                   /* resize: 0 for the source's own */
	struct source_place place;       /* remove */
	struct id session;               /* evict */
	struct timer timer;

	bool is_staged;
	struct drop_in drop_in;
};

static inline struct admin_request *request_of(struct admin_op *op)
{
	return container_of(op, struct admin_request, op);
}

void request_run(struct daemon *daemon, struct control_call *call, json_object *message,
		 const struct request_type *type);
/* Sets request->export to the one that the request names, which must be serving. */
int request_find_export(struct admin_request *request);
/* Notes success for the answer. `has_changed` is false if all was as asked already. */
void request_note_done(struct admin_request *request, bool has_changed);
/* Commits or aborts a --save, answers, and frees the request. */
void request_end(struct admin_op *op);
