/* An export's sessions: who may join, who may write, and who must wait for whom. */
#pragma once

#include "server/export/state.h"
#include "server/session/session.h"

enum {
	EVICTIONS_KEPT = 64
};

/* The export sets all of `host` and `state_writer`. Others may walk `sessions`. */
struct session_table {
	struct session_host host;
	struct state_writer *state_writer;
	struct list sessions;

	uint64_t admission_version;  /* of the state, when its count of admissions last changed */
	struct io_stats ended_stats; /* of the sessions that are gone */
	struct id evicted[EVICTIONS_KEPT]; /* these may not come back; the oldest is overwritten */
	unsigned eviction_count;
};

/* Makes a session for each lease in the state file. */
void session_table_start(struct session_table *table);
/* Frees the sessions, none of which may have a connection. Their leases stay in the state. */
void session_table_clear(struct session_table *table);

/* Checks an OPEN, grants its lease, and gives its connection to a session. */
int session_table_admit(struct session_table *table, struct session_request *request,
			unsigned writers_max, struct error *error);
/* Answers fences, opens the connections that need wait no longer, and frees ended sessions. */
void session_table_review(struct session_table *table);

/* Ends a session for good, and frees its lease. False if there is no such session. */
bool session_table_evict(struct session_table *table, const struct id *id);
/* Drops expired leases past the limit. Fails, changing nothing, if more than that are held. */
int session_table_limit_writers(struct session_table *table, unsigned limit, struct error *error);

/* NULL if there is none. */
struct session *session_table_find(const struct session_table *table, const struct id *id);
/* Includes connections that are still closing. */
bool session_table_has_conns(const struct session_table *table);
/* The name of a client that is connected or holds a lease, or NULL. */
const char *session_table_any_user(const struct session_table *table);
/* When the oldest request now on the disk arrived, or FOREVER. */
uint64_t session_table_oldest_request(const struct session_table *table);
void session_table_add_stats(const struct session_table *table, struct io_stats *sum,
			     io_stats_adder *add);
