/* The server's status report. Its fields are a public interface: see docs/status.md. */
#include "common/report.h"

#include "common/base/log.h"
#include "common/cli/log_output.h"
#include "server/admin/admin.h"
#include "server/session/conn.h"

static bool is_connected(struct export *export, const struct id *session)
{
	list_for_each(conn, &export->conns, struct conn, export_node)
		if (conn->state < CONN_PARTING && id_equal(&conn->claim.session, session))
			return true;
	return false;
}

static void put_path(json_object *item, const struct conn *conn)
{
	const struct link_info *info = &conn->info;
	const struct conn_resources *resources = &conn->resources;
	struct address address = address_of_socket(info->kind, &info->peer);

	report_put_text(item, "address", address_text(&address).text);
	report_put_state(item, conn->state < CONN_OPEN ? "opening" : "up", conn->since, NULL);
	report_put_text(item, "data_path",
			wire_data_path_name(resources->window_bytes > 0,
					    resources->may_write_window || !conn->is_writer));
	report_put_flag(item, "encrypted", resources->is_encrypted);
	state_json_put_number(item, "queues", resources->plan.count);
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

static void add_connected(json_object *sessions, const struct conn *first)
{
	json_object *item = add_session(sessions, &first->claim, first->is_writer);

	report_put_state(item, "connected", first->since, NULL);
	report_put_duration(item, "lease_left_seconds", FOREVER);

	json_object *paths = report_add_list(item, "paths");

	for (const struct conn *conn = first;
	     conn != NULL && id_equal(&conn->claim.session, &first->claim.session);
	     conn = list_after(&first->export->conns, &conn->export_node, struct conn, export_node))
		if (conn->state < CONN_PARTING)
			put_path(report_add_item(paths), conn);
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
	const struct lease_table *writers = &export->export_state.writers;
	json_object *sessions = report_add_list(item, "sessions");

	for (struct conn *conn = NULL; (conn = session_next(export, conn)) != NULL;)
		add_connected(sessions, conn);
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
	list_for_each(conn, &export->conns, struct conn, export_node)
		oldest = min_u64(oldest, conn_oldest_request(conn));
	report_put_counters(item, &sum);
	report_put_latency(item, "disk", &sum.disk_time);
	report_put_age(item, "oldest_request_seconds", oldest);
}

/* Why a restart would not bring the export back as it is, or empty text. */
static const char *restart_hazard(const struct export *export)
{
	return export->place.kind != BACKEND_IN_PLACE ? export->place.trouble.text
						      : export->state_trouble.text;
}

/* `trouble` is left empty for an export that is healthy. */
static const char *export_state_name(const struct export *export, struct error *trouble)
{
	text_copy(trouble->text, sizeof(trouble->text), restart_hazard(export));
	if (atomic_load(&export->backend->fatal_error) != BACKEND_OK) {
		export_explain_fatal_error(export, trouble);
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
	const struct backend *backend = export->backend;
	struct error trouble;
	const char *state = export_state_name(export, &trouble);

	report_put_text(item, "name", export->name);
	report_put_flag(item, "healthy", trouble.text[0] == '\0');
	report_put_state(item, state, export->since, trouble.text);
	state_json_put_id(item, "id", &backend->id);
	report_put_text(item, "source", export->source);
	report_put_flag(item, "memory", export->dies_with_server);
	report_put_flag(item, "added", export->origin == EXPORT_ADDED);
	report_put_text(item, "restart_hazard", restart_hazard(export));
	state_json_put_number(item, "size_bytes", atomic_load(&backend->size));
	report_put_flag(item, "read_only", export->is_read_only);
	state_json_put_number(item, "writers", export->writers);
	report_put_text(item, "data_path",
			wire_data_path_name(backend->window.base != NULL,
					    backend->window.is_writable || backend->is_read_only));
	report_put_text(item, "cache", backend->is_direct ? "none" : "writeback");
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
	report_put_text(item, "source", settings->backend.source);
	report_put_flag(item, "memory", false);
	report_put_flag(item, "added", false);
	state_json_put_number(item, "size_bytes", 0);
	report_put_flag(item, "read_only", settings->backend.is_read_only);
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
	state_json_put_number(report, "buffer_bytes", server->mem_quota.total.buffer_bytes);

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
