#include "server/server.h"

#include <string.h>

#include "common/base/log.h"
#include "server/session/conn.h"

static int check_pending_limit(struct server *server, const struct link *link, struct error *error)
{
	unsigned count = 0, count_of_host = 0;

	list_for_each(conn, &server->conns, struct conn, server_node) {
		if (conn->export != NULL)
			continue;
		count++;
		count_of_host += socket_same_host(&conn->info.peer, &link->info.peer);
	}

	bool is_host_full = count_of_host >= SERVER_PENDING_CONNS_OF_HOST_MAX;

	if (count < SERVER_PENDING_CONNS_MAX && !is_host_full)
		return 0;
	return error_set_reason(
		error, REASON_SERVER_BUSY,
		"the server is at its limit of %u unfinished handshakes%s; try again shortly",
		is_host_full ? count_of_host : count, is_host_full ? " from one host" : "");
}

/* Links that pin memory have a share apart from those that do not. */
static bool is_stranger_on(const struct conn *conn, const struct transport *transport)
{
	return conn->is_stranger && conn->account.pins_memory == transport->pins_memory;
}

static bool is_open_stranger_on(const struct conn *conn, const struct transport *transport)
{
	return is_stranger_on(conn, transport) && conn->state < CONN_DRAINING;
}

/* So a host that floods us pushes out only its own. */
static struct conn *oldest_stranger_of_busiest_host(const struct server *server,
						    const struct transport *transport)
{
	struct conn *oldest = NULL;
	unsigned most = 0;

	list_for_each(conn, &server->conns, struct conn, server_node) {
		unsigned count = 0;

		if (!is_open_stranger_on(conn, transport))
			continue;
		list_for_each(other, &server->conns, struct conn, server_node)
			count += is_open_stranger_on(other, transport) &&
				 socket_same_host(&other->info.peer, &conn->info.peer);
		if (count > most) {
			most = count;
			oldest = conn;
		}
	}
	return oldest;
}

/*
 * Links that have not authenticated get a share of the memory. Past it one of them gives way, since
 * to refuse the newcomer would let strangers lock clients out. Those still closing get as much
 * again.
 */
static int make_room_for_stranger(struct server *server, const struct transport *transport,
				  struct error *error)
{
	unsigned limit = mem_quota_stranger_limit(&server->mem_quota, transport->pins_memory);
	unsigned count = 0, open_count = 0;

	list_for_each(conn, &server->conns, struct conn, server_node) {
		count += is_stranger_on(conn, transport);
		open_count += is_open_stranger_on(conn, transport);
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
	conn_lose(oldest_stranger_of_busiest_host(server, transport), code, error);
	return 0;
}

static int join_io_queue(struct server *server, struct link *link, const struct id *token,
			 struct error *error)
{
	list_for_each(conn, &server->conns, struct conn, server_node)
		if (conn_resources_join(conn, link, token))
			return 0;
	return error_set_reason(error, REASON_NOT_ALLOWED,
				"the join token is unknown or used; connect afresh");
}

/* On success, somebody else has taken the link. */
static int route_request(struct server_listener *listener, struct link *link,
			 const struct wire_private_data *private_data, struct error *error)
{
	struct server *server = listener->server;

	if (from_le32(private_data->magic) != WIRE_MAGIC)
		return error_set(error, -EPROTO, "this port speaks rdma-nbd; use rdma-nbd-client");
	if (server->stopped != NULL)
		return error_set_reason(error, REASON_SERVER_STOPPING,
					"the server is stopping; try again later");
	if (id_is_set(&private_data->token))
		return join_io_queue(server, link, &private_data->token, error);

	int err = check_pending_limit(server, link, error);

	if (err == 0)
		err = make_room_for_stranger(server, listener->transport, error);
	return err < 0 ? err : conn_create(server, listener->transport, link, error);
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

	int err = transport->listen(server->world.main_loop, socket, on_request, slot,
				    &slot->listener, error);

	if (err == 0)
		server->listener_count++;
	return err;
}

struct export *server_find_export(struct server *server, const char *name)
{
	list_for_each(export, &server->exports, struct export, node)
		if (strcmp(export->name, name) == 0)
			return export;
	return NULL;
}

struct absent_export *server_find_absent(struct server *server, const char *name)
{
	list_for_each(absent, &server->absent_exports, struct absent_export, node)
		if (strcmp(absent->settings.name, name) == 0)
			return absent;
	return NULL;
}

static void review(struct task *task)
{
	struct server *server = container_of(task, struct server, review);

	if (server->stopped == NULL || !list_is_empty(&server->exports) ||
	    server->closing_export_count > 0 || !list_is_empty(&server->conns) ||
	    server->hold_count > 0)
		return;
	while (server->listener_count > 0) {
		struct link_listener *listener =
			server->listeners[--server->listener_count].listener;

		listener->destroy(listener, &server->destroying);
	}
	if (server->destroying.count == 0)
		loop_defer(server->world.main_loop, server->stopped);
}

void server_review(struct server *server)
{
	if (server->stopped != NULL)
		loop_defer(server->world.main_loop, &server->review);
}

static void on_retired(void *context, int result, const struct error *error)
{
	struct server *server = context;

	if (result < 0) {
		log_error("%s", error->text);
		server->stop_result = result;
	}
}

void server_stop(struct server *server, struct task *stopped)
{
	struct error error;
	int code = error_set_reason(&error, REASON_SERVER_STOPPING,
				    "the server is stopping; try again later");

	assert(server->stopped == NULL);
	server->stopped = stopped;
	list_for_each(conn, &server->conns, struct conn, server_node)
		if (conn->export == NULL)
			conn_dismiss(conn, code, &error);
	list_for_each(export, &server->exports, struct export, node)
		if (export->state == EXPORT_SERVING)
			export_retire(export, on_retired, server);
	server_review(server);
}

void server_init(struct server *server, const struct server_world *world,
		 const struct server_settings *settings)
{
	*server = (struct server){
		.world = *world,
		.settings = *settings,
		.mem_quota.limits = settings->limits,
		.destroying.task = &server->review,
		.review.run = review,
	};
	list_init(&server->exports);
	list_init(&server->absent_exports);
	list_init(&server->conns);
}
