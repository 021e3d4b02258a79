#include "client/session/conn.h"

#include <stdlib.h>
#include <string.h>

#include "client/session/buffers.h"
#include "client/session/ctrl_conn.h"
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/base/util.h"

/* The messages that open an export. */

enum {
	STAGING_BYTES_MAX = 1 << 30,
	BLOCK_BYTES_MAX = 64 * 1024,
};

/* EXPORT. */

static bool is_sane_export(const struct wire_export *export)
{
	uint32_t block_bytes = from_le32(export->block_bytes);
	struct block_limits limits = wire_limits_read(&export->limits);
	char printable[EXPORT_NAME_BYTES];

	/* The name goes on to NBD clients, status and metrics. */
	text_escape(printable, sizeof(printable), export->name);
	return id_is_set(&export->id) && id_is_set(&export->instance) && export->name[0] != '\0' &&
	       strcmp(printable, export->name) == 0 && __builtin_popcount(block_bytes) == 1 &&
	       block_bytes <= BLOCK_BYTES_MAX &&
	       __builtin_popcount(limits.logical_block_size) <= 1 &&
	       limits.logical_block_size % 512 == 0 &&
	       __builtin_popcount(limits.physical_block_size) <= 1;
}

static int opening_read_export(const struct wire_export *message, struct found_export *found,
			       struct error *error)
{
	if (!is_sane_export(message))
		return wire_violation(error, "an export that could not exist");
	*found = (struct found_export){
		.id = message->id,
		.instance = message->instance,
		.size = from_le64(message->size),
		.block_bytes = from_le32(message->block_bytes),
		.limits = wire_limits_read(&message->limits),
		.is_read_only = wire_has_flag(&message->header, WIRE_EXPORT_READ_ONLY),
		.is_rotational = wire_has_flag(&message->header, WIRE_EXPORT_ROTATIONAL),
	};
	text_copy(found->name, sizeof(found->name), message->name);
	return 0;
}

void opening_describe_volume(const struct found_export *found, struct volume *volume)
{
	text_copy(volume->name, sizeof(volume->name), found->name);
	volume->limits = found->limits;
	volume->block_bytes = (uint32_t)max_u64(
		found->block_bytes, min_u64(found->limits.physical_block_size, BLOCK_BYTES_MAX));
	volume->is_rotational = found->is_rotational;
	volume->is_read_only = found->is_read_only;
}

/* OPEN. */

static uint32_t open_flags(const struct open_request *request)
{
	return (request->is_writer ? WIRE_OPEN_WRITE : 0) |
	       (request->is_takeover ? WIRE_OPEN_TAKEOVER : 0) |
	       (request->is_handover ? WIRE_OPEN_HANDOVER : 0) |
	       (request->excludes_writers ? WIRE_OPEN_NO_WRITER : 0) |
	       (request->needs_all_queues ? WIRE_OPEN_ALL_QUEUES : 0) |
	       (request->encrypt == TOGGLE_ON ? WIRE_OPEN_ENCRYPT : 0) |
	       (request->encrypt == TOGGLE_OFF ? WIRE_OPEN_PLAIN : 0);
}

static struct wire_open opening_write_open(const struct open_request *request)
{
	uint32_t base_count = (uint32_t)min_u64(request->queue_count, WIRE_BASE_QUEUES);
	struct wire_open open = {
		.header = wire_header(WIRE_OPEN, open_flags(request)),
		.features = to_le64(WIRE_FEATURES),
		.session = request->session,
		.generation = to_le64(request->generation),
		.lease_token = request->lease_token,
		.run = to_le64(request->run),
		.epoch = to_le64(request->excludes_writers ? request->writer_mark : request->epoch),
		.lease_ms = to_le64(wire_ms_of(request->lease_time)),
		.path = to_le32(request->path),
		.queue_count = to_le32(base_count),
		.more_queue_count = to_le32(request->queue_count - base_count),
		.queue_depth = to_le32(request->queue_depth),
		.message_bytes = to_le32(request->queue_params.message_bytes),
		.message_count = to_le32(request->queue_params.message_count),
		.checkpoint = checkpoint_to_wire(&request->checkpoint),
	};

	text_copy(open.holder, sizeof(open.holder), request->holder);
	return open;
}

/* OPENED. */

static void decode_opened(const struct wire_opened *message, struct opened_export *opened)
{
	*opened = (struct opened_export){
		.features = wire_common_features(message->features),
		.instance = message->instance,
		.cache = message->cache,
		.epoch = from_le64(message->epoch),
		.size = from_le64(message->size),
		.checkpoint = checkpoint_from_wire(&message->checkpoint),
		.is_encrypted = wire_has_flag(&message->header, WIRE_OPENED_ENCRYPTED),
		.queue_count = from_le32(message->queue_count),
		.queue_params.message_bytes = from_le32(message->message_bytes),
		.queue_params.message_count = from_le32(message->message_count),
	};
	for (unsigned i = 0; i < opened->queue_count; i++) {
		const struct wire_io_queue *io_queue = WIRE_QUEUE_ENTRY(message, io_queues, i);

		opened->tokens[i] = io_queue->token;
		opened->staging[i] = (struct remote_region){
			from_le64(*WIRE_QUEUE_ENTRY(message, staging_addresses, i)),
			from_le32(message->staging_bytes), from_le32(io_queue->staging_key)};
	}
	text_copy(opened->notice, sizeof(opened->notice), message->notice);
}

static bool is_between(uint64_t value, uint64_t lowest, uint64_t highest)
{
	return value >= lowest && value <= highest;
}

static bool are_sane_queues(const struct opened_export *opened, const struct open_request *request)
{
	const struct queue_params *params = &opened->queue_params;

	return is_between(opened->queue_count, 1, request->queue_count) &&
	       is_between(opened->staging[0].bytes, WIRE_IO_BYTES_MAX, STAGING_BYTES_MAX) &&
	       is_between(params->message_bytes, wire_io_queue_params_min.message_bytes,
			  request->queue_params.message_bytes) &&
	       is_between(params->message_count, wire_io_queue_params_min.message_count,
			  request->queue_params.message_count) &&
	       params->message_bytes % KIB == 0 && params->message_count % 2 == 0;
}

static bool is_sane_encryption(const struct opened_export *opened,
			       const struct open_request *request, bool is_authenticated)
{
	if (!opened->is_encrypted)
		return request->encrypt != TOGGLE_ON;
	return is_authenticated;
}

static int opening_read_opened(const struct wire_opened *message, size_t size,
			       const struct open_request *request, bool is_authenticated,
			       struct opened_export *opened, struct error *error)
{
	uint32_t room = size >= sizeof(*message) ? WIRE_QUEUES_MAX : WIRE_BASE_QUEUES;

	if (from_le32(message->queue_count) > room)
		return wire_violation(error, "a grant of more queues than it describes");
	decode_opened(message, opened);
	opened->queue_params.transfer_count = request->queue_params.transfer_count;
	if (!wire_has_required_features(message->features) || !id_is_set(&opened->instance) ||
	    opened->size > INT64_MAX || from_le32(message->queue_depth) != request->queue_depth ||
	    !are_sane_queues(opened, request) ||
	    !is_sane_encryption(opened, request, is_authenticated))
		return wire_violation(error, "a grant that was not asked for, or could not work");
	return 0;
}

/*
 * A host name may have several addresses, and a connection takes the first that answers. Before a
 * session chooses its export, this asks the rest, so that no race chooses between two servers.
 */

struct address_probe;

/* Zeroed, it is one that has ended well. */
struct address_check {
	struct address_probe *probes;
	unsigned probe_count;
	struct found_export found;
	const struct destination *destination;
	struct wait_group asking;
	int result; /* a failure, if another address leads elsewhere */
	struct error error;
};

static inline bool address_check_has_ended(const struct address_check *check)
{
	return check->asking.count == 0;
}

/* Every start waits this long for an address that is silent, as one behind a firewall is. */
#define PROBE_TIMEOUT SECOND

struct address_probe {
	struct address_check *check;
	struct destination destination;
	struct ctrl_conn ctrl;
	bool has_ended;
};

static void on_probe_ready(void *context)
{
	struct address_probe *probe = context;

	ctrl_conn_send_name(&probe->ctrl, WIRE_LOOKUP, probe->check->found.name);
}

/* A failure is the only way to close a control connection, so an answer ends in one too. */
static int on_probe_received(void *context, enum wire_type type, const void *message, size_t size,
			     struct error *error)
{
	struct address_probe *probe = context;
	struct address_check *check = probe->check;
	const struct wire_export *export = message;

	if (type != WIRE_EXPORT)
		return 0;
	if (!id_equal(&export->instance, &check->found.instance))
		check->result = error_set_reason(
			&check->error, REASON_TARGETS_DIFFER,
			"this name leads to two servers, %s and %s, and each has an export '%s'; "
			"give "
			"the address of the one that you mean",
			address_of_socket(LINK_TCP, &check->destination->route.peer).host,
			probe->destination.address.host, check->found.name);
	return error_set(error, -ECANCELED, "it has answered");
}

static void on_probe_failed(void *context, int code, const struct error *error)
{
	struct address_probe *probe = context;

	probe->has_ended = true;
	ctrl_conn_end(&probe->ctrl, &probe->check->asking);
	wait_group_done(&probe->check->asking, probe->ctrl.msgs.main_loop);
}

/* For a connection that has found that export. Defers `ended` if it has had to ask. */
static void address_check_start(struct address_check *check, const struct ctrl_conn *ctrl,
				const struct found_export *found, struct task *ended)
{
	static const struct ctrl_conn_events events = {on_probe_ready, on_probe_received,
						       on_probe_failed};
	const struct destination *destination = ctrl->destination;
	unsigned count = ctrl->resolved.count - ctrl->tried_count;

	if (count == 0)
		return;
	*check = (struct address_check){
		.probes = allocate(count * sizeof(*check->probes)),
		.probe_count = count,
		.found = *found,
		.destination = destination,
		.asking = {ended, count},
	};
	for (unsigned i = 0; i < count; i++) {
		struct address_probe *probe = &check->probes[i];

		probe->check = check;
		probe->destination = (struct destination){
			.address =
				address_of_socket(destination->address.kind,
						  &ctrl->resolved.sockets[ctrl->tried_count + i]),
			.transport = destination->transport,
			.keyring = destination->keyring,
			.route = {.source = destination->route.source,
				  .tos = destination->route.tos},
		};
		ctrl_conn_start(&probe->ctrl, ctrl->msgs.main_loop, &probe->destination,
				PROBE_TIMEOUT, &events, probe);
	}
}

static void address_check_cancel(struct address_check *check)
{
	struct error error;
	int code = error_set(&error, -ECANCELED, "its answer is no longer needed");

	for (unsigned i = 0; i < check->probe_count; i++)
		if (!check->probes[i].has_ended)
			ctrl_conn_fail(&check->probes[i].ctrl, code, &error);
}

/* Once it has ended. */
static void address_check_destroy(struct address_check *check)
{
	free(check->probes);
}

/* The connection. */

/* With room for iwpmd, which can hold each connect back for 10 s. */
#define JOIN_TIMEOUT (15 * SECOND)

enum conn_state {            /* what it waits for */
	CONN_CONNECTING,     /* the control connection */
	CONN_LOOKING_UP,     /* EXPORT */
	CONN_COMPARING,      /* the answers of the name's other addresses */
	CONN_FOUND,          /* the session to open it */
	CONN_OPENING,        /* OPENED */
	CONN_REGISTERING,    /* the queues' pools to be registered */
	CONN_JOINING,        /* a link for each queue */
	CONN_ADDING_BUFFERS, /* the caller's buffers to be registered */
	CONN_CHECKING,       /* the samples to be read */
	CONN_DOUBTING,       /* a PONG, after any news of a writer that would explain them */
	CONN_UP,
	CONN_DETACHING,     /* its I/O queues to leave their links */
	CONN_DESTROYING,    /* those links to be destroyed */
	CONN_DEREGISTERING, /* its regions to be deregistered */
	CONN_HANGING_UP,    /* the control link to be destroyed */
	CONN_CLOSED,        /* its release */
};

static const unsigned may_follow[] = {
	[CONN_CONNECTING] = BIT(CONN_LOOKING_UP) | BIT(CONN_DETACHING),
	[CONN_LOOKING_UP] = BIT(CONN_COMPARING) | BIT(CONN_DETACHING),
	[CONN_COMPARING] = BIT(CONN_FOUND) | BIT(CONN_DETACHING),
	[CONN_FOUND] = BIT(CONN_OPENING) | BIT(CONN_DETACHING),
	[CONN_OPENING] = BIT(CONN_REGISTERING) | BIT(CONN_DETACHING),
	[CONN_REGISTERING] = BIT(CONN_JOINING) | BIT(CONN_DETACHING),
	[CONN_JOINING] = BIT(CONN_ADDING_BUFFERS) | BIT(CONN_DETACHING),
	[CONN_ADDING_BUFFERS] = BIT(CONN_CHECKING) | BIT(CONN_UP) | BIT(CONN_DETACHING),
	[CONN_CHECKING] = BIT(CONN_DOUBTING) | BIT(CONN_UP) | BIT(CONN_DETACHING),
	[CONN_DOUBTING] = BIT(CONN_UP) | BIT(CONN_DETACHING),
	[CONN_UP] = BIT(CONN_DETACHING),
	[CONN_DETACHING] = BIT(CONN_DESTROYING),
	[CONN_DESTROYING] = BIT(CONN_DEREGISTERING),
	[CONN_DEREGISTERING] = BIT(CONN_HANGING_UP),
	[CONN_HANGING_UP] = BIT(CONN_CLOSED),
	[CONN_CLOSED] = 0,
};

struct client_conn {
	struct client_conn_setup setup;
	enum conn_state state;
	struct ctrl_conn ctrl;
	struct found_export found;
	struct address_check addresses;
	struct open_request request;
	struct opened_export opened; /* with no queues until the session has accepted it */
	uint64_t first_writer_mark;
	struct sample_check check;
	bool was_up, awaits_closed;

	struct link_mr *pool_mrs[WIRE_QUEUES_MAX];
	struct link *links[WIRE_QUEUES_MAX];
	struct client_io_queue *io_queues[WIRE_QUEUES_MAX];
	unsigned joined_count, attached_count;
	struct timer join_deadline;
	struct conn_buffers buffers;
	struct client_grants grants;
	unsigned draining_count; /* of I/O queues that a recall waits for */

	struct blocking_call call;
	struct wait_group destroying;
	struct task advance;
};

static void enter(struct client_conn *conn, enum conn_state state)
{
	assert(may_follow[conn->state] & BIT(state));
	conn->state = state;
	timer_stop(&conn->join_deadline);
	if (state == CONN_JOINING)
		timer_start(&conn->join_deadline, conn->setup.main_loop, JOIN_TIMEOUT);
}

static bool is_closing(const struct client_conn *conn)
{
	return conn->state >= CONN_DETACHING;
}

static void advance_soon(struct client_conn *conn)
{
	loop_defer(conn->setup.main_loop, &conn->advance);
}

static struct link_pd *pd_of(const struct client_conn *conn)
{
	return conn->ctrl.msgs.link->pd;
}

/* Every failure goes through the control connection, which reports the first. */
static void fail(void *context, int code, const struct error *error)
{
	struct client_conn *conn = context;

	ctrl_conn_fail(&conn->ctrl, code, error);
}

/* I/O queues. */

static void on_io_queue_broken(void *context, int code, const struct error *error)
{
	struct client_conn *conn = context;

	if (error->class == ERROR_LOST)
		conn->setup.events->writes_lost(conn->setup.context, code, error);
	else
		fail(conn, code, error);
}

static void on_io_queue_drained(void *context)
{
	struct client_conn *conn = context;

	if (--conn->draining_count == 0 && !is_closing(conn))
		client_grants_report(&conn->grants, true);
}

static void on_io_queue_detached(void *context)
{
	struct client_conn *conn = context;

	conn->attached_count--;
	advance_soon(conn);
}

static void come_up(struct client_conn *conn)
{
	for (unsigned i = 0; i < conn->attached_count; i++)
		client_io_queue_join(conn->io_queues[i]);
	enter(conn, CONN_UP);
	conn->was_up = true;
	conn->setup.events->up(conn->setup.context, conn->setup.path);
}

static void end_check(struct client_conn *conn)
{
	struct error error;
	int err = conn->setup.events->checked(conn->setup.context, &conn->check, &error);

	if (is_closing(conn))
		return;
	if (err < 0)
		fail(conn, err, &error);
	else
		come_up(conn);
}

static void on_io_queue_checked(void *context)
{
	struct client_conn *conn = context;

	if (is_closing(conn))
		return;
	if (conn->check.different_count == 0) {
		end_check(conn);
		return;
	}
	enter(conn, CONN_DOUBTING);
	ctrl_conn_ping(&conn->ctrl, 0);
}

static void attach_io_queues(struct client_conn *conn)
{
	static const struct client_io_queue_events events = {
		on_io_queue_broken, on_io_queue_drained, on_io_queue_checked, on_io_queue_detached};
	bool needs_check = conn->setup.events->plan_check(conn->setup.context, &conn->check);
	unsigned count = conn->opened.queue_count;
	struct client_io_queue_setup setup = {
		.path = conn->setup.path,
		.grants = &conn->grants,
		.buffers = *conn_buffers_attach(&conn->buffers, conn->io_queues, count),
		.events = &events,
		.context = conn,
	};

	for (unsigned i = 0; i < count; i++) {
		setup.queue = &conn->setup.queues[i];
		setup.link = conn->links[i];
		setup.pool_mr = conn->pool_mrs[i];
		setup.staging = conn->opened.staging[i];
		setup.check = needs_check && i == 0 ? &conn->check : NULL;
		conn->io_queues[i] = client_io_queue_attach(&setup);
		conn->grants.usages[conn->grants.usage_count++] = &conn->io_queues[i]->usage;
	}
	conn->attached_count = count;
	if (needs_check)
		enter(conn, CONN_CHECKING);
	else
		come_up(conn);
}

/* Registering and joining. */

static bool may_get_grants(const struct opened_export *opened)
{
	return (opened->features & WIRE_FEATURE_GRANTS) && !opened->is_encrypted;
}

static unsigned mr_uses(const struct opened_export *opened)
{
	return LINK_USE_SOURCE | LINK_USE_PEER_WRITES |
	       (may_get_grants(opened) ? LINK_USE_DESTINATION : 0);
}

static void begin_adding_buffers(struct client_conn *conn)
{
	enter(conn, CONN_ADDING_BUFFERS);
	conn_buffers_init(&conn->buffers, conn->setup.main_loop,
			  conn->opened.is_encrypted ? NULL : pd_of(conn), mr_uses(&conn->opened),
			  &conn->advance);
	advance_soon(conn);
}

static int encrypt_links(struct client_conn *conn, struct error *error)
{
	int err = 0;

	for (unsigned i = 0; i < conn->opened.queue_count && err == 0; i++)
		err = ctrl_msg_encrypt_io_queue(&conn->ctrl.msgs, i, &conn->links[i], NULL, 0,
						error);
	return err;
}

static void on_joined(void *context)
{
	struct client_conn *conn = context;
	struct error error;

	if (conn->state != CONN_JOINING || ++conn->joined_count < conn->opened.queue_count)
		return;

	int err = conn->opened.is_encrypted ? encrypt_links(conn, &error) : 0;

	if (err < 0)
		fail(conn, err, &error);
	else
		begin_adding_buffers(conn);
}

static void on_join_deadline(struct timer *timer)
{
	struct error error;
	int code = error_set_reason(&error, REASON_NO_ANSWER,
				    "the queues did not connect within %s; check the server's log",
				    duration_text(JOIN_TIMEOUT).text);

	fail(container_of(timer, struct client_conn, join_deadline), code, &error);
}

static int join(struct client_conn *conn, struct error *error)
{
	static const struct link_owner owner = {on_joined, fail};
	const struct destination *destination = conn->setup.destination;
	struct link_setup setup = {conn->opened.queue_params, pd_of(conn), &owner, conn};
	int err = 0;

	enter(conn, CONN_JOINING);
	for (unsigned i = 0; i < conn->opened.queue_count && err == 0; i++) {
		struct wire_private_data private_data = {.magic = to_le32(WIRE_MAGIC),
							 .token = conn->opened.tokens[i]};

		err = destination->transport->connect(conn->setup.main_loop, &destination->route,
						      (const uint8_t *)&private_data, &setup,
						      &conn->links[i], error);
	}
	return err;
}

static int register_work(struct blocking_call *call, struct error *error)
{
	struct client_conn *conn = container_of(call, struct client_conn, call);
	const struct opened_export *opened = &conn->opened;
	struct link_pd *pd = pd_of(conn);
	int err = 0;

	for (unsigned i = 0; i < opened->queue_count && err == 0 && !opened->is_encrypted; i++) {
		const struct queue *queue = &conn->setup.queues[i];

		err = pd->reg_mr(pd, queue->pool, queue->pool_bytes + QUEUE_SCRATCH_BYTES,
				 mr_uses(opened), &conn->pool_mrs[i], error);
	}
	return err;
}

static void register_done(struct blocking_call *call, int result, const struct error *cause)
{
	struct client_conn *conn = container_of(call, struct client_conn, call);
	struct error error = *cause;

	if (is_closing(conn)) {
		advance_soon(conn);
		return;
	}
	if (result == 0)
		result = join(conn, &error);
	if (result < 0)
		fail(conn, result, &error);
}

/* Closing. */

static int deregister_work(struct blocking_call *call, struct error *error)
{
	struct client_conn *conn = container_of(call, struct client_conn, call);

	conn_buffers_deregister(&conn->buffers);
	for (unsigned i = 0; i < conn->opened.queue_count; i++)
		if (conn->pool_mrs[i] != NULL)
			pd_of(conn)->dereg_mr(pd_of(conn), conn->pool_mrs[i]);
	return 0;
}

static void deregister_done(struct blocking_call *call, int result, const struct error *error)
{
	advance_soon(container_of(call, struct client_conn, call));
}

static bool is_done_with(const struct client_conn *conn, enum conn_state state)
{
	return conn->state == state && !conn->call.is_running && conn->attached_count == 0 &&
	       conn->destroying.count == 0 && conn_buffers_is_idle(&conn->buffers) &&
	       address_check_has_ended(&conn->addresses);
}

static void advance_closing(struct client_conn *conn)
{
	if (is_done_with(conn, CONN_DETACHING)) {
		enter(conn, CONN_DESTROYING);
		for (unsigned i = 0; i < conn->opened.queue_count; i++)
			link_destroy(conn->links[i], &conn->destroying);
	}
	if (is_done_with(conn, CONN_DESTROYING)) {
		enter(conn, CONN_DEREGISTERING);
		for (unsigned i = 0; i < WIRE_QUEUES_MAX && conn->io_queues[i] != NULL; i++)
			client_io_queue_forget_link(conn->io_queues[i]);
		if (client_conn_was_opened(conn))
			blocking_call_start(&conn->call, conn->setup.main_loop, deregister_work,
					    deregister_done);
	}
	if (is_done_with(conn, CONN_DEREGISTERING)) {
		enter(conn, CONN_HANGING_UP);
		ctrl_conn_end(&conn->ctrl, &conn->destroying);
	}
	if (is_done_with(conn, CONN_HANGING_UP)) {
		enter(conn, CONN_CLOSED);
		conn->setup.events->closed(conn->setup.context, conn->setup.path);
	}
}

static void report_found(struct client_conn *conn)
{
	struct error error = conn->addresses.error;
	int err = conn->addresses.result;

	if (err == 0)
		err = conn->setup.events->found(conn->setup.context, conn->setup.path, &conn->found,
						&error);
	if (err < 0)
		fail(conn, err, &error);
	else if (!is_closing(conn))
		enter(conn, CONN_FOUND);
}

/* Runs whenever something that the present state waits for may be done. */
static void advance(struct task *task)
{
	struct client_conn *conn = container_of(task, struct client_conn, advance);

	if (is_closing(conn)) {
		advance_closing(conn);
		return;
	}
	if (conn->state == CONN_COMPARING) {
		report_found(conn);
		return;
	}
	conn_buffers_update(&conn->buffers, conn->setup.buffers);
	if (!conn_buffers_match(&conn->buffers, conn->setup.buffers))
		return;
	if (conn->state == CONN_ADDING_BUFFERS)
		attach_io_queues(conn);
	else
		conn->setup.events->buffers_updated(conn->setup.context);
}

void client_conn_close(struct client_conn *conn)
{
	if (is_closing(conn))
		return;
	if (conn->state == CONN_UP) {
		client_conn_report_usage(conn);
		ctrl_msg_flush(&conn->ctrl.msgs);
	}
	enter(conn, CONN_DETACHING);
	address_check_cancel(&conn->addresses);
	conn_buffers_stop(&conn->buffers);
	for (unsigned i = 0; i < conn->attached_count; i++)
		client_io_queue_detach(conn->io_queues[i]);
	advance_soon(conn);
}

void client_conn_release(struct client_conn *conn)
{
	assert(conn->state == CONN_CLOSED);
	for (unsigned i = 0; i < WIRE_QUEUES_MAX && conn->io_queues[i] != NULL; i++)
		client_io_queue_release(conn->io_queues[i]);
	address_check_destroy(&conn->addresses);
	client_grants_destroy(&conn->grants);
	task_cancel(&conn->advance);
	free(conn);
}

/* The control connection. */

static int on_export(struct client_conn *conn, const void *message, struct error *error)
{
	int err = opening_read_export(message, &conn->found, error);

	if (err < 0)
		return err;
	enter(conn, CONN_COMPARING);
	if (conn->setup.events->is_choosing(conn->setup.context))
		address_check_start(&conn->addresses, &conn->ctrl, &conn->found, &conn->advance);
	if (address_check_has_ended(&conn->addresses))
		report_found(conn);
	return 0;
}

static int on_opened(struct client_conn *conn, const void *message, size_t size,
		     struct error *error)
{
	bool is_authenticated = conn->setup.destination->keyring != NULL;
	struct opened_export opened;
	int err = opening_read_opened(message, size, &conn->request, is_authenticated, &opened,
				      error);

	opened.writer_mark = conn->first_writer_mark;
	if (err == 0)
		err = conn->setup.events->opened(conn->setup.context, &conn->request, &opened,
						 error);
	if (err < 0 || is_closing(conn))
		return err;
	conn->opened = opened;
	enter(conn, CONN_REGISTERING);
	blocking_call_start(&conn->call, conn->setup.main_loop, register_work, register_done);
	return 0;
}

static void on_checkpoint(struct client_conn *conn, const struct wire_checkpoint_message *message)
{
	struct checkpoint checkpoint = checkpoint_from_wire(&message->checkpoint);

	conn->setup.events->checkpoint(conn->setup.context, &checkpoint);
}

static int on_grants(struct client_conn *conn, const void *message, size_t size,
		     struct error *error)
{
	bool recalls;
	int err = client_grants_update(&conn->grants, message, size, &recalls, error);

	if (err < 0)
		return err;
	conn->draining_count = recalls ? conn->attached_count : 0;
	for (unsigned i = 0; i < conn->draining_count; i++)
		client_io_queue_drain_direct(conn->io_queues[i]);
	if (conn->draining_count == 0)
		client_grants_report(&conn->grants, true);
	return 0;
}

static void on_pong(struct client_conn *conn, uint64_t export_size)
{
	if (conn->state == CONN_DOUBTING && !client_conn_awaits_pong(conn))
		end_check(conn);
	if (conn->state != CONN_UP)
		return;
	client_conn_report_usage(conn);
	conn->setup.events->pong(conn->setup.context, export_size);
}

static int on_received(void *context, enum wire_type type, const void *message, size_t size,
		       struct error *error)
{
	struct client_conn *conn = context;
	const struct client_conn_events *events = conn->setup.events;
	const struct wire_number *number = message;

	if (is_closing(conn))
		return 0;
	if (type == WIRE_EXPORT && conn->state == CONN_LOOKING_UP)
		return on_export(conn, message, error);
	if (type == WIRE_OPENED && conn->state == CONN_OPENING)
		return on_opened(conn, message, size, error);
	if (type == WIRE_GRANTS && may_get_grants(&conn->opened))
		return on_grants(conn, message, size, error);
	if (type == WIRE_PONG)
		on_pong(conn, from_le64(number->value));
	else if (type == WIRE_CHECKPOINT && client_conn_was_opened(conn))
		on_checkpoint(conn, message);
	else if (type == WIRE_WRITERS && conn->state == CONN_OPENING)
		conn->first_writer_mark = from_le64(number->value);
	else if (type == WIRE_WRITERS && client_conn_was_opened(conn))
		events->writer_mark(conn->setup.context, from_le64(number->value));
	else if (type == WIRE_FENCED && conn->state == CONN_UP)
		events->fenced(conn->setup.context, from_le64(number->value));
	else if (type == WIRE_CLOSED && conn->awaits_closed)
		events->lease_freed(conn->setup.context);
	else
		return wire_violation(error, "a message out of turn");
	return 0;
}

static void on_ready(void *context)
{
	struct client_conn *conn = context;

	if (is_closing(conn))
		return;
	enter(conn, CONN_LOOKING_UP);
	ctrl_conn_send_name(&conn->ctrl, WIRE_LOOKUP, conn->setup.export_name);
}

static void on_failed(void *context, int code, const struct error *error)
{
	struct client_conn *conn = context;

	if (is_closing(conn))
		return;
	client_conn_close(conn);
	conn->setup.events->failed(conn->setup.context, conn->setup.path, code, error);
}

struct client_conn *client_conn_start(const struct client_conn_setup *setup,
				      uint64_t connect_timeout)
{
	static const struct ctrl_conn_events events = {on_ready, on_received, on_failed};
	struct client_conn *conn = allocate(sizeof(*conn));

	conn->setup = *setup;
	conn->join_deadline.expired = on_join_deadline;
	conn->advance.run = advance;
	conn->grants.msgs = &conn->ctrl.msgs;
	conn->destroying.task = &conn->advance;
	ctrl_conn_start(&conn->ctrl, setup->main_loop, setup->destination, connect_timeout, &events,
			conn);
	return conn;
}

/* Orders and questions from the session. */

bool client_conn_awaits_open(const struct client_conn *conn)
{
	return conn->state == CONN_FOUND;
}

void client_conn_open(struct client_conn *conn, const struct open_request *request)
{
	struct wire_open message = opening_write_open(request);

	conn->request = *request;
	enter(conn, CONN_OPENING);
	ctrl_msg_send(&conn->ctrl.msgs, &message, sizeof(message));
}

void client_conn_set_heartbeat(struct client_conn *conn, struct heartbeat heartbeat)
{
	conn->ctrl.heartbeat = heartbeat;
}

void client_conn_ask_for_fence(struct client_conn *conn, uint64_t generation)
{
	ctrl_msg_send_number(&conn->ctrl.msgs, WIRE_FENCE, generation);
}

void client_conn_report_usage(struct client_conn *conn)
{
	client_grants_report(&conn->grants, false);
}

void client_conn_free_lease(struct client_conn *conn)
{
	struct wire_header message = wire_header(WIRE_CLOSE, 0);

	conn->awaits_closed = true;
	ctrl_msg_send(&conn->ctrl.msgs, &message, sizeof(message));
}

void client_conn_announce_restart(struct client_conn *conn)
{
	client_conn_report_usage(conn);
	ctrl_conn_ping(&conn->ctrl, WIRE_PING_RESTARTING);
}

bool client_conn_awaits_pong(const struct client_conn *conn)
{
	return conn->ctrl.unanswered_pings > 0;
}

struct client_conn_info client_conn_info(const struct client_conn *conn)
{
	const struct opened_export *opened = &conn->opened;
	const struct client_grants *grants = &conn->grants;
	bool is_offered = grants->part_shift != 0 && grants->why_staged[0] == '\0';

	return (struct client_conn_info){
		.data_path = wire_data_path_name(is_offered,
						 grants->is_writable || !conn->request.is_writer),
		.why_staged = grants->why_staged,
		.is_encrypted = opened->is_encrypted,
		.queue_count = opened->queue_count,
		.link = &conn->ctrl.msgs.link->info,
		.notice = opened->notice,
	};
}

int client_conn_update_buffers(struct client_conn *conn, struct error *error)
{
	conn_buffers_update(&conn->buffers, conn->setup.buffers);
	if (conn->state >= CONN_HANGING_UP)
		return 0;
	if (!conn_buffers_match(&conn->buffers, conn->setup.buffers))
		return -EINPROGRESS;
	return conn_buffers_result(&conn->buffers, error);
}

uint64_t client_conn_connect_time(const struct client_conn *conn)
{
	return conn->ctrl.connect_time;
}

uint64_t client_conn_generation(const struct client_conn *conn)
{
	return conn->request.generation;
}

bool client_conn_was_opened(const struct client_conn *conn)
{
	return conn->opened.queue_count > 0;
}

bool client_conn_was_up(const struct client_conn *conn)
{
	return conn->was_up;
}
