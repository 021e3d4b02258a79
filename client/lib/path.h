/* A path is one target. It holds one connection at a time, and dials again when that has gone. */
#pragma once

#include "client/lib/conn.h"

struct path {
	struct client_session *session;
	unsigned index;
	struct client_conn *conn; /* NULL between tries */
	struct timer retry;
	uint64_t dialled;
	unsigned failure_count; /* since it was last up for a while */
	uint64_t connect_time;  /* what a connect is expected to take */
	bool has_been_up;
	uint64_t since; /* it last came up or went down */
	int last_code;  /* 0 until it has failed */
	struct error last_error;
	struct error notice; /* the server's, as last logged */
};

void path_start(struct path *path, struct client_session *session, unsigned index);
/* Dials no more. It has ended once `connection` is NULL. */
void path_stop(struct path *path);
/* For the end of a start: logs why it is down, unless that is the session's own failure. */
void path_log_start(const struct path *path);
bool path_is_up(const struct path *path);
struct address_text path_name(const struct path *path);

/* For its connection. */

void path_note_connect_time(struct path *path, uint64_t time);
void path_came_up(struct path *path);
void path_failed(struct path *path, bool was_up, int code, const struct error *cause);
void path_closed(struct path *path);
