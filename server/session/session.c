/*
 * Admits peers to an export, and keeps old writes from landing on new ones: a peer is answered only
 * once those that it replaces, or asks to have fenced, have finished all their disk I/O and gone.
 */
#include <string.h>

#include "common/base/log.h"
#include "server/session/peer.h"

static bool same_session(const struct peer *a, const struct peer *b)
{
	return id_equal(&a->claim.session, &b->claim.session);
}

static struct lease *lease_of(const struct peer *peer)
{
	return peer->is_writer ? lease_find(&peer->export->history.writers, &peer->claim) : NULL;
}

static bool replaces(const struct peer *peer, const struct peer *other)
{
	if (same_session(peer, other))
		return other->path == peer->path && other->generation < peer->generation;
	if (!peer->is_writer || !other->is_writer)
		return false;

	const struct lease *lease = lease_of(other);

	return lease == NULL || lease->displaced_by == peer->claim.epoch;
}

/* True once none is left. */
static bool close_replaced_peers(struct peer *peer)
{
	bool are_gone = true;

	list_for_each(other, &peer->export->peers, struct peer, export_node) {
		if (!replaces(peer, other))
			continue;
		if (other->state < PEER_PARTING && !same_session(peer, other))
			log_info("%s: %s takes over from %s", peer->export->name, peer_name(peer),
				 peer_name(other));
		peer_close(other);
		are_gone = false;
	}
	return are_gone;
}

/* True once it is gone. */
static bool close_generation(struct peer *peer, uint64_t generation)
{
	list_for_each(other, &peer->export->peers, struct peer, export_node) {
		if (same_session(peer, other) && other->generation == generation) {
			peer_close(other);
			return false;
		}
	}
	return true;
}

static void answer_fences(struct peer *peer)
{
	for (unsigned i = peer->fence_count; i-- > 0;) {
		if (close_generation(peer, peer->fences[i])) {
			ctrl_msg_send_number(&peer->msgs, WIRE_FENCED, peer->fences[i]);
			peer->fences[i] = peer->fences[--peer->fence_count];
		}
	}
}

void session_review(struct peer *peer)
{
	bool has_lost_lease = peer->is_writer && lease_of(peer) == NULL;

	if (peer->state == PEER_ADMITTED && has_lost_lease)
		peer_close(peer);
	/* Durable first: a takeover that cannot be saved must not disturb anybody. */
	if (peer->state == PEER_ADMITTED && peer->export->saved_version >= peer->history_version &&
	    close_replaced_peers(peer))
		grant_issue(peer);
	if (peer->state < PEER_PARTING)
		answer_fences(peer);
}

bool session_confirm(struct peer *peer)
{
	struct lease *lease = lease_of(peer);

	if (lease != NULL)
		lease_confirm(&peer->export->history.writers, lease);
	return lease != NULL || !peer->is_writer;
}

int session_fence(struct peer *peer, const void *message, size_t size, struct error *error)
{
	const struct wire_number *fence = message;

	if (peer->fence_count == PEER_FENCES_MAX)
		return wire_violation(error, "too many fences at once");
	peer->fences[peer->fence_count++] = from_le64(fence->value);
	export_review(peer->export);
	return 0;
}

struct peer *session_next(struct export *export, const struct peer *previous)
{
	const struct list *node = previous != NULL ? &previous->export_node : &export->peers;

	for (struct peer *peer;
	     (peer = list_after(&export->peers, node, struct peer, export_node)) != NULL;
	     node = &peer->export_node)
		if (peer->state < PEER_PARTING &&
		    (previous == NULL || !same_session(peer, previous)))
			return peer;
	return NULL;
}

/* A session's peers lie together, so that one pass finds every session. */
static void join_export(struct peer *peer, struct export *export)
{
	struct list *place = export->peers.prev;

	list_for_each(other, &export->peers, struct peer, export_node)
		if (same_session(peer, other))
			place = &other->export_node;
	peer->export = export;
	list_insert_after(place, &peer->export_node);
}

static unsigned count_sessions(struct server *server)
{
	unsigned count = 0;

	list_for_each(export, &server->exports, struct export, node)
		for (struct peer *peer = NULL; (peer = session_next(export, peer)) != NULL;)
			count++;
	return count;
}

/* A client that comes back, or restarts, takes its own place and needs no other. */
static int check_client_limit(const struct peer *peer, const struct export *export,
			      struct error *error)
{
	unsigned limit = peer->server->settings.max_clients;

	list_for_each(other, &export->peers, struct peer, export_node)
		if (same_session(peer, other) ||
		    (peer->is_writer && other->is_writer &&
		     id_equal(&peer->claim.token, &other->claim.token)))
			return 0;
	if (count_sessions(peer->server) < limit)
		return 0;
	return error_set_reason(error, REASON_TOO_MANY_CLIENTS,
				"the server is at its limit of %u clients; stop one, or raise its "
				"--max-clients",
				limit);
}

static int check_generation(const struct peer *peer, const struct export *export,
			    struct error *error)
{
	if (peer->path >= WIRE_PATHS_MAX || !id_is_set(&peer->claim.session))
		return wire_violation(error, "an OPEN for no valid session or path");
	list_for_each(other, &export->peers, struct peer, export_node)
		if (same_session(peer, other) &&
		    (other->generation == peer->generation ||
		     (other->path == peer->path && other->generation > peer->generation)))
			return error_set_reason(
				error, REASON_REPLACED,
				"a later connection has replaced this one; use that");
	return 0;
}

/* A session's id lets a peer fence and close the others, and is no secret: `status` shows it. */
static int check_session_owner(const struct peer *peer, const struct export *export,
			       struct error *error)
{
	list_for_each(other, &export->peers, struct peer, export_node)
		if (same_session(peer, other) && (strcmp(other->identity, peer->identity) != 0 ||
						  other->is_writer != peer->is_writer))
			return error_set_reason(
				error, REASON_NOT_ALLOWED,
				"that session belongs to another client; start a new one");
	return 0;
}

static int check_access(const struct peer *peer, const struct export *export, struct error *error)
{
	if (visit_grade(peer, export) >= (peer->is_writer ? ACCESS_WRITE : ACCESS_READ))
		return 0;
	return error_set_reason(
		error, REASON_NOT_ALLOWED,
		"this client may not %s '%s'; check the server's --read-only and --allow",
		peer->is_writer ? "write to" : "open", export->name);
}

/* An export that is read-only or in memory keeps no history to hold the client's against. */
static int check_history(const struct peer *peer, struct export *export,
			 const struct wire_open *open, size_t size, struct error *error)
{
	struct wire_checkpoint shown;

	if (!(peer->grant.features & WIRE_FEATURE_CHECKPOINTS))
		return 0;
	if (size < sizeof(*open) + sizeof(shown))
		return wire_violation(error, "an OPEN that lacks its checkpoint");
	memcpy(&shown, open + 1, sizeof(shown));

	struct checkpoint seen = checkpoint_from_wire(&shown);

	if (export->file == NULL || history_includes(&export->history, &seen))
		return 0;
	/* The lease may know a more exact cause. */
	if (peer->is_writer &&
	    lease_check_resume(&export->history.writers, &peer->claim, error) < 0)
		return -ESTALE;
	return error_set_reason(
		error, REASON_STALE_HISTORY,
		"the server's history of this export lacks what this client has seen, as "
		"with a stale copy, a snapshot, or state that was restored or lost; check "
		"which image the server has, then unmount and attach afresh");
}

static int take_lease(struct peer *peer, struct export *export, bool is_takeover,
		      struct error *error)
{
	struct lease_table *writers = &export->history.writers;
	struct lease_terms terms = {export->writers, is_takeover, loop_now(peer->msgs.main_loop)};
	const struct lease *held = lease_find(writers, &peer->claim);
	bool is_on_record = held != NULL && held->claim.duration == peer->claim.duration;
	int err = lease_grant(writers, &peer->claim, &terms, error);

	if (err < 0)
		return err;

	struct lease *lease = lease_find(writers, &peer->claim);

	/* A copy of the state that lacks this instance's branch then shows as one. */
	if (export->branch_version == 0)
		export_add_checkpoint(export);
	else if (!is_on_record)
		export_save_history(export);
	if (!is_on_record)
		lease->version = export->version;
	peer->history_version = max_u64(lease->version, export->branch_version);
	return 0;
}

static void read_open(struct peer *peer, const struct wire_open *open)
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
	text_format(claim.holder, sizeof(claim.holder), "%s at %s", holder, peer_name(peer));
	client_names_take_host(&claim.names, holder);
	text_copy(claim.names.address, sizeof(claim.names.address),
		  address_of_socket(peer->info.kind, &peer->info.peer).host);
	text_copy(claim.names.identity, sizeof(claim.names.identity), peer->identity);
	peer->claim = claim;
	peer->is_writer = wire_has_flag(&open->header, WIRE_OPEN_WRITE);
	peer->path = from_le32(open->path);
	peer->generation = from_le64(open->generation);
}

int session_open(struct peer *peer, const void *message, size_t size, struct error *error)
{
	const struct wire_open *open = message;
	struct export *export = server_find_export(peer->server, peer->chosen_name);

	if (peer->self_test != NULL)
		return wire_violation(error, "an OPEN after a self-test");
	if (export == NULL || !id_equal(&export->instance, &peer->chosen_instance))
		return error_set_reason(error, REASON_EXPORT_CLOSING,
					"the export has just been closed; look it up again");
	read_open(peer, open);

	int err = export_check_serving(export, &peer->claim.session, error);

	if (err == 0)
		err = check_access(peer, export, error);
	if (err == 0)
		err = check_session_owner(peer, export, error);
	if (err == 0)
		err = check_generation(peer, export, error);
	if (err == 0)
		err = check_client_limit(peer, export, error);
	if (err == 0)
		err = grant_negotiate(peer, open, error);
	if (err == 0)
		err = check_history(peer, export, open, size, error);
	if (err == 0 && peer->is_writer)
		err = take_lease(peer, export, wire_has_flag(&open->header, WIRE_OPEN_TAKEOVER),
				 error);
	if (err < 0)
		return err;
	join_export(peer, export);
	peer_enter(peer, PEER_ADMITTED);
	return 0;
}

int session_ping(struct peer *peer, const void *message, size_t size, struct error *error)
{
	const struct wire_number *ping = message;
	uint64_t duration = wire_ms_duration(from_le64(ping->value));
	struct export *export = peer->export;
	struct lease *lease = export != NULL ? lease_of(peer) : NULL;

	if (lease != NULL && lease->claim.duration != duration) {
		lease->claim.duration = duration;
		export_save_history(export);
		lease->version = export->version;
	}
	ctrl_msg_send_number(&peer->msgs, WIRE_PONG,
			     export != NULL ? atomic_load(&export->store->size) : 0);
	return 0;
}

int session_close(struct peer *peer, const void *message, size_t size, struct error *error)
{
	struct wire_header closed = wire_header(WIRE_CLOSED, 0);
	struct export *export = peer->export;
	struct lease *lease = lease_of(peer);

	if (lease != NULL) {
		lease_remove(&export->history.writers, lease);
		export_save_history(export);
	}
	log_limited(LOG_LEVEL_INFO, "%s: %s has left", export->name, peer_name(peer));
	ctrl_msg_send(&peer->msgs, &closed, sizeof(closed));
	list_for_each(other, &export->peers, struct peer, export_node)
		if (same_session(peer, other))
			peer_part(other);
	return 0;
}

static bool has_other_path(const struct peer *peer)
{
	list_for_each(other, &peer->export->peers, struct peer, export_node)
		if (other != peer && same_session(peer, other))
			return true;
	return false;
}

void session_leave(struct peer *peer)
{
	struct export *export = peer->export;
	struct lease *lease = lease_of(peer);

	if (peer->is_writer && !has_other_path(peer)) {
		if (lease != NULL && lease->is_confirmed) {
			lease->absent_since = loop_now(peer->msgs.main_loop);
		} else if (lease != NULL) {
			lease_remove(&export->history.writers, lease);
			export_save_history(export);
		}
		if (export->state == EXPORT_SERVING && peer->grant.joined_count > 0)
			export_sync_soon(export);
	}
	list_remove(&peer->export_node);
	export_review(export);
}
