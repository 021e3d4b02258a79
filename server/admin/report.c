/* The server's status report. Its fields are a public interface: see docs/status.md. */
#include "common/cli/status/report.h"

#include "common/base/log.h"
#include "server/admin/admin.h"
#include "server/session/peer.h"

static bool is_connected(struct export *export, const struct id *session)
{
	list_for_each(peer, &export->peers, struct peer, export_node)
		if (peer->state < PEER_PARTING && id_equal(&peer->claim.session, session))
			return true;
	return false;
}

static void put_path(json_object *item, const struct peer *peer)
{
	const struct link_info *info = &peer->info;
	const struct grant *grant = &peer->grant;
	struct address address = address_of_socket(info->kind, &info->peer);

	report_put_text(item, "address", address_text(&address).text);
	report_put_state(item, peer->state < PEER_OPEN ? "opening" : "up", peer->since, NULL);
	report_put_text(item, "data_path",
			wire_data_path_name(grant->window_bytes > 0,
					    grant->may_write_window || !peer->is_writer));
	report_put_flag(item, "encrypted", grant->is_encrypted);
	state_json_put_number(item, "queues", grant->plan.count);
	report_put_link(item, info);
}

static json_object *add_session(json_object *sessions, const struct lease_claim *claim,
				bool is_writer)
{
	json_object *item = report_add_item(sessions);

	state_json_put_id(item, "id", &claim->session);
	report_put_text(item, "client", claim->holder);
	report_put_text(item, "host", claim->names.host);
	report_put_text(item, "address", claim->names.address);
	report_put_text(item, "identity", claim->names.identity);
	report_put_flag(item, "writer", is_writer);
	return item;
}

static void add_connected(json_object *sessions, const struct peer *first)
{
	json_object *item = add_session(sessions, &first->claim, first->is_writer);

	report_put_state(item, "connected", first->since, NULL);
	report_put_duration(item, "lease_left_seconds", FOREVER);

	json_object *paths = report_add_list(item, "paths");

	for (const struct peer *peer = first;
	     peer != NULL && id_equal(&peer->claim.session, &first->claim.session);
	     peer = list_after(&first->export->peers, &peer->export_node, struct peer, export_node))
		if (peer->state < PEER_PARTING)
			put_path(report_add_item(paths), peer);
}

static void add_away(json_object *sessions, const struct lease *lease, uint64_t now)
{
	json_object *item = add_session(sessions, &lease->claim, true);

	report_put_state(item, "away", min_u64(lease->absent_since, now), NULL);
	report_put_duration(item, "lease_left_seconds", lease_time_left(lease, now));
	report_add_list(item, "paths");
}

static void put_sessions(json_object *item, struct export *export)
{
	const struct lease_table *writers = &export->history.writers;
	json_object *sessions = report_add_list(item, "sessions");

	for (struct peer *peer = NULL; (peer = session_next(export, peer)) != NULL;)
		add_connected(sessions, peer);
	for (unsigned i = 0; i < writers->count; i++)
		if (!is_connected(export, &writers->leases[i].claim.session))
			add_away(sessions, &writers->leases[i],
				 loop_now(export->server->world.main_loop));
}

static void put_io(json_object *item, struct export *export)
{
	struct io_stats sum = {0};
	uint64_t oldest = FOREVER;

	for (unsigned i = 0; i < export->server->world.worker_count; i++)
		io_stats_merge(&sum, &export->stats[i]);
	list_for_each(peer, &export->peers, struct peer, export_node)
		oldest = min_u64(oldest, peer_oldest_request(peer));
	report_put_counters(item, &sum);
	report_put_latency(item, "disk", &sum.disk_time);
	report_put_age(item, "oldest_request_seconds", oldest);
}

/* Why a restart would not bring the export back as it is, or empty text. */
static const char *restart_hazard(const struct export *export)
{
	return export->place.kind != STORE_IN_PLACE ? export->place.trouble.text
						    : export->state_trouble.text;
}

/* `trouble` is left empty for an export that is healthy. */
static const char *export_state_name(const struct export *export, struct error *trouble)
{
	text_copy(trouble->text, sizeof(trouble->text), restart_hazard(export));
	if (atomic_load(&export->store->damage) != STORE_INTACT) {
		export_explain_damage(export, trouble);
		return "failed";
	}
	if (export->is_slow && trouble->text[0] == '\0')
		error_set(trouble, -EAGAIN,
			  "a request has waited long for the disk; check the device");
	if (export->state != EXPORT_SERVING)
		return "closing";
	return export->is_slow ? "slow" : "serving";
}

static void put_export(json_object *item, struct export *export)
{
	const struct store *store = export->store;
	struct error trouble;
	const char *state = export_state_name(export, &trouble);

	report_put_text(item, "name", export->name);
	report_put_flag(item, "healthy", trouble.text[0] == '\0');
	report_put_state(item, state, export->since, trouble.text);
	state_json_put_id(item, "id", &store->id);
	report_put_text(item, "source", export->source);
	report_put_flag(item, "memory", export->dies_with_server);
	report_put_flag(item, "added", export->origin == EXPORT_ADDED);
	report_put_text(item, "restart_hazard", restart_hazard(export));
	state_json_put_number(item, "size_bytes", atomic_load(&store->size));
	report_put_flag(item, "read_only", export->is_read_only);
	state_json_put_number(item, "writers", export->writers);
	report_put_text(item, "data_path",
			wire_data_path_name(store->window.base != NULL,
					    store->window.is_writable || store->is_read_only));
	report_put_text(item, "cache", store->is_direct ? "none" : "writeback");
	put_sessions(item, export);
	put_io(item, export);
}

/* It has the fields of any export. */
static void put_absent(json_object *item, const struct absent_export *absent)
{
	static const char *const unknowns[] = {"id", "restart_hazard", "data_path", "cache",
					       "oldest_request_seconds"};
	static const struct io_stats none;
	const struct export_settings *settings = &absent->settings;

	report_put_text(item, "name", settings->name);
	report_put_flag(item, "healthy", false);
	report_put_state(item, "failed", absent->since, absent->reason.text);
	report_put_text(item, "source", settings->store.source);
	report_put_flag(item, "memory", false);
	report_put_flag(item, "added", false);
	state_json_put_number(item, "size_bytes", 0);
	report_put_flag(item, "read_only", settings->store.is_read_only);
	state_json_put_number(item, "writers", settings->writers);
	for (size_t i = 0; i < ARRAY_LENGTH(unknowns); i++)
		report_put_text(item, unknowns[i], NULL);
	report_add_list(item, "sessions");
	report_put_counters(item, &none);
	report_put_latency(item, "disk", &none.disk_time);
}

static void put_state(json_object *report, struct daemon *daemon)
{
	const struct absent_export *absent =
		list_first(&daemon->server.absent_exports, struct absent_export, node);
	struct error reason = daemon->obstacle;
	const char *state = "serving";

	if (daemon->server.stopped != NULL || daemon->service.stop_count > 0)
		state = "stopping";
	else if (!daemon->is_ready)
		state = "starting";
	list_for_each(export, &daemon->server.exports, struct export, node) {
		if (reason.text[0] != '\0')
			break;
		export_state_name(export, &reason);
		if (reason.text[0] != '\0')
			error_prefix(&reason, -EIO, "%s", export->name);
	}
	if (reason.text[0] == '\0' && absent != NULL)
		error_set(&reason, -EIO, "%s: %s", absent->settings.name, absent->reason.text);
	report_put_flag(report, "healthy",
			daemon->is_ready && daemon->service.stop_count == 0 &&
				reason.text[0] == '\0');
	report_put_state(report, state, daemon->since, reason.text);
	log_last_problem(reason.text, sizeof(reason.text));
	report_put_text(report, "last_error", reason.text);
}

json_object *daemon_report(struct daemon *daemon)
{
	const struct server *server = &daemon->server;
	json_object *report = report_create("server");

	put_state(report, daemon);
	report_put_text(report, "config", daemon->origin != NULL ? daemon->origin->path : NULL);
	state_json_put_number(report, "buffer_bytes", server->budget.total.buffer_bytes);

	json_object *listeners = report_add_list(report, "listeners");
	json_object *exports = report_add_list(report, "exports");

	for (unsigned i = 0; i < server->listener_count; i++) {
		struct address address =
			address_of_socket(daemon->settings.listen.addresses[i].kind,
					  &server->listeners[i].listener->bound);

		report_put_text(report_add_item(listeners), "address", address_text(&address).text);
	}
	list_for_each(export, &daemon->server.exports, struct export, node)
		put_export(report_add_item(exports), export);
	list_for_each(absent, &daemon->server.absent_exports, struct absent_export, node)
		put_absent(report_add_item(exports), absent);
	return report;
}
