#include "server/startup.h"

#include "common/base/log.h"
#include "server/admin/absent.h"
#include "server/banner.h"
#include "server/open_export.h"

#define RETRY_PAUSE (50 * MILLISECOND)
/* For a server that has just been killed to let go of its files and its port. */
#define HANDOVER_TIME SECOND
/* If its writes have outlived it, it gives up its locks first and an exclusive device later. */
#define LATE_HANDOVER_TIME (3 * SECOND)
/* After this, a configured source that is still being opened no longer holds up the others. */
#define OPEN_TIME (5 * SECOND)

struct timeout {
	uint64_t began;
	uint64_t busy_until; /* -EBUSY may be a late handover until then */
	bool has_said_why;
};

static bool wait_and_retry(struct daemon *daemon, struct timeout *timeout, uint64_t limit, int *err,
			   const struct error *error)
{
	uint64_t now = clock_now();

	if (*err == -EINPROGRESS)
		timeout->busy_until = now + LATE_HANDOVER_TIME;
	if (now - timeout->began >= limit && (*err != -EBUSY || now >= timeout->busy_until))
		return false;
	if (limit > HANDOVER_TIME && !timeout->has_said_why) {
		log_info("waiting: %s", error->text);
		timeout->has_said_why = true;
	}
	daemon->obstacle = *error;
	if (service_pause(&daemon->service, RETRY_PAUSE))
		return true;
	*err = -ECANCELED;
	return false;
}

static uint64_t timeout_for(const struct daemon *daemon, int code)
{
	uint64_t wait = daemon->settings.service.wait;

	switch (code) {
	case -EINPROGRESS:
		return FOREVER;
	case -EBUSY:
	case -EADDRINUSE:
		return max_u64(wait, HANDOVER_TIME);
	case -EADDRNOTAVAIL:
	case -ENODEV:
		return wait;
	default:
		return 0;
	}
}

/* Exports. */

/* One from the command line must open, or the server fails. */
static int add_required_export(struct daemon *daemon, const struct export_settings *settings,
			       struct error *error)
{
	struct timeout timeout = {.began = clock_now()};
	struct export *export = NULL;
	int err;

	do
		err = daemon_open_export(daemon, settings, &export, error);
	while (err < 0 && wait_and_retry(daemon, &timeout, timeout_for(daemon, err), &err, error));
	if (err == 0)
		export_start(export, &daemon->server.exports);
	return err;
}

/* Waits for the try that is under way, if any. Fails with -ETIME at the deadline. */
static int await_open(struct daemon *daemon, const char *name, uint64_t deadline)
{
	for (;;) {
		const struct absent_export *absent =
			export_table_find_absent(&daemon->server.exports, name);

		if (daemon->service.stop_count > 0)
			return -ECANCELED;
		if (absent == NULL || !absent_is_trying(absent))
			return 0;
		if (clock_now() >= deadline)
			return -ETIME;
		daemon->is_awaiting_open = true;
		service_pause(&daemon->service, RETRY_PAUSE);
		daemon->is_awaiting_open = false;
	}
}

/*
 * One from a config file is absent until it has opened. Start-up tries it again only during a
 * handover, since it would hold up the others. Fails only with -ETIME or -ECANCELED.
 */
static int add_configured_export(struct daemon *daemon, const struct export_settings *settings,
				 uint64_t start_time)
{
	struct timeout timeout = {.began = start_time};

	absent_try(absent_add(daemon, settings));
	for (;;) {
		int err = await_open(daemon, settings->name, clock_now() + OPEN_TIME);
		struct absent_export *absent =
			export_table_find_absent(&daemon->server.exports, settings->name);

		if (err < 0 || absent == NULL)
			return err;
		err = absent->code;
		if (!wait_and_retry(daemon, &timeout,
				    min_u64(timeout_for(daemon, err), HANDOVER_TIME), &err,
				    &absent->reason))
			return err == -ECANCELED ? err : 0;
		absent = export_table_find_absent(&daemon->server.exports, settings->name);
		if (absent != NULL)
			absent_try(absent);
	}
}

/* After one open has hung, others on the same mount may hang too. They share a single wait. */
static int add_all_at_once(struct daemon *daemon, const struct export_settings *exports,
			   unsigned count)
{
	uint64_t deadline = clock_now() + OPEN_TIME;

	for (unsigned i = 0; i < count; i++)
		absent_try(absent_add(daemon, &exports[i]));
	for (unsigned i = 0; i < count; i++)
		if (await_open(daemon, exports[i].name, deadline) == -ECANCELED)
			return -ECANCELED;
	return 0;
}

/* One at a time, so that the earlier of two exports gets a lock or memory that both need. */
static int add_exports(struct daemon *daemon, const struct export_settings *exports, unsigned count,
		       uint64_t start_time, struct error *error)
{
	int err = 0;

	for (unsigned i = 0; i < count && err == 0; i++)
		err = access_check_rules(&exports[i].access, daemon->keyring, error);
	for (unsigned i = 0; i < count && err == 0; i++) {
		if (exports[i].origin != EXPORT_FROM_CONFIG) {
			err = add_required_export(daemon, &exports[i], error);
			continue;
		}
		err = add_configured_export(daemon, &exports[i], start_time);
		if (err == -ETIME)
			return add_all_at_once(daemon, exports + i + 1, count - i - 1);
	}
	return err;
}

/* The absent export that is worth the longest wait. NULL if any export is being served. */
static const struct absent_export *most_hopeful_absent(const struct daemon *daemon)
{
	const struct absent_export *best = NULL;

	if (daemon->server.exports.export_count > 0)
		return NULL;
	export_table_for_each_absent(absent, &daemon->server.exports)
		if (best == NULL ||
		    timeout_for(daemon, absent->code) > timeout_for(daemon, best->code))
			best = absent;
	return best;
}

/* Fails if no export can be served. Logs every absent export except the one in the error. */
static int await_an_export(struct daemon *daemon, uint64_t start_time, struct error *error)
{
	struct timeout timeout = {.began = start_time};
	const struct absent_export *best;
	int err;

	do {
		best = most_hopeful_absent(daemon);
		err = best != NULL ? error_set(error, best->code, "%s", best->reason.text) : 0;
	} while (err < 0 &&
		 wait_and_retry(daemon, &timeout, timeout_for(daemon, err), &err, error));
	export_table_for_each_absent(absent, &daemon->server.exports)
		if (absent != best)
			absent_log(absent);
	return err;
}

/* Listeners. */

static int try_listener(struct daemon *daemon, const struct address *address, struct error *error)
{
	const struct transport *transport = transport_of(address->kind);
	struct resolved resolved = {0};
	int err = transport->resolve(address, &resolved, error);

	/* Of a name's addresses, only some may be ours, or have an RDMA device. */
	for (unsigned i = 0, count = err == 0 ? resolved.count : 0; i < count; i++) {
		err = server_listen(&daemon->server, transport, &resolved.sockets[i], error);
		if (err != -EADDRNOTAVAIL && err != -ENODEV)
			break;
	}
	return daemon->service.stop_count > 0 ? -ECANCELED : err;
}

/* An earlier listener of the other kind, with the port that listener `index` wants. */
static const struct link_listener *port_rival(const struct daemon *daemon, unsigned index)
{
	const struct address *addresses = daemon->settings.listen.addresses;

	for (unsigned i = 0; i < index; i++)
		if (addresses[i].kind != addresses[index].kind && addresses[i].port != 0 &&
		    addresses[i].port == addresses[index].port)
			return daemon->server.listeners[i].listener;
	return NULL;
}

/* iWARP's ports are TCP's own. Soft-iWARP refuses to share one, and a card may just take it. */
static int check_shared_port(const struct daemon *daemon, unsigned index, int err,
			     struct error *error)
{
	const struct link_listener *rival = port_rival(daemon, index);
	const struct address *address = &daemon->settings.listen.addresses[index];
	const char *advice = "give one --listen another port";

	if (rival == NULL)
		return err;
	if (err == -EADDRINUSE && rival->takes_tcp_port)
		return error_set(
			error, err,
			"rdma:// and tcp:// both claim port %u, which iWARP cannot share; %s",
			address->port, advice);
	if (err == 0 &&
	    (rival->takes_tcp_port || daemon->server.listeners[index].listener->takes_tcp_port))
		log_warning(
			"rdma:// and tcp:// both claim port %u, so an iWARP card may take TCP's "
			"connections; %s",
			address->port, advice);
	return err;
}

static int add_listener(struct daemon *daemon, unsigned index, struct error *error)
{
	const struct address *address = &daemon->settings.listen.addresses[index];
	struct timeout timeout = {.began = clock_now()};
	int err;

	do
		err = try_listener(daemon, address, error);
	while (err < 0 && wait_and_retry(daemon, &timeout, timeout_for(daemon, err), &err, error));
	return check_shared_port(daemon, index, err, error);
}

static int announce(struct daemon *daemon, struct error *error)
{
	const struct export_table *table = &daemon->server.exports;
	bool has_one_export = table->export_count == 1 && table->absent_count == 0;
	const struct export *only = NULL;
	char target[1024];

	export_table_for_each(export, table) {
		banner_log(daemon, export);
		only = has_one_export ? export : NULL;
	}
	banner_log_listeners(daemon);
	if (daemon->keyring == NULL)
		log_warning("with --no-auth, anybody who can reach this host can open its exports");
	/* With several exports, --run gets the address alone. */
	banner_target(daemon, only, target, sizeof(target));
	return service_ready(&daemon->service, "target", target, error);
}

int daemon_start(struct daemon *daemon, const struct export_settings *exports, unsigned count,
		 struct error *error)
{
	uint64_t start_time = clock_now();
	int err = add_exports(daemon, exports, count, start_time, error);

	if (err == 0)
		err = await_an_export(daemon, start_time, error);
	for (unsigned i = 0; i < daemon->settings.listen.count && err == 0; i++)
		err = add_listener(daemon, i, error);
	return err < 0 ? err : announce(daemon, error);
}
