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

static void describe_volume(struct client_session *session, const struct wire_export *export)
{
	struct volume *volume = &session->volume;

	text_copy(volume->name, sizeof(volume->name), export->name);
	volume->id = export->id;
	volume->limits = limits_of(export);
	volume->block_bytes =
		(uint32_t)max_u64(from_le32(export->block_bytes),
				  min_u64(volume->limits.physical_block_size, BLOCK_BYTES_MAX));
	volume->is_rotational = wire_has_flag(&export->header, WIRE_EXPORT_ROTATIONAL);
	volume->is_read_only = session->settings.is_read_only ||
			       wire_has_flag(&export->header, WIRE_EXPORT_READ_ONLY);
	session->resume_check.export = export->id;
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

int opening_found(struct client_conn *conn, const struct wire_export *export, size_t size,
		  struct error *error)
{
	struct client_session *session = conn->session;
	struct id instance = {0};
	size_t instance_bytes =
		wire_has_flag(&export->header, WIRE_EXPORT_INSTANCE) ? sizeof(instance) : 0;

	if (!is_sane_export(export) || size < sizeof(*export) + instance_bytes ||
	    !has_sane_limits(export, size))
		return wire_violation(error, "an export that could not exist");
	memcpy(&instance, export + 1, instance_bytes);

	int err = survey_note_answer(conn->path, export, &instance, error);

	if (err == 0)
		err = resume_check_check_export(&session->resume_check, &export->id, error);
	if (err < 0)
		return err;
	if (!id_is_set(&session->volume.id))
		describe_volume(session, export);
	/* An unnamed target stays the same export when the server gains another. */
	text_copy(session->settings.export_names[conn->path->index], EXPORT_NAME_BYTES,
		  export->name);
	conn->state = CLIENT_CONN_FOUND;
	client_session_review(session);
	return 0;
}

/* Until the first OPENED, the server may grant fewer queues, and --takeover applies. */
static bool is_first(const struct client_session *session)
{
	return !id_is_set(&session->resume_check.instance);
}

static uint32_t open_flags(const struct client_session *session)
{
	const struct client_session_settings *settings = &session->settings;

	return (session->volume.is_read_only ? 0 : WIRE_OPEN_WRITE) |
	       (is_first(session) && settings->is_takeover ? WIRE_OPEN_TAKEOVER : 0) |
	       (is_first(session) && !settings->needs_all_queues ? 0 : WIRE_OPEN_ALL_QUEUES) |
	       (settings->encrypt == TOGGLE_ON ? WIRE_OPEN_ENCRYPT : 0) |
	       (settings->encrypt == TOGGLE_OFF ? WIRE_OPEN_PLAIN : 0);
}

void opening_send(struct client_conn *conn)
{
	struct client_session *session = conn->session;
	const struct client_session_settings *settings = &session->settings;
	struct wire_open open = {
		.header = wire_header(WIRE_OPEN, open_flags(session)),
		.features = to_le64(WIRE_FEATURES),
		.session = session->id,
		.generation = to_le64(conn->generation = ++session->generation),
		.lease_token = session->lease_state.token,
		.run = to_le64(session->lease_state.run),
		.epoch = to_le64(session->resume_check.epoch),
		.lease_ms = to_le64(wire_ms_of(settings->reconnect_timeout)),
		.path = to_le32(conn->path->index),
		.queue_count = to_le32(session->volume.queue_count),
		.queue_depth = to_le32(settings->queue_depth),
		.message_bytes = to_le32(settings->queue_params.message_bytes),
		.message_count = to_le32(settings->queue_params.message_count),
	};

	text_copy(open.holder, sizeof(open.holder), settings->holder);

	struct {
		struct wire_open open;
		struct wire_checkpoint checkpoint;
	} message = {open, checkpoint_to_wire(&session->resume_check.checkpoint)};

	ctrl_msg_send(&conn->ctrl.msgs, &message, sizeof(message));
	conn->shown_serial = session->resume_check.checkpoint.serial;
	conn->state = CLIENT_CONN_OPENING;
}

/* Joining. */

static int encrypt_links(struct client_conn *conn, struct error *error)
{
	int err = 0;

	for (unsigned i = 0; i < conn->slot_count && err == 0; i++) {
		const struct queue *queue = &conn->session->queues[i];

		err = ctrl_msg_encrypt_io_queue(&conn->ctrl.msgs, i, &conn->slots[i].link,
						queue->pool, queue->pool_bytes, error);
	}
	return err;
}

static void on_joined(void *context)
{
	struct client_conn *conn = context;
	struct error error;

	if (conn->state != CLIENT_CONN_JOINING || ++conn->joined_count < conn->slot_count)
		return;

	int err = client_conn_is_encrypted(conn) ? encrypt_links(conn, &error) : 0;

	if (err < 0)
		client_conn_fail(conn, err, &error);
	else
		client_conn_attach_io_queues(conn);
}

static void on_join_deadline(struct timer *timer)
{
	struct error error;
	int code = error_set_reason(&error, REASON_NO_ANSWER,
				    "the queues did not connect within %s; check the server's log",
				    duration_text(JOIN_TIMEOUT).text);

	client_conn_fail(container_of(timer, struct client_conn, join_deadline), code, &error);
}

static int join(struct client_conn *conn, struct error *error)
{
	static const struct link_owner owner = {on_joined, client_conn_fail};
	const struct client_session *session = conn->session;
	const struct destination *destination = conn->ctrl.destination;
	struct link_setup setup = {
		.queue_params.message_bytes = from_le32(conn->opened.message_bytes),
		.queue_params.message_count = from_le32(conn->opened.message_count),
		.queue_params.transfer_count = session->settings.queue_params.transfer_count,
		.pd = conn->ctrl.msgs.link->pd,
		.owner = &owner,
		.context = conn,
	};
	int err = 0;

	conn->state = CLIENT_CONN_JOINING;
	conn->join_deadline.expired = on_join_deadline;
	timer_start(&conn->join_deadline, session->world.main_loop, JOIN_TIMEOUT);
	for (unsigned i = 0; i < conn->slot_count && err == 0; i++) {
		struct wire_private_data private_data = {
			.magic = to_le32(WIRE_MAGIC),
			.token = conn->opened.io_queues[i].token,
		};

		err = destination->transport->connect(session->world.main_loop, &destination->route,
						      (const uint8_t *)&private_data, &setup,
						      &conn->slots[i].link, error);
	}
	return err;
}

static void register_work(struct job *job)
{
	struct client_conn *conn = container_of(job, struct client_conn, job);
	struct link_pd *pd = conn->ctrl.msgs.link->pd;
	bool has_window = wire_has_flag(&conn->opened.header, WIRE_OPENED_WINDOW_READS);
	unsigned uses = LINK_USE_SOURCE | LINK_USE_PEER_WRITES |
			(has_window ? LINK_USE_DESTINATION : 0) |
			wire_mr_uses(wire_common_features(conn->opened.features));
	int err = 0;

	for (unsigned i = 0; i < conn->slot_count && err == 0 && !client_conn_is_encrypted(conn);
	     i++) {
		const struct queue *queue = &conn->session->queues[i];

		err = pd->reg_mr(pd, queue->pool, queue->pool_bytes + QUEUE_SCRATCH_BYTES, uses,
				 &conn->slots[i].pool_mr, &conn->job_error);
	}
	if (err == -EACCES)
		error_set(&conn->job_error, err,
			  "the server is an older release, and this host's %s; upgrade the server",
			  conn->job_error.text);
	conn->job_result = err;
}

static void register_done(struct job *job)
{
	struct client_conn *conn = container_of(job, struct client_conn, job);
	int err = conn->job_result;

	if (!client_conn_end_job(conn))
		return;
	if (err == 0)
		err = join(conn, &conn->job_error);
	if (err < 0)
		client_conn_fail(conn, err, &conn->job_error);
}

/* OPENED. */

static bool is_between(uint64_t value, uint64_t lowest, uint64_t highest)
{
	return value >= lowest && value <= highest;
}

static bool is_sane_grant(const struct client_conn *conn, const struct wire_opened *opened)
{
	const struct client_session_settings *settings = &conn->session->settings;
	uint32_t message_count = from_le32(opened->message_count);
	uint32_t message_bytes = from_le32(opened->message_bytes);
	bool is_encrypted = wire_has_flag(&opened->header, WIRE_OPENED_ENCRYPTED);

	if (is_encrypted && (conn->ctrl.msgs.handshake == NULL ||
			     wire_has_flag(&opened->header, WIRE_OPENED_WINDOW_READS)))
		return false;
	return (is_encrypted || settings->encrypt != TOGGLE_ON) && id_is_set(&opened->instance) &&
	       from_le64(opened->size) <= INT64_MAX &&
	       is_between(from_le32(opened->queue_count), 1, settings->queue_count) &&
	       from_le32(opened->queue_depth) == settings->queue_depth &&
	       is_between(from_le32(opened->staging_bytes), WIRE_IO_BYTES_MAX, STAGING_BYTES_MAX) &&
	       is_between(message_bytes, wire_io_queue_params_min.message_bytes,
			  settings->queue_params.message_bytes) &&
	       is_between(message_count, wire_io_queue_params_min.message_count,
			  settings->queue_params.message_count) &&
	       message_bytes % KIB == 0 && message_count % 2 == 0;
}

/*
 * Writes acknowledged by the old instance must all be counted before we ask whether they are safe,
 * so another path's connection to it has to end first. A dead one soon does.
 */
static int check_instance(const struct client_conn *conn, const struct id *instance,
			  struct error *error)
{
	const struct client_session *session = conn->session;

	if (id_equal(instance, &session->resume_check.instance))
		return session->resume_check.is_synced_by_stop
			       ? error_set_reason(error, REASON_SERVER_STOPPING,
						  "the server is stopping; start it again")
			       : 0;
	for (unsigned i = 0; i < session->settings.path_count; i++) {
		const struct path *other = &session->paths[i];

		if (other->conn != NULL && other->conn->slot_count > 0)
			return error_set_reason(
				error, REASON_OTHER_SERVER,
				"this is not the server process that %s leads to; all targets "
				"must be addresses of one server",
				path_name(other).text);
	}
	if (conn->shown_serial != session->resume_check.checkpoint.serial)
		return error_set(error, -EAGAIN,
				 "the export has moved on since this server was asked; try again");
	return 0;
}

static int adopt_queue_count(struct client_session *session, unsigned granted, bool may_shrink,
			     struct error *error)
{
	struct volume *volume = &session->volume;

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

int opening_opened(struct client_conn *conn, const struct wire_opened *opened, size_t size,
		   struct error *error)
{
	struct client_session *session = conn->session;
	uint64_t features = wire_common_features(opened->features);
	struct opened_tail tail = {0};
	bool may_shrink = is_first(session) && !session->settings.needs_all_queues;

	if (size < sizeof(*opened) + tail_bytes(features))
		return wire_violation(error, "a grant that lacks its addresses or checkpoint");
	memcpy(&tail, opened + 1, tail_bytes(features));
	if (!is_sane_grant(conn, opened))
		return wire_violation(error, "a grant that was not asked for, or could not work");

	int err = check_instance(conn, &opened->instance, error);

	if (err == 0)
		err = resume_check_adopt(&session->resume_check, opened, error);
	/* The server has accepted our lease, so this is no mistaken target. */
	if (err == -ESTALE && client_session_paths_up(session) == 0)
		client_session_fail(session, err, error);
	if (err == 0)
		err = adopt_queue_count(session, from_le32(opened->queue_count), may_shrink, error);
	if (err < 0)
		return err;
	client_session_note_size(session, from_le64(opened->size));
	client_session_review(session);
	conn->opened = *opened;
	if (features & WIRE_FEATURE_ADDRESSES)
		conn->addresses = tail.addresses;
	resume_check_note_checkpoint(&session->resume_check, &tail.checkpoint);
	conn->slot_count = session->volume.queue_count;
	conn->state = CLIENT_CONN_REGISTERING;
	client_conn_run_job(conn, register_work, register_done);
	return 0;
}
