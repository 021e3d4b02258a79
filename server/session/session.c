/*
 * Admits conns to an export, and keeps old writes from landing on new ones: a conn is answered only
 * once those that it replaces, or asks to have fenced, have finished all their disk I/O and gone.
 */
#include <string.h>

#include "common/base/log.h"
#include "server/session/conn.h"

static bool same_session(const struct conn *a, const struct conn *b)
{
	return id_equal(&a->claim.session, &b->claim.session);
}

static struct lease *lease_of(const struct conn *conn)
{
	return conn->is_writer ? lease_find(&conn->export->export_state.writers, &conn->claim)
			       : NULL;
}

static bool replaces(const struct conn *conn, const struct conn *other)
{
	if (same_session(conn, other))
		return other->path == conn->path && other->generation < conn->generation;
	if (!conn->is_writer || !other->is_writer)
		return false;

	const struct lease *lease = lease_of(other);

	return lease == NULL || lease->displaced_by == conn->claim.epoch;
}

/* True once none is left. */
static bool close_replaced_conns(struct conn *conn)
{
	bool are_gone = true;

	list_for_each(other, &conn->export->conns, struct conn, export_node) {
		if (!replaces(conn, other))
			continue;
		if (other->state < CONN_PARTING && !same_session(conn, other))
			log_info("%s: %s takes over from %s", conn->export->name, conn_name(conn),
				 conn_name(other));
		conn_close(other);
		are_gone = false;
	}
	return are_gone;
}

/* True once it is gone. */
static bool close_generation(struct conn *conn, uint64_t generation)
{
	list_for_each(other, &conn->export->conns, struct conn, export_node) {
		if (same_session(conn, other) && other->generation == generation) {
			conn_close(other);
			return false;
		}
	}
	return true;
}

static void answer_fences(struct conn *conn)
{
	for (unsigned i = conn->fence_count; i-- > 0;) {
		if (close_generation(conn, conn->fences[i])) {
			ctrl_msg_send_number(&conn->msgs, WIRE_FENCED, conn->fences[i]);
			conn->fences[i] = conn->fences[--conn->fence_count];
		}
	}
}

void session_review(struct conn *conn)
{
	bool has_lost_lease = conn->is_writer && lease_of(conn) == NULL;

	if (conn->state == CONN_ADMITTED && has_lost_lease)
		conn_close(conn);
	/* Durable first: a takeover that cannot be saved must not disturb anybody. */
	if (conn->state == CONN_ADMITTED && conn->export->saved_version >= conn->state_version &&
	    close_replaced_conns(conn))
		conn_resources_issue(conn);
	if (conn->state < CONN_PARTING)
		answer_fences(conn);
}

bool session_confirm(struct conn *conn)
{
	struct lease *lease = lease_of(conn);

	if (lease != NULL)
		lease_confirm(&conn->export->export_state.writers, lease);
	return lease != NULL || !conn->is_writer;
}

int session_fence(struct conn *conn, const void *message, size_t size, struct error *error)
{
	const struct wire_number *fence = message;

	if (conn->fence_count == CONN_FENCES_MAX)
		return wire_violation(error, "too many fences at once");
	conn->fences[conn->fence_count++] = from_le64(fence->value);
	export_review(conn->export);
	return 0;
}

struct conn *session_next(struct export *export, const struct conn *previous)
{
	const struct list *node = previous != NULL ? &previous->export_node : &export->conns;

	for (struct conn *conn;
	     (conn = list_after(&export->conns, node, struct conn, export_node)) != NULL;
	     node = &conn->export_node)
		if (conn->state < CONN_PARTING &&
		    (previous == NULL || !same_session(conn, previous)))
			return conn;
	return NULL;
}

/* A session's conns lie together, so that one pass finds every session. */
static void join_export(struct conn *conn, struct export *export)
{
	struct list *place = export->conns.prev;

	list_for_each(other, &export->conns, struct conn, export_node)
		if (same_session(conn, other))
			place = &other->export_node;
	conn->export = export;
	list_insert_after(place, &conn->export_node);
}

static unsigned count_sessions(struct server *server)
{
	unsigned count = 0;

	list_for_each(export, &server->exports, struct export, node)
		for (struct conn *conn = NULL; (conn = session_next(export, conn)) != NULL;)
			count++;
	return count;
}

/* A client that comes back, or restarts, takes its own place and needs no other. */
static int check_client_limit(const struct conn *conn, const struct export *export,
			      struct error *error)
{
	unsigned limit = conn->server->settings.max_clients;

	list_for_each(other, &export->conns, struct conn, export_node)
		if (same_session(conn, other) ||
		    (conn->is_writer && other->is_writer &&
		     id_equal(&conn->claim.token, &other->claim.token)))
			return 0;
	if (count_sessions(conn->server) < limit)
		return 0;
	return error_set_reason(error, REASON_TOO_MANY_CLIENTS,
				"the server is at its limit of %u clients; stop one, or raise its "
				"--max-clients",
				limit);
}

static int check_generation(const struct conn *conn, const struct export *export,
			    struct error *error)
{
	if (conn->path >= WIRE_PATHS_MAX || !id_is_set(&conn->claim.session))
		return wire_violation(error, "an OPEN for no valid session or path");
	list_for_each(other, &export->conns, struct conn, export_node)
		if (same_session(conn, other) &&
		    (other->generation == conn->generation ||
		     (other->path == conn->path && other->generation > conn->generation)))
			return error_set_reason(
				error, REASON_REPLACED,
				"a later connection has replaced this one; use that");
	return 0;
}

/* A session's id lets a conn fence and close the others, and is no secret: `status` shows it. */
static int check_session_owner(const struct conn *conn, const struct export *export,
			       struct error *error)
{
	list_for_each(other, &export->conns, struct conn, export_node)
		if (same_session(conn, other) && (strcmp(other->identity, conn->identity) != 0 ||
						  other->is_writer != conn->is_writer))
			return error_set_reason(
				error, REASON_NOT_ALLOWED,
				"that session belongs to another client; start a new one");
	return 0;
}

static int check_access(const struct conn *conn, const struct export *export, struct error *error)
{
	if (conn_access_grade(conn, export) >= (conn->is_writer ? ACCESS_WRITE : ACCESS_READ))
		return 0;
	return error_set_reason(
		error, REASON_NOT_ALLOWED,
		"this client may not %s '%s'; check the server's --read-only and --allow",
		conn->is_writer ? "write to" : "open", export->name);
}

/* An export that is read-only or in memory keeps no history to hold the client's against. */
static int check_checkpoint(const struct conn *conn, struct export *export,
			    const struct wire_open *open, size_t size, struct error *error)
{
	struct wire_checkpoint shown;

	if (!(conn->resources.features & WIRE_FEATURE_CHECKPOINTS))
		return 0;
	if (size < sizeof(*open) + sizeof(shown))
		return wire_violation(error, "an OPEN that lacks its checkpoint");
	memcpy(&shown, open + 1, sizeof(shown));

	struct checkpoint seen = checkpoint_from_wire(&shown);

	if (export->file == NULL || export_state_includes(&export->export_state, &seen))
		return 0;
	/* The lease may know a more exact cause. */
	if (conn->is_writer &&
	    lease_check_resume(&export->export_state.writers, &conn->claim, error) < 0)
		return -ESTALE;
	return error_set_reason(
		error, REASON_STALE_HISTORY,
		"the server's history of this export lacks what this client has seen, as "
		"with a stale copy, a snapshot, or state that was restored or lost; check "
		"which image the server has, then unmount and attach afresh");
}

static int take_lease(struct conn *conn, struct export *export, bool is_takeover,
		      struct error *error)
{
	struct lease_table *writers = &export->export_state.writers;
	struct lease_terms terms = {export->writers, is_takeover, loop_now(conn->msgs.main_loop)};
	const struct lease *held = lease_find(writers, &conn->claim);
	bool is_on_record = held != NULL && held->claim.duration == conn->claim.duration;
	int err = lease_grant(writers, &conn->claim, &terms, error);

	if (err < 0)
		return err;

	struct lease *lease = lease_find(writers, &conn->claim);

	/* A copy of the state that lacks this instance's branch then shows as one. */
	if (export->branch_version == 0)
		export_add_checkpoint(export);
	else if (!is_on_record)
		export_save_state(export);
	if (!is_on_record)
		lease->version = export->version;
	conn->state_version = max_u64(lease->version, export->branch_version);
	return 0;
}

static void read_open(struct conn *conn, const struct wire_open *open)
{
	struct lease_claim claim = {
		.token = open->lease_token,
		.run = from_le64(open->run),
		.session = open->session,
		.epoch = from_le64(open->epoch),
		.duration = wire_ms_duration(from_le64(open->lease_ms)),
	};
	char holder[WIRE_HOLDER_BYTES];

	text_escape(holder, sizeof(holder), open->holder);
	text_format(claim.holder, sizeof(claim.holder), "%s at %s", holder, conn_name(conn));
	client_names_take_host(&claim.names, holder);
	text_copy(claim.names.address, sizeof(claim.names.address),
		  address_of_socket(conn->info.kind, &conn->info.peer).host);
	text_copy(claim.names.identity, sizeof(claim.names.identity), conn->identity);
	conn->claim = claim;
	conn->is_writer = wire_has_flag(&open->header, WIRE_OPEN_WRITE);
	conn->path = from_le32(open->path);
	conn->generation = from_le64(open->generation);
}

int session_open(struct conn *conn, const void *message, size_t size, struct error *error)
{
	const struct wire_open *open = message;
	struct export *export = server_find_export(conn->server, conn->chosen_name);

	if (conn->self_test != NULL)
		return wire_violation(error, "an OPEN after a self-test");
	if (export == NULL || !id_equal(&export->instance, &conn->chosen_instance))
		return error_set_reason(error, REASON_EXPORT_CLOSING,
					"the export has just been closed; look it up again");
	read_open(conn, open);

	int err = export_check_serving(export, &conn->claim.session, error);

	if (err == 0)
		err = check_access(conn, export, error);
	if (err == 0)
		err = check_session_owner(conn, export, error);
	if (err == 0)
		err = check_generation(conn, export, error);
	if (err == 0)
		err = check_client_limit(conn, export, error);
	if (err == 0)
		err = conn_resources_negotiate(conn, open, error);
	if (err == 0)
		err = check_checkpoint(conn, export, open, size, error);
	if (err == 0 && conn->is_writer)
		err = take_lease(conn, export, wire_has_flag(&open->header, WIRE_OPEN_TAKEOVER),
				 error);
	if (err < 0)
		return err;
	join_export(conn, export);
	conn_enter(conn, CONN_ADMITTED);
	return 0;
}

int session_ping(struct conn *conn, const void *message, size_t size, struct error *error)
{
	const struct wire_number *ping = message;
	uint64_t duration = wire_ms_duration(from_le64(ping->value));
	struct export *export = conn->export;
	struct lease *lease = export != NULL ? lease_of(conn) : NULL;

	if (lease != NULL && lease->claim.duration != duration) {
		lease->claim.duration = duration;
		export_save_state(export);
		lease->version = export->version;
	}
	ctrl_msg_send_number(&conn->msgs, WIRE_PONG,
			     export != NULL ? atomic_load(&export->backend->size) : 0);
	return 0;
}

int session_close(struct conn *conn, const void *message, size_t size, struct error *error)
{
	struct wire_header closed = wire_header(WIRE_CLOSED, 0);
	struct export *export = conn->export;
	struct lease *lease = lease_of(conn);

	if (lease != NULL) {
		lease_remove(&export->export_state.writers, lease);
		export_save_state(export);
	}
	log_limited(LOG_LEVEL_INFO, "%s: %s has left", export->name, conn_name(conn));
	ctrl_msg_send(&conn->msgs, &closed, sizeof(closed));
	list_for_each(other, &export->conns, struct conn, export_node)
		if (same_session(conn, other))
			conn_part(other);
	return 0;
}

static bool has_other_path(const struct conn *conn)
{
	list_for_each(other, &conn->export->conns, struct conn, export_node)
		if (other != conn && same_session(conn, other))
			return true;
	return false;
}

void session_leave(struct conn *conn)
{
	struct export *export = conn->export;
	struct lease *lease = lease_of(conn);

	if (conn->is_writer && !has_other_path(conn)) {
		if (lease != NULL && lease->is_confirmed) {
			lease->absent_since = loop_now(conn->msgs.main_loop);
		} else if (lease != NULL) {
			lease_remove(&export->export_state.writers, lease);
			export_save_state(export);
		}
		if (export->state == EXPORT_SERVING && conn->resources.joined_count > 0)
			export_sync_soon(export);
	}
	list_remove(&conn->export_node);
	export_review(export);
}
