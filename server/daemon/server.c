#include "server/daemon/server.h"

#include <string.h>

#include "common/base/log.h"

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
