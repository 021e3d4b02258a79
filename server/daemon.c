#include "server/daemon.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/log_output.h"
#include "server/admin/absent.h"
#include "server/admin/admin.h"
#include "server/export/image_note.h"

#define RETRY_PAUSE (50 * MILLISECOND)
/* For a server that has just been killed to let go of its files and its port. */
#define HANDOVER_TIME SECOND
/* One whose writes outlived it gives up its locks first, and its hold on a device after them. */
#define LATE_HANDOVER_TIME (3 * SECOND)

enum {
	WORKERS_DEFAULT_MAX = 8,
	/* A pin costs page tables of about 0.2% of its size, so this many RAMs cost 3% of one. */
	WINDOW_LIMIT_IN_RAMS = 16,
};

bool daemon_listens_on_rdma(const struct daemon *daemon)
{
	for (unsigned i = 0; i < daemon->settings.listen.count; i++)
		if (daemon->settings.listen.addresses[i].kind == LINK_RDMA)
			return true;
	return false;
}

/* What the smallest client pins, apart from any window. */
static uint64_t least_client_bytes(void)
{
	return queue_params_pinned_bytes(&wire_control_params) +
	       queue_params_pinned_bytes(&wire_io_queue_params_min) + WIRE_IO_BYTES_MAX;
}

static int check_memlock(const struct daemon *daemon, struct error *error)
{
	if (!daemon_listens_on_rdma(daemon) || host_pinnable_bytes() >= least_client_bytes())
		return 0;
	return error_set(
		error, -ENOMEM,
		"RDMA needs %s of locked memory and the memlock limit is %s; " MEMLOCK_ADVICE,
		size_text(least_client_bytes() + MEMLOCK_RESERVE_BYTES).text,
		size_text(host_memlock_limit()).text);
}

/* Drivers check a region's size before they pin it, so memory that cannot be pinned tells at once.
 */
static int try_mr_size(uint64_t size, unsigned uses, struct error *error)
{
	void *nothing = pages_reserve_at_random(size, HUGE_PAGE_BYTES);
	int err = nothing != NULL ? rdma_transport.try_mr(nothing, size, uses, error) : 0;

	pages_unmap(nothing, size);
	return err == -E2BIG ? err : 0;
}

/* An explicit one-sided path that the kernel refuses is better found now than by a client. */
static int try_window(const struct daemon *daemon, const struct backend *backend,
		      struct error *error)
{
	unsigned uses =
		LINK_USE_PEER_READS | (backend->window.is_writable ? LINK_USE_PEER_WRITES : 0);
	uint64_t bytes = min_u64(backend->size, 4096);

	if (!daemon_listens_on_rdma(daemon) || backend->window.base == NULL || bytes == 0)
		return 0;

	int err = rdma_transport.try_mr(backend->window.base, bytes, uses, error);

	if (err == 0)
		err = try_mr_size(backend->size, uses, error);
	/* A missing device is the listener's to report, or to wait for. */
	return err < 0 && err != -ENODEV ? error_prefix(error, err, "--data-path one-sided") : 0;
}

static int open_backend(const struct daemon *daemon, const struct export_settings *settings,
			const struct image_note *note, struct backend **backend,
			struct error *error)
{
	struct backend_settings backend_settings = settings->backend;
	uint64_t pinnable = daemon_listens_on_rdma(daemon) ? host_pinnable_bytes() : UINT64_MAX;

	backend_settings.must_exist = note->exists;
	backend_settings.pinnable_bytes =
		pinnable == UINT64_MAX ? pinnable
				       : pinnable - min_u64(pinnable, least_client_bytes());

	int err = backend_open(&backend_settings, backend, error);

	if (err == -ENOENT && note->exists)
		*error = note->loss;
	return err;
}

int daemon_open_export(struct daemon *daemon, const struct export_settings *settings,
		       struct export **export, struct error *error)
{
	const struct state_store *state_store = daemon->server.world.state_store;
	const char *source = settings->backend.source;
	struct image_note note;
	struct backend *backend;
	int err = image_note_find(state_store, settings, &note, error);

	if (err < 0)
		return err;
	err = open_backend(daemon, settings, &note, &backend, error);
	if (err < 0)
		return err;

	bool was_created = backend->was_created;

	if (settings->backend.data_path == DATA_PATH_ONE_SIDED)
		err = try_window(daemon, backend, error);
	if (err == 0 && note.is_wanted && !note.exists)
		err = image_note_write(state_store, source, error);
	if (err < 0)
		backend->ops->close(backend);
	else
		err = export_open(&daemon->server, settings, backend, export, error);
	/* The next try would take it for the file that its writers knew. */
	if (err < 0 && was_created)
		unlink(source);
	if (err < 0 && was_created && note.is_wanted)
		image_note_remove(state_store, source);
	return err;
}

/* Start-up. Each step that may have to wait is a try, and gives -ECANCELED if told to stop. */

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

/* One that is configured waits here only for a handover, since it would hold up the others. */
static int add_export(struct daemon *daemon, const struct export_settings *settings,
		      uint64_t start_time, struct error *error)
{
	bool is_configured = settings->origin == EXPORT_FROM_CONFIG;
	struct timeout timeout = {.began = is_configured ? start_time : clock_now()};
	uint64_t most = is_configured ? HANDOVER_TIME : FOREVER;
	struct export *export = NULL;
	int err = access_check_rules(&settings->access, daemon->keyring, error);

	if (err < 0)
		return err;
	do
		err = daemon_open_export(daemon, settings, &export, error);
	while (err < 0 && wait_and_retry(daemon, &timeout, min_u64(timeout_for(daemon, err), most),
					 &err, error));
	if (err == 0)
		export_start(export);
	if (err == 0 || err == -ECANCELED || !is_configured)
		return err;
	absent_add(daemon, settings, err, error);
	return 0;
}

/* NULL if there is an export to serve, or none was asked for. */
static const struct absent_export *most_hopeful_absent(const struct daemon *daemon)
{
	const struct absent_export *best = NULL;

	if (!list_is_empty(&daemon->server.exports))
		return NULL;
	list_for_each(absent, &daemon->server.absent_exports, struct absent_export, node)
		if (best == NULL ||
		    timeout_for(daemon, absent->code) > timeout_for(daemon, best->code))
			best = absent;
	return best;
}

/* Fails if no export can be served. It logs the absent ones, but for the one in the error. */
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
	list_for_each(absent, &daemon->server.absent_exports, struct absent_export, node)
		if (absent != best)
			absent_log(absent);
	return err;
}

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
	const struct export *first = list_first(&daemon->server.exports, struct export, node);
	bool is_alone = first != NULL && first->node.next == first->node.prev &&
			list_is_empty(&daemon->server.absent_exports);
	char target[1024];

	list_for_each(export, &daemon->server.exports, struct export, node)
		banner_log(daemon, export);
	banner_log_listeners(daemon);
	if (daemon->keyring == NULL)
		log_warning("with --no-auth, anybody who can reach this host can open its exports");
	/* With several exports, --run gets the address alone. */
	banner_target(daemon, is_alone ? first : NULL, target, sizeof(target));
	return service_ready(&daemon->service, "target", target, error);
}

static int start_serving(struct daemon *daemon, const struct export_settings *exports,
			 unsigned export_count, struct error *error)
{
	const struct listen_addresses *listen = &daemon->settings.listen;
	uint64_t start_time = clock_now();
	int err = 0;

	for (unsigned i = 0; i < export_count && err == 0; i++)
		err = add_export(daemon, &exports[i], start_time, error);
	if (err == 0)
		err = await_an_export(daemon, start_time, error);
	for (unsigned i = 0; i < listen->count && err == 0; i++)
		err = add_listener(daemon, i, error);
	return err < 0 ? err : announce(daemon, error);
}

static int create_server(struct daemon *daemon, struct error *error)
{
	const struct daemon_settings *given = &daemon->settings;
	uint64_t ram = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
	struct server_settings settings = {
		.keyring = daemon->keyring,
		.encrypt = given->security.encrypt,
		.max_clients = given->max_clients,
		.limits.memlock_bytes = host_pinnable_bytes(),
		.limits.buffer_bytes = given->max_buffers > 0 ? given->max_buffers : ram / 4,
		.limits.window_bytes = WINDOW_LIMIT_IN_RAMS * ram,
	};
	struct server_world world = {
		.main_loop = daemon->service.main_loop,
		.workers = daemon->workers.loops,
		.worker_count = given->worker_count,
		.state_store = &daemon->service.state.state_store,
	};
	int err = host_boot_id(&world.boot, error);

	if (err == 0)
		err = workers_start(&daemon->workers, world.worker_count,
				    spin_policy_of(given->poll), error);
	if (err == 0)
		server_init(&daemon->server, &world, &settings);
	return err;
}

static void on_stopped(struct task *task)
{
	loop_stop(container_of(task, struct daemon, stopped)->service.main_loop);
}

static void begin_stop(struct daemon *daemon)
{
	absent_drop_all(daemon);
	server_stop(&daemon->server, &daemon->stopped);
}

static void on_stop_asked(struct service *service)
{
	struct daemon *daemon = container_of(service, struct daemon, service);

	if (!daemon->is_ready)
		return;
	if (service->stop_count == 1)
		daemon->since = clock_now();
	if (daemon->server.stopped == NULL)
		begin_stop(daemon);
	else
		log_info("still waiting for the disks; SIGKILL ends that, and loses no flushed "
			 "write");
}

static void on_reload_asked(struct service *service)
{
	daemon_reload(container_of(service, struct daemon, service), NULL);
}

static void serve(struct daemon *daemon, const struct export_settings *exports, unsigned count)
{
	struct error error;
	int err = start_serving(daemon, exports, count, &error);

	if (err < 0 && err != -ECANCELED)
		service_fail(&daemon->service, &error);
	daemon->is_ready = true;
	daemon->since = clock_now();
	daemon->obstacle.text[0] = '\0';
	log_forget_problem();
	if (err < 0)
		begin_stop(daemon);
	daemon_resume_reloads(daemon);
	loop_run(daemon->service.main_loop);
	if (daemon->server.stop_result < 0 && daemon->service.exit_status == EXIT_OK)
		daemon->service.exit_status = EXIT_FAILED;
}

void daemon_fill_in_defaults(struct daemon_settings *settings)
{
	if (settings->listen.count == 0)
		settings->listen.addresses[settings->listen.count++] =
			(struct address){.kind = LINK_RDMA, .port = DEFAULT_PORT};
	if (settings->worker_count == 0)
		settings->worker_count = (unsigned)min_u64(host_cpu_count(), WORKERS_DEFAULT_MAX);
}

int daemon_run(const struct daemon_settings *settings, const struct export_settings *exports,
	       unsigned export_count, const struct config_origin *origin)
{
	const struct service_events events = {on_stop_asked,
					      origin != NULL ? on_reload_asked : NULL};
	struct daemon daemon = {.settings = *settings,
				.origin = origin,
				.since = clock_now(),
				.stopped.run = on_stopped};
	struct error error;

	daemon_fill_in_defaults(&daemon.settings);
	list_init(&daemon.admin_ops);
	list_init(&daemon.reloads);

	int err = service_open(&daemon.service, &settings->service, &events, &error);

	if (err == 0)
		err = service_listen(&daemon.service, "server", daemon_handlers, &daemon, &error);
	if (err == 0)
		err = check_memlock(&daemon, &error);
	if (err == 0)
		err = security_load(&settings->security, true, &daemon.keyring, &error);
	if (err == 0)
		err = create_server(&daemon, &error);
	if (err == 0)
		serve(&daemon, exports, export_count);
	else
		service_fail(&daemon.service, &error);
	workers_stop(&daemon.workers);
	keyring_destroy(daemon.keyring);
	return service_close(&daemon.service);
}
