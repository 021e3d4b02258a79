/* The client's status report. Its fields are a public interface: see docs/status.md. */
#include "common/cli/status/report.h"

#include "client/admin/admin.h"

static const char *first_path_error(const struct remote *remote)
{
	for (unsigned i = 0; i < remote->settings.path_count; i++)
		if (!path_is_up(&remote->paths[i]))
			return remote->paths[i].last_error.text;
	return "";
}

static void put_state(json_object *report, const struct client *client)
{
	static const char *const names[] = {
		[REMOTE_STARTING] = "starting",
		[REMOTE_LIVE] = "live",
		[REMOTE_RECONNECTING] = "reconnecting",
		[REMOTE_FAILED] = "failed",
	};
	const struct remote *remote = client->remote;
	unsigned down_count = remote->settings.path_count - remote_paths_up(remote);
	bool is_live = remote->state == REMOTE_LIVE;
	struct error reason = remote->last_error;

	if (is_live && client->is_stopping)
		text_format(reason.text, sizeof(reason.text), "it has been asked to stop");
	else if (is_live && down_count > 0)
		text_format(reason.text, sizeof(reason.text), "%u of %u paths down: %s", down_count,
			    remote->settings.path_count, first_path_error(remote));
	else if (is_live)
		reason.text[0] = '\0';
	report_put_flag(report, "healthy", is_live && reason.text[0] == '\0');
	report_put_state(report, names[remote->state], remote->since, reason.text);
	report_put_flag(report, "stopping", client->is_stopping);
	report_put_text(report, "last_error", remote->last_error.text);
}

static void put_timeouts(json_object *report, const struct remote *remote)
{
	uint64_t timeout = remote->settings.reconnect_timeout;
	uint64_t spent = min_u64(loop_now(remote->world.home) - remote->since, timeout);
	bool is_counting = remote->state == REMOTE_RECONNECTING && timeout != FOREVER;

	report_put_duration(report, "reconnect_timeout_seconds", timeout);
	report_put_duration(report, "reconnect_left_seconds",
			    is_counting ? timeout - spent : FOREVER);
}

static void put_volume(json_object *report, const struct remote *remote)
{
	const struct volume *volume = &remote->volume;

	report_put_text(report, "export",
			volume->name[0] != '\0' ? volume->name : remote->settings.export_names[0]);
	report_put_text(report, "export_id",
			id_is_set(&volume->id) ? id_text(&volume->id).text : NULL);
	fields_put_id(report, "session", &remote->session);
	fields_put_number(report, "size_bytes", atomic_load(&volume->size));
	report_put_flag(report, "read_only", volume->is_read_only);
	report_put_flag(report, "unflushed", continuity_is_dirty(&remote->continuity));
	fields_put_number(report, "queues", volume->queue_count);
	fields_put_number(report, "queue_depth", volume->queue_depth);
	report_put_text(report, "path_policy",
			remote->settings.policy == PATH_FAILOVER ? "failover" : "least-busy");
}

static void put_path(json_object *item, const struct path *path)
{
	const struct connection *up = path_is_up(path) ? path->connection : NULL;

	report_put_text(item, "address", path_name(path).text);
	report_put_state(item, up ? "up" : "down", path->since, up ? NULL : path->last_error.text);
	report_put_text(item, "data_path", up ? connection_data_path(up) : NULL);
	report_put_flag(item, "encrypted", up && connection_is_encrypted(up));
	fields_put_number(item, "queues", up ? up->slot_count : 0);
	report_put_link(item, up ? &up->dialogue.channel.link->facts : NULL);
}

static void put_io(json_object *report, const struct remote *remote)
{
	struct io_stats sum = {0};
	uint64_t oldest = FOREVER;

	for (unsigned i = 0; i < remote->settings.queue_count; i++) {
		io_stats_merge(&sum, &remote->queues[i].stats);
		oldest = min_u64(oldest, counter_get(&remote->queues[i].oldest_request));
	}

	json_object *counters = report_put_counters(report, &sum);

	fields_put_number(counters, "one_sided_transfers", counter_get(&sum.one_sided_count));
	fields_put_number(counters, "replays", counter_get(&sum.replay_count));
	fields_put_number(counters, "reconnects", remote->reconnect_count);
	report_put_latency(report, "total", &sum.total_time);
	report_put_latency(report, "disk", &sum.disk_time);
	report_put_latency(report, "network", &sum.network_time);
	report_put_age(report, "oldest_request_seconds", oldest);
}

json_object *client_report(struct client *client)
{
	const struct remote *remote = client->remote;
	json_object *report = report_create("client");

	put_state(report, client);
	put_timeouts(report, remote);
	put_volume(report, remote);
	if (client->front_end->describe != NULL)
		client->front_end->describe(client, report);

	json_object *paths = report_add_list(report, "paths");

	for (unsigned i = 0; i < remote->settings.path_count; i++)
		put_path(report_add_item(paths), &remote->paths[i]);
	put_io(report, remote);
	return report;
}
