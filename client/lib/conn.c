#include "client/lib/conn.h"

#include <stdlib.h>

#include "client/lib/session.h"

/* With another path to go to, a silent one is given up sooner. */
#define MULTIPATH_HEARTBEAT ((struct heartbeat){400 * MILLISECOND, 1200 * MILLISECOND, 0})

enum {
	/* Within the server's limit, and more than a stalled disk can hold up: one for each path.
	 */
	FENCES_AT_ONCE = 2 * WIRE_PATHS_MAX
};

bool connection_is_encrypted(const struct connection *connection)
{
	return wire_has_flag(&connection->opened.header, WIRE_OPENED_ENCRYPTED);
}

const char *connection_data_path(const struct connection *connection)
{
	const struct wire_header *header = &connection->opened.header;

	return wire_data_path_name(wire_has_flag(header, WIRE_OPENED_WINDOW_READS),
				   wire_has_flag(header, WIRE_OPENED_WINDOW_WRITES) ||
					   connection->remote->volume.is_read_only);
}

/* Closing. */

void connection_release(struct connection *connection)
{
	assert(connection->state == CONNECTION_CLOSED);
	for (unsigned i = 0; i < connection->slot_count; i++)
		if (connection->slots[i].lane != NULL)
			lane_release(connection->slots[i].lane);
	list_remove(&connection->unfenced_node);
	free(connection);
}

void connection_run_job(struct connection *connection, void (*work)(struct job *job),
			void (*done)(struct job *job))
{
	connection->is_job_running = true;
	connection->job.work = work;
	connection->job.done = done;
	loop_offload(connection->remote->world.home, &connection->job);
}

bool connection_end_job(struct connection *connection)
{
	connection->is_job_running = false;
	if (connection->state < CONNECTION_DETACHING)
		return true;
	loop_defer(connection->remote->world.home, &connection->teardown);
	return false;
}

static void deregister_work(struct job *job)
{
	struct connection *connection = container_of(job, struct connection, job);
	struct link_domain *domain = connection->dialogue.channel.link->domain;

	for (unsigned i = 0; i < connection->slot_count; i++)
		if (connection->slots[i].pool_region != NULL)
			domain->remove_region(domain, connection->slots[i].pool_region);
}

static void deregister_done(struct job *job)
{
	connection_end_job(container_of(job, struct connection, job));
}

static void finish_closing(struct connection *connection)
{
	struct path *path = connection->path;

	connection->state = CONNECTION_CLOSED;
	if (connection->slots[0].lane != NULL)
		list_append(&connection->remote->unfenced, &connection->unfenced_node);
	else
		connection_release(connection);
	path_closed(path);
}

static bool is_waiting(const struct connection *connection)
{
	return connection->is_job_running || connection->attached_count > 0 ||
	       connection->destroying.count > 0;
}

static void tear_down(struct task *task)
{
	struct connection *connection = container_of(task, struct connection, teardown);

	if (connection->state == CONNECTION_DETACHING && !is_waiting(connection)) {
		connection->state = CONNECTION_DESTROYING;
		for (unsigned i = 0; i < connection->slot_count; i++)
			link_destroy(connection->slots[i].link, &connection->destroying);
	}
	if (connection->state == CONNECTION_DESTROYING && !is_waiting(connection)) {
		connection->state = CONNECTION_RELEASING;
		if (connection->slot_count > 0)
			connection_run_job(connection, deregister_work, deregister_done);
	}
	if (connection->state == CONNECTION_RELEASING && !is_waiting(connection)) {
		connection->state = CONNECTION_HANGING_UP;
		dialogue_end(&connection->dialogue, &connection->destroying);
	}
	if (connection->state == CONNECTION_HANGING_UP && !is_waiting(connection))
		finish_closing(connection);
}

void connection_close(struct connection *connection)
{
	if (connection->state >= CONNECTION_DETACHING)
		return;
	connection->state = CONNECTION_DETACHING;
	timer_stop(&connection->join_deadline);
	for (unsigned i = 0; i < connection->attached_count; i++)
		lane_detach(connection->slots[i].lane);
	loop_defer(connection->remote->world.home, &connection->teardown);
	remote_review(connection->remote);
}

static void close_for(struct connection *connection, int code, const struct error *error)
{
	bool was_up = connection->state == CONNECTION_UP;

	if (connection->state >= CONNECTION_DETACHING)
		return;
	if (connection->dialogue.connect_time > 0)
		path_note_connect_time(connection->path, connection->dialogue.connect_time);
	connection_close(connection);
	path_failed(connection->path, was_up, code, error);
}

void connection_fail(void *context, int code, const struct error *error)
{
	struct connection *connection = context;

	dialogue_fail(&connection->dialogue, code, error);
}

static void on_dialogue_failed(void *context, int code, const struct error *error)
{
	struct connection *connection = context;

	/* It has had an OPENED that we adopted, and no other instance is adopted while it is open.
	 */
	if (code == -ESHUTDOWN && connection->state == CONNECTION_UP)
		connection->remote->continuity.is_synced_by_stop = true;
	close_for(connection, code, error);
}

/* Lanes. */

static void on_lane_broken(void *context, int code, const struct error *error)
{
	struct connection *connection = context;

	/* A reply told of lost writes, which holds whatever has become of the connection. */
	if (code == -ESTALE)
		remote_fail(connection->remote, code, error);
	else
		connection_fail(connection, code, error);
}

static void on_lane_detached(void *context)
{
	struct connection *connection = context;

	connection->attached_count--;
	loop_defer(connection->remote->world.home, &connection->teardown);
}

void connection_attach_lanes(struct connection *connection)
{
	static const struct lane_events events = {on_lane_broken, on_lane_detached};
	const struct wire_opened *opened = &connection->opened;
	bool has_window = wire_has_flag(&opened->header, WIRE_OPENED_WINDOW_READS);
	struct lane_setup setup = {
		.path = connection->path->index,
		.staging_bytes = from_le32(opened->staging_bytes),
		.window.bytes = has_window ? from_le64(opened->window_bytes) : 0,
		.window.key = from_le32(opened->window_key),
		.window.address = from_le64(connection->addresses.window),
		.window.is_writable = wire_has_flag(&opened->header, WIRE_OPENED_WINDOW_WRITES),
		.events = &events,
		.context = connection,
	};

	for (unsigned i = 0; i < connection->slot_count; i++) {
		setup.queue = &connection->remote->queues[i];
		setup.link = connection->slots[i].link;
		setup.pool_region = connection->slots[i].pool_region;
		setup.staging_key = from_le32(opened->lanes[i].staging_key);
		setup.staging_address = from_le64(connection->addresses.staging[i]);
		connection->slots[i].lane = lane_attach(&setup);
	}
	connection->attached_count = connection->slot_count;
	connection->state = CONNECTION_UP;
	timer_stop(&connection->join_deadline);
	path_came_up(connection->path);
}

/* Fences. Every path that is up asks, once, and the first answer counts. */

static void ask_for_fences(struct connection *connection)
{
	unsigned count = 0;

	list_for_each(closed, &connection->remote->unfenced, struct connection, unfenced_node) {
		uint64_t *asker = &closed->fence_askers[connection->path->index];

		if (++count > FENCES_AT_ONCE)
			break;
		if (*asker != connection->generation)
			channel_send_number(&connection->dialogue.channel, WIRE_FENCE,
					    closed->generation);
		*asker = connection->generation;
	}
}

static void on_fenced(struct connection *connection, uint64_t generation)
{
	list_for_each(closed, &connection->remote->unfenced, struct connection, unfenced_node)
		if (closed->generation == generation)
			connection_release(closed);
	remote_review(connection->remote);
}

void connection_review(struct connection *connection)
{
	const struct remote *remote = connection->remote;
	bool has_standby = connection->state == CONNECTION_UP && remote_paths_up(remote) > 1;

	connection->dialogue.heartbeat = has_standby ? MULTIPATH_HEARTBEAT : HEARTBEAT_DEFAULT;
	connection->dialogue.heartbeat.lease = remote->settings.reconnect_timeout;
	if (connection->state == CONNECTION_FOUND && remote_may_open(remote))
		opening_send(connection);
	if (connection->state == CONNECTION_UP)
		ask_for_fences(connection);
}

/* Messages. */

static uint64_t number_in(const void *message)
{
	const struct wire_number *number = message;

	return from_le64(number->value);
}

static const struct wire_checkpoint *checkpoint_in(const void *message)
{
	const struct wire_checkpoint_message *whole = message;

	return &whole->checkpoint;
}

static int on_received(void *context, enum wire_type type, const void *message, size_t size,
		       struct error *error)
{
	struct connection *connection = context;
	struct remote *remote = connection->remote;
	enum connection_state state = connection->state;

	if (state >= CONNECTION_DETACHING || (type == WIRE_PONG && state != CONNECTION_UP))
		return 0;
	if (type == WIRE_EXPORT && state == CONNECTION_LOOKING_UP)
		return opening_found(connection, message, size, error);
	if (type == WIRE_OPENED && state == CONNECTION_OPENING)
		return opening_opened(connection, message, size, error);
	if (type == WIRE_PONG)
		remote_note_size(remote, number_in(message));
	else if (type == WIRE_CHECKPOINT && state > CONNECTION_OPENING)
		continuity_note_checkpoint(&remote->continuity, checkpoint_in(message));
	else if (type == WIRE_FENCED && state == CONNECTION_UP)
		on_fenced(connection, number_in(message));
	else if (type == WIRE_CLOSED && remote->stop_step == STOP_LEAVING)
		remote_note_lease_free(remote);
	else
		return wire_violation(error, "a message out of turn");
	return 0;
}

static void on_ready(void *context)
{
	struct connection *connection = context;

	if (connection->state != CONNECTION_DIALLING)
		return;
	connection->state = CONNECTION_LOOKING_UP;
	dialogue_send_name(&connection->dialogue, WIRE_LOOKUP,
			   connection->remote->settings.export_names[connection->path->index]);
}

struct connection *connection_start(struct path *path, uint64_t connect_timeout)
{
	static const struct dialogue_events events = {on_ready, on_received, on_dialogue_failed};
	struct connection *connection = allocate(sizeof(*connection));
	struct remote *remote = path->remote;

	connection->remote = remote;
	connection->path = path;
	connection->teardown.run = tear_down;
	connection->destroying.task = &connection->teardown;
	dialogue_start(&connection->dialogue, remote->world.home,
		       &remote->settings.destinations[path->index], connect_timeout, &events,
		       connection);
	connection_review(connection);
	return connection;
}
