/* Takes a connection from the export's description to a link for each queue. */
#include <string.h>

#include "client/lib/session.h"
#include "common/base/log.h"
#include "common/base/quantity.h"

#define JOIN_TIMEOUT (15 * SECOND)

enum {
	STAGING_BYTES_MAX = 1 << 30,
	BLOCK_BYTES_MAX = 64 * 1024,
};

/* Of an older server we know one size. Unless it is the usual one, it is that of its disk. */
static struct block_limits limits_of(const struct wire_export *export)
{
	uint32_t block_bytes = from_le32(export->block_bytes);

	if (wire_has_flag(&export->header, WIRE_EXPORT_LIMITS))
		return wire_limits_read(&((const struct wire_export_with_limits *)export)->limits);
	return (struct block_limits){.logical_block_size = block_bytes > 512 ? block_bytes : 0};
}

static bool has_sane_limits(const struct wire_export *export, size_t size)
{
	if (wire_has_flag(&export->header, WIRE_EXPORT_LIMITS) &&
	    size < sizeof(struct wire_export_with_limits))
		return false;

	struct block_limits limits = limits_of(export);

	return __builtin_popcount(limits.logical_block_size) <= 1 &&
	       limits.logical_block_size % 512 == 0 &&
	       __builtin_popcount(limits.physical_block_size) <= 1;
}

static void describe_volume(struct remote *remote, const struct wire_export *export)
{
	struct volume *volume = &remote->volume;

	text_copy(volume->name, sizeof(volume->name), export->name);
	volume->id = export->id;
	volume->limits = limits_of(export);
	volume->block_bytes =
		(uint32_t)max_u64(from_le32(export->block_bytes),
				  min_u64(volume->limits.physical_block_size, BLOCK_BYTES_MAX));
	volume->is_rotational = wire_has_flag(&export->header, WIRE_EXPORT_ROTATIONAL);
	volume->is_read_only = remote->settings.is_read_only ||
			       wire_has_flag(&export->header, WIRE_EXPORT_READ_ONLY);
	remote->continuity.export = export->id;
}

static bool is_sane_export(const struct wire_export *export)
{
	uint32_t block_bytes = from_le32(export->block_bytes);
	char printable[EXPORT_NAME_BYTES];

	/* The name goes on to NBD clients, status and metrics. */
	text_escape(printable, sizeof(printable), export->name);
	return id_is_set(&export->id) && export->name[0] != '\0' &&
	       strcmp(printable, export->name) == 0 && __builtin_popcount(block_bytes) == 1 &&
	       block_bytes <= BLOCK_BYTES_MAX;
}

int opening_found(struct connection *connection, const struct wire_export *export, size_t size,
		  struct error *error)
{
	struct remote *remote = connection->remote;
	struct id instance = {0};
	size_t instance_bytes =
		wire_has_flag(&export->header, WIRE_EXPORT_INSTANCE) ? sizeof(instance) : 0;

	if (!is_sane_export(export) || size < sizeof(*export) + instance_bytes ||
	    !has_sane_limits(export, size))
		return wire_violation(error, "an export that could not exist");
	memcpy(&instance, export + 1, instance_bytes);

	int err = survey_note_answer(connection->path, export, &instance, error);

	if (err == 0)
		err = continuity_check_export(&remote->continuity, &export->id, error);
	if (err < 0)
		return err;
	if (!id_is_set(&remote->volume.id))
		describe_volume(remote, export);
	/* An unnamed target stays the same export when the server gains another. */
	text_copy(remote->settings.export_names[connection->path->index], EXPORT_NAME_BYTES,
		  export->name);
	connection->state = CONNECTION_FOUND;
	remote_review(remote);
	return 0;
}

/* Until the first OPENED, the server may grant fewer queues, and --takeover applies. */
static bool is_first(const struct remote *remote)
{
	return !id_is_set(&remote->continuity.instance);
}

static uint32_t open_flags(const struct remote *remote)
{
	const struct remote_settings *settings = &remote->settings;

	return (remote->volume.is_read_only ? 0 : WIRE_OPEN_WRITE) |
	       (is_first(remote) && settings->is_takeover ? WIRE_OPEN_TAKEOVER : 0) |
	       (is_first(remote) && !settings->needs_all_queues ? 0 : WIRE_OPEN_ALL_QUEUES) |
	       (settings->encrypt == TOGGLE_ON ? WIRE_OPEN_ENCRYPT : 0) |
	       (settings->encrypt == TOGGLE_OFF ? WIRE_OPEN_PLAIN : 0);
}

void opening_send(struct connection *connection)
{
	struct remote *remote = connection->remote;
	const struct remote_settings *settings = &remote->settings;
	struct wire_open open = {
		.header = wire_header(WIRE_OPEN, open_flags(remote)),
		.features = to_le64(WIRE_FEATURES),
		.session = remote->session,
		.generation = to_le64(connection->generation = ++remote->generation),
		.lease_token = remote->ticket.token,
		.run = to_le64(remote->ticket.run),
		.epoch = to_le64(remote->continuity.epoch),
		.lease_ms = to_le64(wire_ms_of(settings->reconnect_timeout)),
		.path = to_le32(connection->path->index),
		.queue_count = to_le32(remote->volume.queue_count),
		.queue_depth = to_le32(settings->queue_depth),
		.message_bytes = to_le32(settings->shape.message_bytes),
		.message_count = to_le32(settings->shape.message_count),
	};

	text_copy(open.holder, sizeof(open.holder), settings->holder);

	struct {
		struct wire_open open;
		struct wire_checkpoint checkpoint;
	} message = {open, checkpoint_to_wire(&remote->continuity.checkpoint)};

	channel_send(&connection->dialogue.channel, &message, sizeof(message));
	connection->shown_serial = remote->continuity.checkpoint.serial;
	connection->state = CONNECTION_OPENING;
}

/* Joining. */

static int seal_links(struct connection *connection, struct error *error)
{
	int err = 0;

	for (unsigned i = 0; i < connection->slot_count && err == 0; i++) {
		const struct queue *queue = &connection->remote->queues[i];

		err = channel_seal_lane(&connection->dialogue.channel, i,
					&connection->slots[i].link, queue->pool, queue->pool_bytes,
					error);
	}
	return err;
}

static void on_joined(void *context)
{
	struct connection *connection = context;
	struct error error;

	if (connection->state != CONNECTION_JOINING ||
	    ++connection->joined_count < connection->slot_count)
		return;

	int err = connection_is_encrypted(connection) ? seal_links(connection, &error) : 0;

	if (err < 0)
		connection_fail(connection, err, &error);
	else
		connection_attach_lanes(connection);
}

static void on_join_deadline(struct timer *timer)
{
	struct error error;
	int code = error_set(&error, -ETIMEDOUT,
			     "the queues did not connect within %s; check the server's log",
			     duration_text(JOIN_TIMEOUT).text);

	connection_fail(container_of(timer, struct connection, join_deadline), code, &error);
}

static int join(struct connection *connection, struct error *error)
{
	static const struct link_owner owner = {on_joined, connection_fail};
	const struct remote *remote = connection->remote;
	const struct destination *destination = connection->dialogue.destination;
	struct link_setup setup = {
		.shape.message_bytes = from_le32(connection->opened.message_bytes),
		.shape.message_count = from_le32(connection->opened.message_count),
		.shape.transfer_count = remote->settings.shape.transfer_count,
		.domain = connection->dialogue.channel.link->domain,
		.owner = &owner,
		.context = connection,
	};
	int err = 0;

	connection->state = CONNECTION_JOINING;
	connection->join_deadline.expired = on_join_deadline;
	timer_start(&connection->join_deadline, remote->world.home, JOIN_TIMEOUT);
	for (unsigned i = 0; i < connection->slot_count && err == 0; i++) {
		struct wire_greeting greeting = {
			.magic = to_le32(WIRE_MAGIC),
			.token = connection->opened.lanes[i].token,
		};

		err = destination->transport->connect(remote->world.home, &destination->route,
						      (const uint8_t *)&greeting, &setup,
						      &connection->slots[i].link, error);
	}
	return err;
}

static void register_work(struct job *job)
{
	struct connection *connection = container_of(job, struct connection, job);
	struct link_domain *domain = connection->dialogue.channel.link->domain;
	bool has_window = wire_has_flag(&connection->opened.header, WIRE_OPENED_WINDOW_READS);
	unsigned uses = LINK_USE_SOURCE | LINK_USE_PEER_WRITES |
			(has_window ? LINK_USE_DESTINATION : 0) |
			wire_region_uses(wire_common_features(connection->opened.features));
	int err = 0;

	for (unsigned i = 0;
	     i < connection->slot_count && err == 0 && !connection_is_encrypted(connection); i++) {
		const struct queue *queue = &connection->remote->queues[i];

		err = domain->add_region(domain, queue->pool,
					 queue->pool_bytes + QUEUE_SCRATCH_BYTES, uses,
					 &connection->slots[i].pool_region, &connection->job_error);
	}
	if (err == -EACCES)
		error_set(&connection->job_error, err,
			  "the server is an older release, and this host's %s; upgrade the server",
			  connection->job_error.text);
	connection->job_result = err;
}

static void register_done(struct job *job)
{
	struct connection *connection = container_of(job, struct connection, job);
	int err = connection->job_result;

	if (!connection_end_job(connection))
		return;
	if (err == 0)
		err = join(connection, &connection->job_error);
	if (err < 0)
		connection_fail(connection, err, &connection->job_error);
}

/* OPENED. */

static bool is_between(uint64_t value, uint64_t lowest, uint64_t highest)
{
	return value >= lowest && value <= highest;
}

static bool is_sane_grant(const struct connection *connection, const struct wire_opened *opened)
{
	const struct remote_settings *settings = &connection->remote->settings;
	uint32_t message_count = from_le32(opened->message_count);
	uint32_t message_bytes = from_le32(opened->message_bytes);
	bool is_sealed = wire_has_flag(&opened->header, WIRE_OPENED_ENCRYPTED);

	if (is_sealed && (connection->dialogue.channel.handshake == NULL ||
			  wire_has_flag(&opened->header, WIRE_OPENED_WINDOW_READS)))
		return false;
	return (is_sealed || settings->encrypt != TOGGLE_ON) && id_is_set(&opened->instance) &&
	       from_le64(opened->size) <= INT64_MAX &&
	       is_between(from_le32(opened->queue_count), 1, settings->queue_count) &&
	       from_le32(opened->queue_depth) == settings->queue_depth &&
	       is_between(from_le32(opened->staging_bytes), WIRE_PIECE_BYTES, STAGING_BYTES_MAX) &&
	       is_between(message_bytes, wire_lane_shape_min.message_bytes,
			  settings->shape.message_bytes) &&
	       is_between(message_count, wire_lane_shape_min.message_count,
			  settings->shape.message_count) &&
	       message_bytes % KIB == 0 && message_count % 2 == 0;
}

/*
 * Writes acknowledged by the old instance must all be counted before we ask whether they are safe,
 * so another path's connection to it has to end first. A dead one soon does.
 */
static int check_instance(const struct connection *connection, const struct id *instance,
			  struct error *error)
{
	const struct remote *remote = connection->remote;

	if (id_equal(instance, &remote->continuity.instance))
		return remote->continuity.is_synced_by_stop
			       ? error_set(error, -EAGAIN, "the server is stopping; start it again")
			       : 0;
	for (unsigned i = 0; i < remote->settings.path_count; i++) {
		const struct path *other = &remote->paths[i];

		if (other->connection != NULL && other->connection->slot_count > 0)
			return error_set(
				error, -EAGAIN,
				"this is not the server process that %s leads to; all targets "
				"must be addresses of one server",
				path_name(other).text);
	}
	if (connection->shown_serial != remote->continuity.checkpoint.serial)
		return error_set(error, -EAGAIN,
				 "the export has moved on since this server was asked; try again");
	return 0;
}

static int adopt_queue_count(struct remote *remote, unsigned granted, bool may_shrink,
			     struct error *error)
{
	struct volume *volume = &remote->volume;

	if (may_shrink && granted < volume->queue_count)
		volume->queue_count = granted;
	if (granted == volume->queue_count)
		return 0;
	return error_set(error, -EAGAIN,
			 "the server grants %u queues where this session has %u; check its memlock "
			 "limit",
			 granted, volume->queue_count);
}

/* What features append to OPENED. Each part that is sent comes with all those before it. */
struct opened_tail {
	struct wire_addresses addresses;
	struct wire_checkpoint checkpoint;
};

static size_t tail_bytes(uint64_t features)
{
	if (features & WIRE_FEATURE_CHECKPOINTS)
		return sizeof(struct opened_tail);
	return features & WIRE_FEATURE_ADDRESSES ? sizeof(struct wire_addresses) : 0;
}

int opening_opened(struct connection *connection, const struct wire_opened *opened, size_t size,
		   struct error *error)
{
	struct remote *remote = connection->remote;
	uint64_t features = wire_common_features(opened->features);
	struct opened_tail tail = {0};
	bool may_shrink = is_first(remote) && !remote->settings.needs_all_queues;

	if (size < sizeof(*opened) + tail_bytes(features))
		return wire_violation(error, "a grant that lacks its addresses or checkpoint");
	memcpy(&tail, opened + 1, tail_bytes(features));
	if (!is_sane_grant(connection, opened))
		return wire_violation(error, "a grant that was not asked for, or could not work");

	int err = check_instance(connection, &opened->instance, error);

	if (err == 0)
		err = continuity_adopt(&remote->continuity, opened, error);
	/* The server has accepted our lease, so this is no mistaken target. */
	if (err == -ESTALE && remote_paths_up(remote) == 0)
		remote_fail(remote, err, error);
	if (err == 0)
		err = adopt_queue_count(remote, from_le32(opened->queue_count), may_shrink, error);
	if (err < 0)
		return err;
	remote_note_size(remote, from_le64(opened->size));
	remote_review(remote);
	connection->opened = *opened;
	if (features & WIRE_FEATURE_ADDRESSES)
		connection->addresses = tail.addresses;
	continuity_note_checkpoint(&remote->continuity, &tail.checkpoint);
	connection->slot_count = remote->volume.queue_count;
	connection->state = CONNECTION_REGISTERING;
	connection_run_job(connection, register_work, register_done);
	return 0;
}
