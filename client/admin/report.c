/* The client's status report. Its fields are a public interface: see docs/status.md. */
#include "common/report.h"

#include "client/admin/admin.h"

static const char *first_path_error(const struct client_session *session)
{
	for (unsigned i = 0; i < session->settings.path_count; i++)
		if (!path_is_up(&session->paths[i]))
			return session->paths[i].last_error.text;
	return "";
}

static void put_state(json_object *report, const struct client *client)
{
	static const char *const names[] = {
		[CLIENT_SESSION_STARTING] = "starting",
		[CLIENT_SESSION_LIVE] = "live",
		[CLIENT_SESSION_RECONNECTING] = "reconnecting",
		[CLIENT_SESSION_FAILED] = "failed",
	};
	const struct client_session *session = client->session;
	unsigned down_count = session->settings.path_count - client_session_paths_up(session);
	bool is_live = session->state == CLIENT_SESSION_LIVE;
	struct error reason = session->last_error;

	if (is_live && client->is_stopping)
		text_format(reason.text, sizeof(reason.text), "it has been asked to stop");
	else if (is_live && down_count > 0)
		text_format(reason.text, sizeof(reason.text), "%u of %u paths down: %s", down_count,
			    session->settings.path_count, first_path_error(session));
	else if (is_live)
		reason.text[0] = '\0';
	report_put_flag(report, "healthy", is_live && reason.text[0] == '\0');
	report_put_state(report, names[session->state], session->since, reason.text);
	report_put_flag(report, "stopping", client->is_stopping);
	report_put_text(report, "last_error", session->last_error.text);
}

static void put_timeouts(json_object *report, const struct client_session *session)
{
	uint64_t timeout = session->settings.reconnect_timeout;
	uint64_t spent = min_u64(loop_now(session->world.main_loop) - session->since, timeout);
	bool is_counting = session->state == CLIENT_SESSION_RECONNECTING && timeout != FOREVER;

	report_put_duration(report, "reconnect_timeout_seconds", timeout);
	report_put_duration(report, "reconnect_left_seconds",
			    is_counting ? timeout - spent : FOREVER);
}

static void put_volume(json_object *report, const struct client_session *session)
{
	const struct volume *volume = &session->volume;

	report_put_text(report, "export",
			volume->name[0] != '\0' ? volume->name : session->settings.export_names[0]);
	report_put_text(report, "export_id",
			id_is_set(&volume->id) ? id_text(&volume->id).text : NULL);
	state_json_put_id(report, "session", &session->id);
	state_json_put_number(report, "size_bytes", atomic_load(&volume->size));
	report_put_flag(report, "read_only", volume->is_read_only);
	report_put_flag(report, "unflushed", resume_check_is_dirty(&session->resume_check));
	state_json_put_number(report, "queues", volume->queue_count);
	state_json_put_number(report, "queue_depth", volume->queue_depth);
	report_put_text(report, "path_policy",
			session->settings.policy == PATH_FAILOVER ? "failover" : "least-busy");
}

static void put_path(json_object *item, const struct path *path)
{
	const struct client_conn *up = path_is_up(path) ? path->conn : NULL;

	report_put_text(item, "address", path_name(path).text);
	report_put_state(item, up ? "up" : "down", path->since, up ? NULL : path->last_error.text);
	report_put_text(item, "data_path", up ? client_conn_data_path(up) : NULL);
	report_put_flag(item, "encrypted", up && client_conn_is_encrypted(up));
	state_json_put_number(item, "queues", up ? up->slot_count : 0);
	report_put_link(item, up ? &up->ctrl.msgs.link->info : NULL);
}

static void put_io(json_object *report, const struct client_session *session)
{
	struct io_stats sum = {0};
	uint64_t oldest = FOREVER;

	for (unsigned i = 0; i < session->settings.queue_count; i++) {
		io_stats_merge(&sum, &session->queues[i].stats);
		oldest = min_u64(oldest, counter_get(&session->queues[i].oldest_request));
	}

	json_object *counters = report_put_counters(report, &sum);

	state_json_put_number(counters, "one_sided_transfers", counter_get(&sum.one_sided_count));
	state_json_put_number(counters, "replays", counter_get(&sum.replay_count));
	state_json_put_number(counters, "reconnects", session->reconnect_count);
	report_put_latency(report, "total", &sum.total_time);
	report_put_latency(report, "disk", &sum.disk_time);
	report_put_latency(report, "network", &sum.network_time);
	report_put_age(report, "oldest_request_seconds", oldest);
}

json_object *client_report(struct client *client)
{
	const struct client_session *session = client->session;
	json_object *report = report_create("client");

	put_state(report, client);
	put_timeouts(report, session);
	put_volume(report, session);
	if (client->front_end->describe != NULL)
		client->front_end->describe(client, report);

	json_object *paths = report_add_list(report, "paths");

	for (unsigned i = 0; i < session->settings.path_count; i++)
		put_path(report_add_item(paths), &session->paths[i]);
	put_io(report, session);
	return report;
}
