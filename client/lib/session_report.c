#include "client/lib/session_report.h"

#include "common/base/log.h"
#include "common/base/quantity.h"

static const char *first_path_error(const struct client_session_status *status)
{
	for (unsigned i = 0; i < status->path_count; i++)
		if (!status->paths[i].is_up)
			return status->paths[i].last_error;
	return "";
}

static void put_state(json_object *report, const struct client_session_status *status,
		      bool is_stopping)
{
	static const char *const names[] = {
		[CLIENT_SESSION_STARTING] = "starting",
		[CLIENT_SESSION_LIVE] = "live",
		[CLIENT_SESSION_RECONNECTING] = "reconnecting",
		[CLIENT_SESSION_FAILED] = "failed",
	};
	unsigned down_count = status->path_count - status->paths_up;
	bool is_live = status->state == CLIENT_SESSION_LIVE;
	struct error reason = *status->last_error;

	if (is_live && is_stopping)
		text_format(reason.text, sizeof(reason.text), "it has been asked to stop");
	else if (is_live && down_count > 0)
		text_format(reason.text, sizeof(reason.text), "%u of %u paths down: %s", down_count,
			    status->path_count, first_path_error(status));
	else if (is_live)
		reason.text[0] = '\0';
	report_put_flag(report, "healthy", is_live && reason.text[0] == '\0');
	report_put_state(report, names[status->state], status->since, reason.text);
	report_put_flag(report, "stopping", is_stopping);
	report_put_text(report, "last_error", status->last_error->text);
}

static void put_timeouts(json_object *report, const struct client_session_status *status)
{
	uint64_t timeout = status->reconnect_timeout;
	uint64_t spent = min_u64(clock_now() - status->since, timeout);
	bool is_counting = status->state == CLIENT_SESSION_RECONNECTING && timeout != FOREVER;

	report_put_duration(report, "reconnect_timeout_seconds", timeout);
	report_put_duration(report, "reconnect_left_seconds",
			    is_counting ? timeout - spent : FOREVER);
}

static void put_volume(json_object *report, const struct client_session_status *status,
		       const struct volume *volume)
{
	report_put_text(report, "export", status->export_name);
	report_put_text(report, "export_id",
			id_is_set(&volume->id) ? id_text(&volume->id).text : NULL);
	state_json_put_id(report, "session", &status->id);
	state_json_put_number(report, "size_bytes", atomic_load(&volume->size));
	report_put_flag(report, "read_only", volume->is_read_only);
	report_put_flag(report, "unflushed", status->is_dirty);
	state_json_put_number(report, "queues", volume->queue_count);
	state_json_put_number(report, "queue_depth", volume->queue_depth);
	report_put_text(report, "path_policy",
			status->policy == PATH_FAILOVER ? "failover" : "least-busy");
}

static void put_path(json_object *item, const struct path_status *path)
{
	report_put_text(item, "address", path->address.text);
	report_put_state(item, path->is_up ? "up" : "down", path->since,
			 path->is_up ? NULL : path->last_error);
	report_put_text(item, "data_path", path->conn.data_path);
	report_put_text(item, "staged_reason", path->conn.why_staged);
	report_put_flag(item, "encrypted", path->conn.is_encrypted);
	state_json_put_number(item, "queues", path->conn.queue_count);
	report_put_link(item, path->conn.link);
}

static void put_io(json_object *report, const struct client_session *session,
		   uint64_t reconnect_count)
{
	struct queue_totals totals;
	const struct io_stats *sum = &totals.stats;

	client_session_sum_io(session, &totals);

	json_object *counters = report_put_counters(report, sum);

	state_json_put_number(counters, "one_sided_transfers", counter_get(&sum->one_sided_count));
	state_json_put_number(counters, "replays", counter_get(&sum->replay_count));
	state_json_put_number(counters, "reconnects", reconnect_count);
	state_json_put_number(counters, "copied_bytes", totals.copied_bytes);
	report_put_latency(report, "total", &sum->total_time);
	report_put_latency(report, "disk", &sum->disk_time);
	report_put_latency(report, "limit", &sum->limit_time);
	report_put_latency(report, "network", &sum->network_time);
	report_put_age(report, "oldest_request_seconds", totals.oldest_request);
}

json_object *client_session_report(struct client_session *session, bool is_stopping)
{
	struct client_session_status status = client_session_status(session);
	json_object *report = report_create("client");

	put_state(report, &status, is_stopping);
	put_timeouts(report, &status);
	put_volume(report, &status, client_session_volume(session));

	json_object *paths = report_add_list(report, "paths");

	for (unsigned i = 0; i < status.path_count; i++)
		put_path(report_add_item(paths), &status.paths[i]);
	put_io(report, session, status.reconnect_count);
	return report;
}

void client_session_log_start(struct client_session *session)
{
	struct client_session_status status = client_session_status(session);
	const struct volume *volume = client_session_volume(session);

	for (unsigned i = 0; i < status.path_count; i++) {
		const struct path_status *path = &status.paths[i];

		if (path->is_up)
			log_info("%s: %s, %s, from %s, %s%s, %u queue%s", volume->name,
				 size_text(volume->size).text,
				 volume->is_read_only ? "read-only" : "read-write",
				 path->address.text, path->conn.data_path,
				 path->conn.is_encrypted ? ", encrypted" : "", volume->queue_count,
				 volume->queue_count == 1 ? "" : "s");
	}
}

struct target_text client_session_target_text(const struct client_session_status *status,
					      unsigned index)
{
	const struct path_status *path = &status->paths[index];
	struct target_text target;

	text_format(target.text, sizeof(target.text), "%s/%s", path->address.text,
		    path->export_name[0] != '\0' ? path->export_name : status->export_name);
	return target;
}
