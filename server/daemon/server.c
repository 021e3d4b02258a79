#include "server/daemon/server.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "server/export/export.h"

/* LIST and LOOKUP: which exports a client may see, and what it is told of them. */

static bool is_visible(const struct export *export, const struct conn *conn)
{
	return export_is_serving(export) && export_access_grade(export, conn) != ACCESS_NONE;
}

/* For an export that may not be served now. */
static bool may_name(const struct export_entry *entry, const struct conn *conn)
{
	if (entry->export != NULL)
		return is_visible(entry->export, conn);
	return access_grade(&entry->settings->access, conn->identity, &conn->info.peer) !=
	       ACCESS_NONE;
}

/* The first export after `name`, in byte order, that this client may open. */
static const struct export *next_visible(const struct list *table, const struct conn *conn,
					 const char *name)
{
	const struct export *next = NULL;

	export_table_for_each(export, table)
		if (strcmp(export_name(export), name) > 0 &&
		    (next == NULL || strcmp(export_name(export), export_name(next)) < 0) &&
		    is_visible(export, conn))
			next = export;
	return next;
}

static uint32_t export_flags(const struct export *export, const struct conn *conn)
{
	const struct backend *backend = export_backend(export);
	bool may_write = export_access_grade(export, conn) == ACCESS_WRITE;
	bool reads_one_sided = pins_are_offered(export_info(export)->view.pins);
	bool writes_one_sided = reads_one_sided && may_write && backend->pinning.is_writable;

	return WIRE_EXPORT_COMPLETE | (may_write ? 0 : WIRE_EXPORT_READ_ONLY) |
	       (backend->is_rotational ? WIRE_EXPORT_ROTATIONAL : 0) |
	       (backend->is_volatile ? WIRE_EXPORT_VOLATILE : 0) |
	       (reads_one_sided ? WIRE_EXPORT_ONE_SIDED_READS : 0) |
	       (writes_one_sided ? WIRE_EXPORT_ONE_SIDED_WRITES : 0);
}

static struct wire_export export_message(const struct export *export, const struct conn *conn)
{
	const struct backend *backend = export_backend(export);
	struct wire_export message = {
		.header = wire_header(WIRE_EXPORT, export_flags(export, conn)),
		.id_copy = backend->id,
		.size = to_le64(atomic_load(&backend->size)),
		.block_bytes = to_le32(backend->block_bytes),
		.instance = export_info(export)->view.instance,
		.limits = wire_limits_of(&backend->limits),
		.id = backend->id,
	};

	text_copy(message.name, sizeof(message.name), export_name(export));
	return message;
}

/* NULL ends a list. */
static void describe(struct conn *conn, const struct export *export)
{
	struct wire_export message = {.header = wire_header(WIRE_EXPORT, 0)};

	if (export != NULL)
		message = export_message(export, conn);
	conn_send(conn, &message, sizeof(message));
}

/* Describes the first export after that name, or ends the list. */
static void lookup_list(const struct list *table, struct conn *conn, const char *after)
{
	describe(conn, next_visible(table, conn, after));
}

/* The exports that a client may name, whether or not they are served yet. */
struct choices {
	unsigned count;
	char names[384]; /* as many as fit */
	size_t length;
	bool is_cut;
};

static void add_choice(struct choices *choices, const char *name)
{
	size_t room = sizeof(choices->names) - choices->length;
	const char *comma = choices->count++ > 0 ? ", " : "";

	if (choices->is_cut)
		return;
	choices->is_cut = strlen(comma) + strlen(name) + sizeof(", ...") > room;
	text_format(choices->names + choices->length, room, "%s%s", comma,
		    choices->is_cut ? "..." : name);
	choices->length = strlen(choices->names);
}

static struct choices list_choices(const struct list *table, const struct conn *conn)
{
	struct choices choices = {0};

	export_entry_for_each(entry, table)
		if (may_name(entry, conn))
			add_choice(&choices, entry->settings->name);
	return choices;
}

/* A client cannot tell an export that is denied to it from one that does not exist. */
static int refuse_lookup(const struct list *table, const struct conn *conn, const char *name,
			 struct error *error)
{
	const struct export_entry *entry = export_entry_find(table, name);
	struct choices choices = list_choices(table, conn);

	if (choices.count == 0)
		return error_set_reason(
			error, REASON_NO_SUCH_EXPORT,
			"the server has no export that this client may open; check its "
			"exports and --allow rules");
	if (name[0] == '\0' && choices.count > 1)
		return error_set_reason(
			error, REASON_EXPORT_UNNAMED,
			"the server has several exports; name one as ADDRESS/EXPORT: %s",
			choices.names);
	if (name[0] == '\0' || (entry != NULL && may_name(entry, conn)))
		return error_set_reason(
			error, REASON_SOURCE_MISSING,
			"the server cannot open the source of '%s' yet; see the server's "
			"status",
			name[0] != '\0' ? name : choices.names);
	return error_set_reason(
		error, REASON_NO_SUCH_EXPORT,
		"the server has no export '%s' that this client may open; check its --allow "
		"rules, or choose from: %s",
		name, choices.names);
}

/* The operator, unlike the client, is told that it was the rules. */
static void log_denial(const struct list *table, const struct conn *conn, const char *name)
{
	const struct export *export = export_table_find(table, name);

	if (export != NULL && export_access_grade(export, conn) == ACCESS_NONE)
		log_limited(LOG_LEVEL_WARNING,
			    "%s: the --allow rules deny %s; add a rule if it should have access",
			    name, conn->name);
}

static const struct export *find_visible(const struct list *table, const struct conn *conn,
					 const char *name)
{
	/* An unavailable export counts as a choice, since it may be the one that is meant. */
	if (name[0] == '\0')
		return list_choices(table, conn).count == 1 ? next_visible(table, conn, "") : NULL;

	const struct export *export = export_table_find(table, name);

	return export != NULL && is_visible(export, conn) ? export : NULL;
}

/* Describes the export, and sets `found`. An empty name means the only one. */
static int lookup_export(const struct list *table, struct conn *conn, const char *name,
			 const struct export **found, struct error *error)
{
	*found = find_visible(table, conn, name);
	if (*found == NULL) {
		log_denial(table, conn, name);
		return refuse_lookup(table, conn, name, error);
	}
	describe(conn, *found);
	return 0;
}

/* Pending connections: control links that have not opened an export. It bounds their number. */

static void pending_destroy(struct pending_conn *pending)
{
	list_remove(&pending->node);
	server_env_release(pending->negotiator->env);
	free(pending);
}

/* Events of a pending connection. */

static int on_lookup(struct pending_conn *pending, const struct wire_name *lookup,
		     struct error *error)
{
	const struct export *export;
	int err = lookup_export(pending->negotiator->exports, pending->conn, lookup->name, &export,
				error);

	if (err < 0)
		return err;
	text_copy(pending->chosen_name, sizeof(pending->chosen_name), export_name(export));
	pending->chosen_instance = export_info(export)->view.instance;
	return 0;
}

static int on_open(struct pending_conn *pending, const struct wire_open *open, size_t size,
		   struct error *error)
{
	struct export *export =
		export_table_find(pending->negotiator->exports, pending->chosen_name);

	if (export == NULL ||
	    !id_equal(&export_info(export)->view.instance, &pending->chosen_instance))
		return error_set_reason(error, REASON_EXPORT_CLOSING,
					"the export has just been closed; look it up again");

	int err = export_admit(export, pending->conn, open, size, error);

	if (err == 0)
		pending_destroy(pending);
	return err;
}

static int on_received(struct conn *conn, enum wire_type type, const void *message, size_t size,
		       struct error *error)
{
	struct pending_conn *pending = conn->owner;
	const struct wire_name *name = message;

	if (type == WIRE_OPEN)
		return on_open(pending, message, size, error);
	if (type == WIRE_LOOKUP)
		return on_lookup(pending, name, error);
	if (type == WIRE_LIST)
		lookup_list(pending->negotiator->exports, conn, name->name);
	if (type == WIRE_PING)
		conn_send_number(conn, WIRE_PONG, 0);
	return 0;
}

/* A client that has only listed the exports simply hangs up. */
static void on_lost(struct conn *conn, bool is_hangup, const struct error *error)
{
	if (!conn->is_authenticated || !is_hangup)
		log_limited(LOG_LEVEL_WARNING, "dropped %s: %s", conn->name, error->text);
}

static void on_closed(struct conn *conn)
{
	pending_destroy(conn->owner);
}

/* Limits. */

static bool is_same_host(const struct pending_conn *pending, const struct link_info *info)
{
	return socket_same_host(&pending->conn->info.peer, &info->peer);
}

static int check_pending_limit(const struct negotiator *negotiator, const struct link *link,
			       struct error *error)
{
	unsigned count = 0, count_of_host = 0;

	negotiator_for_each(pending, negotiator) {
		count++;
		count_of_host += is_same_host(pending, &link->info);
	}

	bool is_host_full = count_of_host >= PENDING_CONNS_OF_HOST_MAX;

	if (count < PENDING_CONNS_MAX && !is_host_full)
		return 0;
	return error_set_reason(
		error, REASON_SERVER_BUSY,
		"the server is at its limit of %u unfinished handshakes%s; try again shortly",
		is_host_full ? count_of_host : count, is_host_full ? " from one host" : "");
}

/* Peers that have not authenticated. Those that pin memory and those that do not count apart. */
static bool is_unauthenticated(const struct pending_conn *pending, bool pins_memory)
{
	return !pending->conn->is_authenticated && pending->pins_memory == pins_memory;
}

static bool is_open_unauthenticated(const struct pending_conn *pending, bool pins_memory)
{
	return is_unauthenticated(pending, pins_memory) && pending->conn->state < CONN_DRAINING;
}

/* With this choice, a host that floods the server displaces only its own connections. */
static struct conn *oldest_of_busiest_host(const struct negotiator *negotiator, bool pins_memory)
{
	struct conn *oldest = NULL;
	unsigned most = 0;

	negotiator_for_each(pending, negotiator) {
		unsigned count = 0;

		if (!is_open_unauthenticated(pending, pins_memory))
			continue;
		negotiator_for_each(other, negotiator)
			count += is_open_unauthenticated(other, pins_memory) &&
				 is_same_host(other, &pending->conn->info);
		if (count > most) {
			most = count;
			oldest = pending->conn;
		}
	}
	return oldest;
}

/*
 * Unauthenticated peers get a limited share of the memory. At the limit an old one is dropped,
 * since refusing the new one would let them lock clients out. The dropped ones take a while to
 * close, and only when they fill a second such share is the new one refused.
 */
static int make_room(struct negotiator *negotiator, bool pins_memory, struct error *error)
{
	unsigned limit = mem_quota_unauthenticated_limit(&negotiator->env->mem_quota, pins_memory);
	unsigned count = 0, open_count = 0;

	negotiator_for_each(pending, negotiator) {
		count += is_unauthenticated(pending, pins_memory);
		open_count += is_open_unauthenticated(pending, pins_memory);
	}
	if (open_count < limit && count < 2 * limit)
		return 0;

	int code = error_set_reason(
		error, REASON_SERVER_BUSY,
		"the server has memory for %u unfinished handshakes; try again, or "
		"raise its memlock limit or --max-buffers",
		limit);

	if (count >= 2 * limit)
		return code;
	conn_lose(oldest_of_busiest_host(negotiator, pins_memory), error);
	return 0;
}

/* Takes a new control link, unless it fails. */
static int negotiator_accept(struct negotiator *negotiator, struct link *link, bool pins_memory,
			     struct error *error)
{
	static const struct conn_events events = {
		.received = on_received, .lost = on_lost, .closed = on_closed};
	int err = check_pending_limit(negotiator, link, error);

	if (err == 0)
		err = make_room(negotiator, pins_memory, error);
	if (err < 0)
		return err;

	struct pending_conn *pending = allocate(sizeof(*pending));

	pending->negotiator = negotiator;
	pending->pins_memory = pins_memory;
	list_append(&negotiator->pending, &pending->node);
	server_env_hold(negotiator->env);
	err = conn_create(negotiator->env, link, pins_memory, &events, pending, &pending->conn,
			  error);
	if (err < 0)
		pending_destroy(pending);
	else
		conn_accept(pending->conn);
	return err;
}

static int explain_stop(struct error *error)
{
	return error_set_reason(error, REASON_SERVER_STOPPING,
				"the server is stopping; try again later");
}

/* New links. */

/* On success, somebody else has taken the link. */
static int route_request(struct server_listener *listener, struct link *link,
			 const struct wire_private_data *private_data, struct error *error)
{
	struct server *server = listener->server;

	if (from_le32(private_data->magic) != WIRE_MAGIC)
		return error_set(error, -EPROTO, "this port speaks rdma-nbd; use rdma-nbd-client");
	if (server_is_stopping(server))
		return explain_stop(error);
	if (!id_is_set(&private_data->token))
		return negotiator_accept(&server->negotiator, link,
					 listener->transport->pins_memory, error);
	if (conn_queues_join(&server->env, link, &private_data->token))
		return 0;
	return error_set_reason(error, REASON_NOT_ALLOWED,
				"the join token is unknown or used; connect afresh");
}

static void on_request(void *context, struct link *link,
		       const uint8_t bytes[LINK_PRIVATE_DATA_BYTES])
{
	struct server_listener *listener = context;
	struct wire_private_data private_data;
	struct error error;

	memcpy(&private_data, bytes, sizeof(private_data));
	if (route_request(listener, link, &private_data, &error) == 0)
		return;

	struct address address = address_of_socket(link->info.kind, &link->info.peer);

	log_limited(LOG_LEVEL_WARNING, "refused %s: %s", address.host, error.text);
	link_reject(link, error.text);
	link_destroy(link, &listener->server->destroying);
}

int server_listen(struct server *server, const struct transport *transport,
		  const struct sockaddr_storage *socket, struct error *error)
{
	assert(server->listener_count < SERVER_LISTENERS_MAX);

	struct server_listener *slot = &server->listeners[server->listener_count];

	*slot = (struct server_listener){.server = server, .transport = transport};

	int err = transport->listen(server->env.world.main_loop, socket, on_request, slot,
				    &slot->listener, error);

	if (err == 0)
		server->listener_count++;
	return err;
}

/* New keys and rules. */

static void recheck_key(struct conn *conn, const struct keyring *before,
			const struct keyring *after)
{
	struct error error;
	int err = 0;

	if (after == before)
		return;
	/* A handshake that is under way refers to the old keyring. */
	if (conn->state == CONN_AUTHENTICATING)
		err = error_set_reason(&error, REASON_KEYS_RELOADED,
				       "the server has reloaded its keys; try again");
	else if (conn->is_authenticated && after != NULL &&
		 !keyring_has_key(after, handshake_key(conn->msgs.handshake)))
		err = error_set_reason(&error, REASON_KEY_REJECTED,
				       "the server no longer accepts this key; " KEY_ADVICE);
	if (err < 0)
		conn_dismiss(conn, &error);
}

static void recheck_access(struct conn *conn, const struct export *export, bool is_writer)
{
	struct error error;

	if (export_access_grade(export, conn) >= access_needed(is_writer))
		return;
	error_set_reason(
		&error, REASON_NOT_ALLOWED,
		"this client may no longer %s '%s'; check the server's read-only and allow",
		is_writer ? "write to" : "open", export_name(export));
	conn_dismiss(conn, &error);
}

void server_recheck_clients(struct server *server, const struct keyring *keyring)
{
	const struct keyring *before = server->env.settings.keyring;

	negotiator_for_each(pending, &server->negotiator)
		recheck_key(pending->conn, before, keyring);
	export_table_for_each(export, &server->exports) {
		session_for_each(session, &export_sessions(export)->sessions) {
			session_for_each_conn(conn, session) {
				recheck_key(conn, before, keyring);
				recheck_access(conn, export, session_info(session)->is_writer);
			}
		}
	}
	server->env.settings.keyring = keyring;
}

/* Stopping. */

static void review(struct task *task)
{
	struct server *server = container_of(task, struct server, review);

	if (!server_is_stopping(server) || server->env.holds.count > 0)
		return;
	while (server->listener_count > 0) {
		struct link_listener *listener =
			server->listeners[--server->listener_count].listener;

		listener->destroy(listener, &server->destroying);
	}
	if (server->destroying.count == 0)
		loop_defer(server->env.world.main_loop, server->stopped);
}

void server_stop(struct server *server, struct task *stopped)
{
	struct error error;

	assert(!server_is_stopping(server));
	server->stopped = stopped;
	explain_stop(&error);
	negotiator_for_each(pending, &server->negotiator)
		conn_dismiss(pending->conn, &error);
	loop_defer(server->env.world.main_loop, &server->review);
}

void server_init(struct server *server, const struct server_world *world,
		 const struct server_settings *settings)
{
	*server = (struct server){
		.env.world = *world,
		.env.settings = *settings,
		.env.mem_quota.limits = settings->limits,
		.env.holds.task = &server->review,
		.negotiator = {.env = &server->env, .exports = &server->exports},
		.destroying.task = &server->review,
		.review.run = review,
	};
	worker_table_init(&server->env.workers, world->workers, world->worker_count,
			  world->worker_starter);
	list_init(&server->exports);
	list_init(&server->env.joinable);
	pin_budget_init(&server->env.pin_budget, settings->pin_budget_bytes);
	list_init(&server->negotiator.pending);
}
