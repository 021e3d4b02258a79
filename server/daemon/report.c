/* The server's status report. Its fields are a public interface: see docs/status.md. */
#include "common/json/report.h"
#include "common/base/log.h"
#include "common/cli/log_output.h"
#include "server/daemon/daemon.h"

static void put_path(json_object *item, const struct conn *conn)
{
	struct address address = address_of_socket(conn->info.kind, &conn->info.peer);
	struct conn_summary summary = conn_summarize(conn);

	report_put_text(item, "address", address_text(&address).text);
	report_put_state(item, conn->state < CONN_OPEN ? "opening" : "up", conn->since, NULL);
	report_put_text(item, "data_path", summary.data_path);
	report_put_text(item, "staged_reason", summary.why_staged);
	report_put_flag(item, "encrypted", summary.is_encrypted);
	state_json_put_number(item, "queues", summary.io_queue_count);
	report_put_link(item, &conn->info);
}

static void put_session(json_object *item, const struct session *session, uint64_t now)
{
	const struct session_info *info = session_info(session);
	const struct lease_claim *claim = &info->claim;
	bool is_connected = info->state == SESSION_CONNECTED;
	struct io_stats stats = {0};

	session_add_stats(session, &stats, io_stats_merge);
	state_json_put_id(item, "id", &claim->session);
	report_put_text(item, "client", claim->holder);
	report_put_text(item, "host", claim->names.host);
	report_put_text(item, "address", claim->names.address);
	report_put_text(item, "identity", claim->names.identity);
	report_put_flag(item, "writer", info->is_writer);
	report_put_state(item, is_connected ? "connected" : "away", info->since, NULL);
	report_put_duration(item, "lease_left_seconds",
			    is_connected ? FOREVER : lease_time_left(session_lease(session), now));
	report_put_counters(item, &stats);

	json_object *paths = report_add_list(item, "paths");

	session_for_each_conn(conn, session)
		if (conn_is_live(conn))
			put_path(report_add_item(paths), conn);
}

/* First the connected ones, and then the writers that are away. */
static void put_sessions(json_object *item, const struct session_table *table)
{
	json_object *sessions = report_add_list(item, "sessions");
	uint64_t now = loop_now(table->host.env->world.main_loop);

	session_for_each(session, &table->sessions)
		if (session_info(session)->state == SESSION_CONNECTED)
			put_session(report_add_item(sessions), session, now);
	session_for_each(session, &table->sessions)
		if (session_info(session)->state != SESSION_CONNECTED &&
		    session_lease(session) != NULL)
			put_session(report_add_item(sessions), session, now);
}

static void put_number_if(json_object *part, const char *name, bool applies, uint64_t number)
{
	if (applies)
		state_json_put_number(part, name, number);
	else
		report_put_text(part, name, NULL);
}

static void put_space(json_object *item, struct backend_space space)
{
	put_number_if(item, "allocated_bytes", space.is_known, space.allocated_bytes);
	put_number_if(item, "free_bytes", space.is_known, space.free_bytes);
}

static void put_limit(json_object *limits, const char *name, uint64_t limit)
{
	put_number_if(limits, name, limit > 0, limit);
}

static void put_limits(json_object *item, const struct rate_limits *limits)
{
	json_object *part = json_object_new_object();

	put_limit(part, "iops", limits->export.iops);
	put_limit(part, "bandwidth_bytes", limits->export.bytes);
	put_limit(part, "client_iops", limits->client.iops);
	put_limit(part, "client_bandwidth_bytes", limits->client.bytes);
	report_put_duration(part, "burst_seconds", limits->burst);
	json_object_object_add(item, "limits", part);
}

static void put_counters(json_object *item, const struct io_stats *stats, uint64_t delayed_count)
{
	json_object *counters = report_put_counters(item, stats);

	state_json_put_number(counters, "delayed_requests", delayed_count);
	state_json_put_number(counters, "one_sided_transfers",
			      counter_get(&stats->one_sided_count));
	report_put_latency(item, "disk", &stats->disk_time);
	report_put_latency(item, "limit", &stats->limit_time);
}

static void put_io(json_object *item, const struct export *export)
{
	const struct session_table *table = export_sessions(export);
	struct io_stats sum = {0};

	session_table_add_stats(table, &sum, io_stats_merge);
	put_counters(item, &sum, export_status(export).delayed_count);
	report_put_age(item, "oldest_request_seconds", session_table_oldest_request(table));
}

/* Why a restart would not bring the export back as it is, or empty text. */
static const char *restart_hazard(const struct export *export)
{
	struct export_status status = export_status(export);

	return status.place->kind != BACKEND_IN_PLACE ? status.place->problem.text
						      : status.save_failure;
}

/* `trouble` is left empty for an export that is healthy. */
static const char *state_name(const struct record *record, struct error *trouble)
{
	const struct export *export = record->entry.export;

	if (export == NULL) {
		*trouble = record->state == RECORD_CLOSING ? (struct error){0} : record->problem;
		return record->state == RECORD_CLOSING ? "closing" : "failed";
	}

	bool is_slow = export_status(export).is_slow;

	text_copy(trouble->text, sizeof(trouble->text), restart_hazard(export));
	if (export_check_intact(export, trouble) < 0)
		return "failed";
	if (is_slow && trouble->text[0] == '\0')
		error_set(trouble, -EAGAIN,
			  "a request has waited long for the disk; check the device");
	if (!export_is_serving(export))
		return "closing";
	return is_slow ? "slow" : record->move != NULL ? "moving" : "serving";
}

static void put_data_path(json_object *item, const struct export *export)
{
	const struct pins *pins = export_info(export)->view.pins;
	const struct backend *backend = export_backend(export);

	report_put_text(item, "data_path",
			wire_data_path_name(pins_are_offered(pins),
					    backend->pinning.is_writable || backend->is_read_only));
	report_put_text(item, "staged_reason", pins_why_staged(pins));
	state_json_put_number(item, "pinned_bytes", pins_pinned_bytes(pins));
}

static void put_open_export(json_object *item, const struct export *export)
{
	const struct backend *backend = export_backend(export);

	state_json_put_id(item, "id", &backend->id);
	report_put_text(item, "restart_hazard", restart_hazard(export));
	state_json_put_number(item, "size_bytes", atomic_load(&backend->size));
	put_data_path(item, export);
	report_put_text(item, "cache", backend->is_direct ? "none" : "writeback");
	put_space(item, export_status(export).space);
	put_sessions(item, export_sessions(export));
	put_io(item, export);
}

/* It has the fields of an open one. */
static void put_unavailable_export(json_object *item)
{
	static const char *const unknowns[] = {"id",        "restart_hazard",
					       "data_path", "staged_reason",
					       "cache",     "oldest_request_seconds"};
	static const struct io_stats none;

	for (size_t i = 0; i < ARRAY_LENGTH(unknowns); i++)
		report_put_text(item, unknowns[i], NULL);
	state_json_put_number(item, "size_bytes", 0);
	state_json_put_number(item, "pinned_bytes", 0);
	put_space(item, (struct backend_space){0});
	report_add_list(item, "sessions");
	put_counters(item, &none, 0);
}

static void put_record(json_object *item, const struct record *record)
{
	const struct export_settings *settings = record_settings(record);
	const struct export *export = record->entry.export;
	struct error trouble;
	const char *state = state_name(record, &trouble);

	report_put_text(item, "name", settings->name);
	report_put_flag(item, "healthy", trouble.text[0] == '\0');
	report_put_state(item, state,
			 max_u64(record->since, export != NULL ? export_status(export).since : 0),
			 trouble.text);
	report_put_text(item, "source", settings->source);
	report_put_flag(item, "memory", export != NULL && source_is_memory(settings->source));
	report_put_flag(item, "added", record->is_added);
	report_put_flag(item, "read_only", settings->is_read_only);
	state_json_put_number(item, "writers", settings->writers);
	put_limits(item, &settings->limits);
	json_object_object_add(item, "settings", export_settings_report(settings));
	json_object_object_add(item, "move", record_report_move(record));
	if (export != NULL)
		put_open_export(item, export);
	else
		put_unavailable_export(item);
}

/* One that is wanted, or has yet to close. */
static bool is_reported(const struct record *record)
{
	return record->entry.export != NULL || list_is_linked(&record->entry.node) ||
	       (record->state == RECORD_CLOSING && record->opening == NULL);
}

static void put_unsaved_changes(json_object *report, const struct manager *manager)
{
	json_object *changes = report_add_list(report, "unsaved_changes");
	struct error error;

	record_for_each(record, manager) {
		if (record_check_kept(record, &error) == 0)
			continue;

		json_object *item = report_add_item(changes);

		report_put_text(item, "export", record->wanted.name);
		report_put_text(item, "text", error.text);
	}
}

static void put_state(json_object *report, const struct daemon *daemon)
{
	const struct manager *manager = &daemon->manager;
	const char *state = manager->is_ready ? "serving" : "starting";
	struct error reason = manager->obstacle;

	if (manager->is_stopping)
		state = "stopping";
	record_for_each(record, manager) {
		if (reason.text[0] != '\0' || !is_reported(record))
			continue;
		state_name(record, &reason);
		if (reason.text[0] != '\0')
			error_prefix(&reason, -EIO, "%s", record->wanted.name);
	}
	report_put_flag(report, "healthy",
			manager->is_ready && !manager->is_stopping && reason.text[0] == '\0');
	report_put_state(report, state, daemon->since, reason.text);
	log_last_problem(reason.text, sizeof(reason.text));
	report_put_text(report, "last_error", reason.text);
}

json_object *daemon_report(struct daemon *daemon)
{
	const struct server *server = &daemon->server;
	json_object *report = report_create("server");

	put_state(report, daemon);
	report_put_text(report, "config", daemon->manager.origin->path);
	put_unsaved_changes(report, &daemon->manager);
	state_json_put_number(report, "buffer_bytes", server->env.mem_quota.total.buffer_bytes);

	json_object *listeners = report_add_list(report, "listeners");
	json_object *exports = report_add_list(report, "exports");

	for (unsigned i = 0; i < server->listener_count; i++) {
		struct address address =
			address_of_socket(daemon->settings.listen.addresses[i].kind,
					  &server->listeners[i].listener->bound);

		report_put_text(report_add_item(listeners), "address", address_text(&address).text);
	}
	record_for_each(record, &daemon->manager)
		if (is_reported(record))
			put_record(report_add_item(exports), record);
	return report;
}

static void put_keys_in_use(json_object *list, const struct export *export)
{
	session_for_each(session, &export_sessions(export)->sessions) {
		session_for_each_conn(conn, session) {
			if (conn_is_live(conn))
				report_put_text(report_add_item(list), "fingerprint",
						handshake_key(conn->msgs.handshake)->fingerprint);
		}
	}
}

json_object *daemon_report_keys(struct daemon *daemon)
{
	json_object *report = json_object_new_object();
	json_object *connections = report_add_list(report, "connections");
	json_object *open_exports = report_add_list(report, "open_exports");

	if (daemon->manager.keyring == NULL)
		return report;
	state_json_put_text(report, "key_file", keyring_path(daemon->manager.keyring));
	record_for_each(record, &daemon->manager) {
		if (record->goal == GOAL_SERVED &&
		    !access_names_an_identity(&record->wanted.access))
			report_put_text(report_add_item(open_exports), "name", record->wanted.name);
		if (record->export != NULL)
			put_keys_in_use(connections, record->export);
	}
	return report;
}
