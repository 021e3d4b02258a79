#include "server/session/session.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "server/session/env.h"

/* A client's OPEN, decoded: which session it joins, and what it asks for. */

void session_request_decode(struct session_request *request, struct conn *conn,
			    const struct wire_open *open)
{
	struct lease_claim *claim = &request->claim;
	char holder[WIRE_HOLDER_BYTES];

	*request = (struct session_request){
		.conn = conn,
		.claim.token = open->lease_token,
		.claim.run = from_le64(open->run),
		.claim.session = open->session,
		.claim.epoch = from_le64(open->epoch),
		.claim.duration = wire_ms_duration(from_le64(open->lease_ms)),
		.is_writer = wire_has_flag(&open->header, WIRE_OPEN_WRITE),
		.is_takeover = wire_has_flag(&open->header, WIRE_OPEN_TAKEOVER),
		.is_handover = wire_has_flag(&open->header, WIRE_OPEN_HANDOVER),
		.path = from_le32(open->path),
		.generation = from_le64(open->generation),
	};
	request->excludes_writers =
		!request->is_writer && wire_has_flag(&open->header, WIRE_OPEN_NO_WRITER);
	text_escape(holder, sizeof(holder), open->holder);
	text_format(claim->holder, sizeof(claim->holder), "%s at %s", holder, conn->name);
	client_names_take_host(&claim->names, holder);
	text_copy(claim->names.address, sizeof(claim->names.address),
		  address_of_socket(conn->info.kind, &conn->info.peer).host);
	text_copy(claim->names.identity, sizeof(claim->names.identity), conn->identity);
}

int session_request_negotiate(struct session_request *request, const struct wire_open *open,
			      size_t size, const struct server_settings *settings,
			      struct error *error)
{
	if (!wire_has_required_features(open->features))
		return error_set_reason(error, REASON_VERSION_MISMATCH,
					"the client is release 0.1.0, which this server does not "
					"serve; upgrade the client");
	if (size < sizeof(*open))
		return client_violation(error, "an OPEN that lacks its checkpoint");
	if (request->path >= WIRE_PATHS_MAX || !id_is_set(&request->claim.session))
		return client_violation(error, "an OPEN for no valid session or path");
	request->seen = checkpoint_from_wire(&open->checkpoint);
	return conn_params_negotiate(&request->params, open, settings, request->conn->info.kind,
				     error);
}

/* How long after a client has announced its restart the loss of a connection is no surprise. */
#define RESTART_GRACE (10 * SECOND)

enum {
	CONN_FENCES_MAX = 32,
	/* Only an open connection may ask, and a path has one at a time. */
	SESSION_FENCES_MAX = WIRE_PATHS_MAX * CONN_FENCES_MAX,
};

/* A client's request to be told when the connection of that generation can write no more. */
struct fence {
	struct conn *requester;
	uint64_t generation;
};

struct session {
	struct session_info info;
	struct session_host *host;
	struct list node;
	uint64_t state_version; /* see struct session_request */
	uint64_t restart_expected_until;
	uint64_t told_mark;
	bool may_have_written; /* since it last had no connection */
	struct fence fences[SESSION_FENCES_MAX];
	unsigned fence_count;
	struct io_stats stats; /* of its I/O queues that have stopped */
};

static const unsigned next_states[SESSION_STATE_COUNT] = {
	[SESSION_NEW] = BIT(SESSION_CONNECTED) | BIT(SESSION_AWAY) | BIT(SESSION_ENDED),
	[SESSION_CONNECTED] = BIT(SESSION_DRAINING),
	[SESSION_DRAINING] = BIT(SESSION_CONNECTED) | BIT(SESSION_AWAY) | BIT(SESSION_ENDED),
	[SESSION_AWAY] = BIT(SESSION_CONNECTED) | BIT(SESSION_ENDED),
};

static uint64_t now(const struct session *session)
{
	return loop_now(session->host->env->world.main_loop);
}

static enum session_state find_state(const struct session *session)
{
	session_for_each_conn(conn, session)
		if (conn_is_live(conn))
			return SESSION_CONNECTED;
	if (!list_is_empty(&session->info.conns))
		return SESSION_DRAINING;
	return session_lease(session) != NULL ? SESSION_AWAY : SESSION_ENDED;
}

/* The state follows from the connections and the lease. Nothing else changes it. */
static void session_update_state(struct session *session)
{
	struct session_info *info = &session->info;
	enum session_state state = find_state(session);

	if (state == info->state)
		return;
	assert(next_states[info->state] & BIT(state));
	session->host->env->connected_count -= info->state == SESSION_CONNECTED;
	session->host->env->connected_count += state == SESSION_CONNECTED;
	info->state = state;
	info->since = now(session);
}

/* The lease. */

struct lease *session_lease(const struct session *session)
{
	const struct session_info *info = &session->info;

	return info->is_writer ? lease_find(session->host->leases, &info->claim) : NULL;
}

static bool has_lost_lease(const struct session *session)
{
	return session->info.is_writer && session_lease(session) == NULL;
}

static void release_lease(struct session *session)
{
	struct lease *lease = session_lease(session);

	if (lease == NULL)
		return;
	lease_remove(session->host->leases, lease);
	session->host->events->save_leases(session->host);
}

static void set_lease_duration(struct session *session, uint64_t duration)
{
	struct lease *lease = session_lease(session);

	if (lease == NULL || lease->claim.duration == duration)
		return;
	lease->claim.duration = duration;
	lease->version = session->host->events->save_leases(session->host);
}

/* If OPENED was sent, start the lease's expiry. Otherwise release it. */
static void on_last_conn_closed(struct session *session)
{
	struct lease *lease = session_lease(session);

	if (lease != NULL && lease->is_confirmed)
		lease->away_since = now(session);
	else
		release_lease(session);
	session->host->leases->connected_count -= session->info.is_writer;
	if (session->may_have_written)
		session->host->events->writer_left(session->host);
	session->may_have_written = false;
}

/* Writer marks, by which a client knows whether others may have changed the export. */

uint64_t session_host_reader_mark(const struct session_host *host)
{
	return host->export->disks.backend->is_read_only
		       ? WIRE_MARK_STATELESS
		       : WIRE_MARK_FIRST + host->leases->confirmed_admissions;
}

/* A lease that has run out can still be resumed, and that makes no new epoch. */
static uint64_t writer_mark(const struct session *session)
{
	const struct session_host *host = session->host;

	if (session->info.is_writer)
		return host->leases->connected_count > 1 || host->leases->count > 1
			       ? WIRE_MARK_SHARED
			       : WIRE_MARK_FIRST + host->leases->confirmed_epoch;
	if (!session->info.excludes_writers &&
	    (host->leases->connected_count > 0 ||
	     lease_find_held(host->leases, now(session)) != NULL))
		return WIRE_MARK_SHARED;
	return session_host_reader_mark(host);
}

static void send_mark(const struct session *session, struct conn *conn)
{
	if (conn->resources.params.features & WIRE_FEATURE_WRITERS)
		conn_send_number(conn, WIRE_WRITERS, session->told_mark);
}

static void update_mark(struct session *session)
{
	uint64_t mark = writer_mark(session);

	if (mark == session->told_mark)
		return;
	session->told_mark = mark;
	session_for_each_conn(conn, session)
		if (conn->state == CONN_OPEN || conn->state == CONN_FINISHING)
			send_mark(session, conn);
}

/* Fences. */

static int add_fence(struct session *session, struct conn *requester, uint64_t generation,
		     struct error *error)
{
	unsigned count = 0;

	for (unsigned i = 0; i < session->fence_count; i++)
		count += session->fences[i].requester == requester;
	if (count == CONN_FENCES_MAX || session->fence_count == SESSION_FENCES_MAX)
		return client_violation(error, "too many fences at once");
	session->fences[session->fence_count++] = (struct fence){requester, generation};
	session->host->events->changed(session->host);
	return 0;
}

static void drop_fences_of(struct session *session, const struct conn *requester)
{
	for (unsigned i = session->fence_count; i-- > 0;)
		if (session->fences[i].requester == requester)
			session->fences[i] = session->fences[--session->fence_count];
}

/* Returns true once that connection is gone. */
static bool close_generation(struct session *session, uint64_t generation)
{
	session_for_each_conn(conn, session) {
		if (conn->generation == generation) {
			conn_close(conn);
			return false;
		}
	}
	return true;
}

static void answer_fences(struct session *session)
{
	for (unsigned i = session->fence_count; i-- > 0;) {
		struct fence *fence = &session->fences[i];

		if (conn_is_live(fence->requester) &&
		    close_generation(session, fence->generation)) {
			conn_send_number(fence->requester, WIRE_FENCED, fence->generation);
			*fence = session->fences[--session->fence_count];
		}
	}
}

/* Events of its connections. */

static void on_ping(struct session *session, struct conn *conn, const struct wire_number *ping)
{
	if (wire_has_flag(&ping->header, WIRE_PING_RESTARTING))
		session->restart_expected_until = now(session) + RESTART_GRACE;
	/* Send the mark before the PONG: a client whose samples differ relies on that order. */
	update_mark(session);
	set_lease_duration(session, wire_ms_duration(from_le64(ping->value)));
	conn_send_number(conn, WIRE_PONG, atomic_load(&session->host->export->disks.backend->size));
}

static void on_close(struct session *session, struct conn *requester)
{
	struct wire_header closed = wire_header(WIRE_CLOSED, 0);

	release_lease(session);
	log_limited(LOG_LEVEL_INFO, "%s: %s has left", session->host->export->name,
		    requester->name);
	conn_send(requester, &closed, sizeof(closed));
	session_for_each_conn(conn, session)
		conn_part(conn);
}

static int on_received(struct conn *conn, enum wire_type type, const void *message, size_t size,
		       struct error *error)
{
	const struct wire_number *number = message;

	if (type == WIRE_FENCE)
		return add_fence(conn->owner, conn, from_le64(number->value), error);
	if (type == WIRE_PING)
		on_ping(conn->owner, conn, number);
	if (type == WIRE_CLOSE)
		on_close(conn->owner, conn);
	return 0;
}

static void on_conn_lost(struct conn *conn, bool is_hangup, const struct error *error)
{
	const struct session *session = conn->owner;
	const char *export_name = session->host->export->name;

	if (now(session) < session->restart_expected_until)
		log_limited(LOG_LEVEL_INFO, "%s: %s is restarting", export_name, conn->name);
	else
		log_limited(LOG_LEVEL_WARNING, "%s: lost %s: %s", export_name, conn->name,
			    error->text);
}

static void on_conn_changed(struct conn *conn)
{
	struct session *session = conn->owner;

	session_update_state(session);
	session->host->events->changed(session->host);
}

static void on_conn_closed(struct conn *conn)
{
	struct session *session = conn->owner;

	drop_fences_of(session, conn);
	list_remove(&conn->node);
	session->may_have_written |= session->info.is_writer && conn_was_used(conn);
	if (list_is_empty(&session->info.conns))
		on_last_conn_closed(session);
	on_conn_changed(conn);
}

/* The lease becomes final just before its holder hears of it. */
static void on_conn_registered(struct conn *conn)
{
	struct session *session = conn->owner;
	struct lease *lease = session_lease(session);

	if (has_lost_lease(session)) {
		conn_close(conn);
		return;
	}
	if (lease != NULL)
		lease_confirm(session->host->leases, lease);
	update_mark(session);
	send_mark(session, conn);
	conn_open(conn, session->info.is_writer ? session->info.claim.epoch : 0);
}

static void on_conn_joined(struct conn *conn)
{
	struct lease *lease = session_lease(conn->owner);

	if (lease != NULL)
		lease->is_used = true;
}

/* New connections. */

/*
 * A session's id is no secret, since `status` shows it, and yet it lets a connection fence and
 * close the others. For a writer that is away the token alone is the proof, since an identity that
 * comes from an old state file may be cut short.
 */
static bool is_from_owner(const struct session_info *info, const struct session_request *request)
{
	if (request->is_writer != info->is_writer)
		return false;
	if (info->is_writer && !id_equal(&request->claim.token, &info->claim.token))
		return false;
	return info->state == SESSION_AWAY ||
	       strcmp(request->claim.names.identity, info->claim.names.identity) == 0;
}

int session_check_request(const struct session *session, const struct session_request *request,
			  struct error *error)
{
	if (!is_from_owner(&session->info, request))
		return error_set_reason(error, REASON_NOT_ALLOWED,
					"that session belongs to another client; start a new one");
	session_for_each_conn(conn, session)
		if (conn->generation == request->generation ||
		    (conn->path == request->path && conn->generation > request->generation))
			return error_set_reason(
				error, REASON_REPLACED,
				"a later connection has replaced this one; use that");
	return 0;
}

void session_add_conn(struct session *session, const struct session_request *request)
{
	static const struct conn_events events = {
		.received = on_received,
		.lost = on_conn_lost,
		.closed = on_conn_closed,
		.changed = on_conn_changed,
		.registered = on_conn_registered,
		.joined = on_conn_joined,
	};
	struct session_info *info = &session->info;

	/* Connections that were admitted under a lost lease must not open under its successor. */
	if (request->is_writer && request->claim.epoch != info->claim.epoch)
		session_for_each_conn(conn, session)
			conn_close(conn);
	session->host->leases->connected_count += request->is_writer && list_is_empty(&info->conns);
	info->is_writer = request->is_writer;
	info->excludes_writers = request->excludes_writers;
	info->is_handover = request->is_handover;
	info->claim = request->claim;
	session->state_version = max_u64(session->state_version, request->state_version);
	list_append(&info->conns, &request->conn->node);

	const struct conn_admission admission = {
		.events = &events,
		.owner = session,
		.session = info->claim.session,
		.export = session->host->export,
		.totals = &session->stats,
		.params = request->params,
		.path = request->path,
		.generation = request->generation,
	};

	conn_admit(request->conn, &admission);
}

bool session_is_ready_to_open(const struct session *session, uint64_t saved_version)
{
	if (saved_version < session->state_version || has_lost_lease(session))
		return false;
	session_for_each_conn(conn, session)
		if (conn->state == CONN_ADMITTED)
			return true;
	return false;
}

/* Closes the earlier connections of the same path. Returns true once none is left. */
static bool close_predecessors(struct session *session, const struct conn *conn)
{
	bool are_gone = true;

	session_for_each_conn(other, session) {
		if (other->path == conn->path && other->generation < conn->generation) {
			conn_close(other);
			are_gone = false;
		}
	}
	return are_gone;
}

void session_open_conns(struct session *session)
{
	session_for_each_conn(conn, session)
		if (conn->state == CONN_ADMITTED && close_predecessors(session, conn))
			conn_register(conn);
}

void session_review(struct session *session)
{
	session_for_each_conn(conn, session)
		if (conn->state == CONN_ADMITTED && has_lost_lease(session))
			conn_close(conn);
	answer_fences(session);
	update_mark(session);
	session_update_state(session);
}

/* Orders from the export. */

static bool must_yield(const struct session *session, const struct session_info *newcomer)
{
	const struct lease *lease = session_lease(session);

	if (!session->info.is_writer)
		return session->info.excludes_writers && newcomer->is_writer;
	return lease == NULL ||
	       (newcomer->is_writer && lease->displaced_by == newcomer->claim.epoch);
}

bool session_yield_to(struct session *session, const struct session *newcomer)
{
	if (!must_yield(session, &newcomer->info))
		return false;
	if (session->info.state == SESSION_CONNECTED)
		log_info("%s: %s takes over from %s%s", session->host->export->name,
			 newcomer->info.claim.holder, session->info.is_writer ? "" : "the reader ",
			 session->info.claim.holder);
	if (newcomer->info.is_handover && session->info.is_writer) {
		struct error error;

		error_set_reason(&error, REASON_HANDED_OVER,
				 "the guest has migrated to %s; stop this client",
				 newcomer->info.claim.holder);
		session_dismiss(session, &error);
	} else {
		session_for_each_conn(conn, session)
			conn_close(conn);
	}
	return !list_is_empty(&session->info.conns);
}

void session_refuse_unsaved(struct session *session, uint64_t saved_version,
			    const struct error *error)
{
	session_for_each_conn(conn, session)
		if (conn->state == CONN_ADMITTED && session->state_version > saved_version)
			conn_dismiss(conn, error);
}

void session_finish(struct session *session, const struct error *error)
{
	session_for_each_conn(conn, session) {
		if (conn->state == CONN_OPEN)
			conn_finish(conn);
		else if (conn->state < CONN_OPEN)
			conn_dismiss(conn, error);
	}
}

void session_dismiss(struct session *session, const struct error *error)
{
	session_for_each_conn(conn, session)
		conn_dismiss(conn, error);
}

void session_evict(struct session *session, const struct error *error)
{
	release_lease(session);
	session_dismiss(session, error);
}

void session_announce_checkpoint(struct session *session)
{
	session_for_each_conn(conn, session)
		conn_announce_checkpoint(conn);
}

/* Questions. */

const struct session_info *session_info(const struct session *session)
{
	return &session->info;
}

bool session_is_idle(const struct session *session)
{
	session_for_each_conn(conn, session)
		if (!conn_is_idle(conn))
			return false;
	return true;
}

uint64_t session_oldest_request(const struct session *session)
{
	uint64_t oldest = FOREVER;

	session_for_each_conn(conn, session)
		oldest = min_u64(oldest, conn_oldest_request(conn));
	return oldest;
}

void session_add_stats(const struct session *session, struct io_stats *sum, io_stats_adder *add)
{
	add(sum, &session->stats);
	session_for_each_conn(conn, session)
		conn_add_stats(conn, sum, add);
}

/* Its life. */

struct session *session_after(const struct list *list, const struct session *previous)
{
	return list_after(list, previous != NULL ? &previous->node : list, struct session, node);
}

struct session *session_create(struct session_host *host, struct list *list)
{
	struct session *session = allocate(sizeof(*session));

	session->host = host;
	list_init(&session->info.conns);
	list_append(list, &session->node);
	return session;
}

void session_restore(struct session_host *host, struct list *list, struct lease *lease)
{
	struct session *session = session_create(host, list);

	session->info.is_writer = true;
	session->info.claim = lease->claim;
	lease->away_since = now(session);
	session_update_state(session);
}

void session_destroy(struct session *session)
{
	assert(list_is_empty(&session->info.conns));
	list_remove(&session->node);
	free(session);
}
