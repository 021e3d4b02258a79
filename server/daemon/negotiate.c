#include "server/daemon/negotiate.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "server/daemon/lookup.h"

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

/* A stranger has not authenticated. Those that pin memory and those that do not count apart. */
static bool is_stranger(const struct pending_conn *pending, bool pins_memory)
{
	return !pending->conn->is_authenticated && pending->pins_memory == pins_memory;
}

static bool is_open_stranger(const struct pending_conn *pending, bool pins_memory)
{
	return is_stranger(pending, pins_memory) && pending->conn->state < CONN_DRAINING;
}

/* With this choice, a host that floods the server displaces only its own connections. */
static struct conn *oldest_stranger_of_busiest_host(const struct negotiator *negotiator,
						    bool pins_memory)
{
	struct conn *oldest = NULL;
	unsigned most = 0;

	negotiator_for_each(pending, negotiator) {
		unsigned count = 0;

		if (!is_open_stranger(pending, pins_memory))
			continue;
		negotiator_for_each(other, negotiator)
			count += is_open_stranger(other, pins_memory) &&
				 is_same_host(other, &pending->conn->info);
		if (count > most) {
			most = count;
			oldest = pending->conn;
		}
	}
	return oldest;
}

/*
 * Strangers get a limited share of the memory. At the limit an old one is dropped, since refusing
 * the new one would let strangers lock clients out. The dropped ones take a while to close, and
 * only when they fill a second such share is the new one refused.
 */
static int make_room_for_stranger(struct negotiator *negotiator, bool pins_memory,
				  struct error *error)
{
	unsigned limit = mem_quota_stranger_limit(&negotiator->env->mem_quota, pins_memory);
	unsigned count = 0, open_count = 0;

	negotiator_for_each(pending, negotiator) {
		count += is_stranger(pending, pins_memory);
		open_count += is_open_stranger(pending, pins_memory);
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
	conn_lose(oldest_stranger_of_busiest_host(negotiator, pins_memory), error);
	return 0;
}

int negotiator_accept(struct negotiator *negotiator, struct link *link, bool pins_memory,
		      struct error *error)
{
	static const struct conn_events events = {
		.received = on_received, .lost = on_lost, .closed = on_closed};
	int err = check_pending_limit(negotiator, link, error);

	if (err == 0)
		err = make_room_for_stranger(negotiator, pins_memory, error);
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
