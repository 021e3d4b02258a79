#include "server/daemon/daemon.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/log_output.h"
#include "common/cli/service.h"
#include "server/backend/source.h"
#include "server/daemon/change.h"
#include "server/daemon/config.h"

/* The server's first lines: what it exports, and the client command to paste. */

static struct address bound_address(const struct daemon *daemon, unsigned index)
{
	return address_of_socket(daemon->settings.listen.addresses[index].kind,
				 &daemon->server.listeners[index].listener->bound);
}

static bool is_wildcard(const struct address *address)
{
	return strcmp(address->host, "::") == 0 || strcmp(address->host, "0.0.0.0") == 0;
}

/* The host's name seldom resolves to its RDMA port, so it is used only if no address is known. */
static struct address reachable_address(const struct daemon *daemon)
{
	struct address address = bound_address(daemon, 0);
	const struct sockaddr_storage *socket = &daemon->server.listeners[0].listener->reachable;

	if (!is_wildcard(&address))
		return address;
	if (socket->ss_family != AF_UNSPEC)
		text_copy(address.host, sizeof(address.host),
			  address_of_socket(LINK_RDMA, socket).host);
	else
		gethostname(address.host, sizeof(address.host) - 1);
	return address;
}

/* A target by which a client reaches the export. With NULL, the address alone. */
static void banner_target(const struct daemon *daemon, const struct export *export, char *target,
			  size_t size)
{
	struct address address = reachable_address(daemon);

	text_format(target, size, "%s%s%s", address_text(&address).text, export != NULL ? "/" : "",
		    export != NULL ? export_name(export) : "");
}

static bool always_encrypts(const struct daemon *daemon)
{
	const struct security_settings *security = &daemon->settings.security;

	if (security->no_auth || security->encrypt != TOGGLE_DEFAULT)
		return security->encrypt == TOGGLE_ON;
	return !daemon_settings_use_rdma(&daemon->settings);
}

/* A clause, which is empty if the export can be pinned or was asked not to be. */
static const char *explain_staging(const struct daemon *daemon, const struct export *export)
{
	const struct pins *pins = export_info(export)->view.pins;

	if (pins_are_offered(pins) && always_encrypts(daemon))
		return "encryption rules out the one-sided path";
	return pins_why_staged(pins);
}

static void log_facts(const struct daemon *daemon, const struct export *export)
{
	const struct backend *backend = export_backend(export);
	const char *why_staged = explain_staging(daemon, export);
	bool is_one_sided = backend->pinning.mode != PIN_NOTHING && why_staged[0] == '\0';

	log_info("%s: %s, %s, data path: %s%s%s%s%s", export_name(export),
		 size_text(backend->size).text, backend->is_read_only ? "read-only" : "read-write",
		 wire_data_path_name(is_one_sided,
				     backend->pinning.is_writable || backend->is_read_only),
		 is_one_sided ? "" : " (the server moves the data)",
		 backend->is_direct ? ", O_DIRECT" : "", why_staged[0] != '\0' ? ", since " : "",
		 why_staged);
}

/* A file with several keys is for the server alone. */
static const char *client_key_path(const struct keyring *keyring)
{
	bool has_one_key = keyring_key(keyring, 0) != NULL && keyring_key(keyring, 1) == NULL;

	return has_one_key ? keyring_path(keyring) : "CLIENT.psk";
}

static void banner_log(const struct daemon *daemon, const struct export *export)
{
	const struct keyring *keyring = daemon->manager.keyring;
	bool is_plain = daemon->settings.security.encrypt == TOGGLE_OFF ||
			(export_info(export)->settings.data_path == DATA_PATH_ONE_SIDED &&
			 always_encrypts(daemon));
	char target[1024], arguments[2 * sizeof(struct shell_word) + 32];

	log_facts(daemon, export);
	banner_target(daemon, export, target, sizeof(target));
	text_format(arguments, sizeof(arguments), "%s %s%s%s", shell_word(target).text,
		    keyring != NULL ? "--key " : "--no-auth",
		    keyring != NULL ? shell_word(client_key_path(keyring)).text : "",
		    is_plain ? " --encrypt=off" : "");
	log_info("for a block device, run as root on the client: rdma-nbd-client attach %s",
		 arguments);
	log_info("or for an NBD socket: rdma-nbd-client serve %s --socket disk.sock", arguments);
}

static void banner_log_listeners(const struct daemon *daemon)
{
	for (unsigned i = 0; i < daemon->server.listener_count; i++) {
		struct address address = bound_address(daemon, i);

		log_info("listening on %s (%s, port %u%s)", address_text(&address).text,
			 address.kind == LINK_RDMA ? "RDMA" : "TCP", address.port,
			 is_wildcard(&address) ? ", every address of this host" : "");
	}
}

enum {
	/* A pin costs page tables of about 0.2% of its size, so this limit costs 3% of RAM. */
	GRANT_LIMIT_IN_RAMS = 16,
};

static int check_memlock(const struct daemon *daemon, struct error *error)
{
	if (!daemon_settings_use_rdma(&daemon->settings) ||
	    host_pinnable_bytes() >= least_client_bytes())
		return 0;
	return error_set(
		error, -ENOMEM,
		"RDMA needs %s of locked memory and the memlock limit is %s; " MEMLOCK_ADVICE,
		size_text(least_client_bytes() + MEMLOCK_RESERVE_BYTES).text,
		size_text(host_memlock_limit()).text);
}

static_assert((int)DAEMON_EXPORTS_MAX + WORKER_PRODUCT_MAX <= WORKER_TABLE_SIZE,
	      "each export must find a worker");

struct further_worker {
	struct list node;
	struct loop *loop;
	pthread_t thread;
};

/* There may be hundreds of these, so even with --poll they do not spin while idle. */
static int start_further_worker(struct worker_starter *starter, struct loop **loop,
				struct error *error)
{
	struct daemon *daemon = container_of(starter, struct daemon, worker_starter);
	enum spin_policy spin = spin_policy_of(daemon->settings.poll);
	struct further_worker *worker = allocate(sizeof(*worker));
	int err = worker_start(&worker->loop, &worker->thread,
			       spin == SPIN_ALWAYS ? SPIN_BRIEFLY : spin, error);

	if (err < 0) {
		free(worker);
		return err;
	}
	list_append(&daemon->further_workers, &worker->node);
	*loop = worker->loop;
	return 0;
}

static void stop_workers(struct daemon *daemon)
{
	workers_stop(&daemon->workers);
	list_for_each(worker, &daemon->further_workers, struct further_worker, node) {
		worker_stop(worker->loop, worker->thread);
		free(worker);
	}
}

/* The control socket is in /run, unless the operator has chosen another place. */
static const struct state_store *open_spare_store(struct daemon *daemon)
{
	struct file_path socket;
	struct error ignored;

	text_copy(socket.text, sizeof(socket.text),
		  daemon->service.control.socket.address.sun_path);
	if (daemon->service.control.main_loop == NULL ||
	    state_directory_init(&daemon->spare_state, dirname(socket.text), &ignored) < 0)
		return NULL;
	return &daemon->spare_state.state_store;
}

static int create_server(struct daemon *daemon, struct error *error)
{
	const struct daemon_settings *given = &daemon->settings;
	uint64_t ram = host_ram_bytes();
	struct server_settings settings = {
		.keyring = daemon->manager.keyring,
		.encrypt = given->security.encrypt,
		.max_clients = given->max_clients,
		.limits.memlock_bytes = host_pinnable_bytes(),
		.limits.buffer_bytes = given->max_buffers > 0 ? given->max_buffers : ram / 4,
		.limits.grant_bytes = GRANT_LIMIT_IN_RAMS * ram,
		.pin_budget_bytes =
			given->pin_budget != PIN_BUDGET_DEFAULT ? given->pin_budget : ram / 8,
	};
	struct server_world world = {
		.main_loop = daemon->service.main_loop,
		.workers = daemon->workers.loops,
		.worker_count = given->worker_count,
		.state_store = &daemon->service.state.state_store,
		.spare_store = open_spare_store(daemon),
		.worker_starter = &daemon->worker_starter,
		.available_ram = ram_available_bytes,
		.open_backend = backend_open,
		.remove_source = unlink,
	};
	int err = host_boot_id(&world.boot, error);

	if (err == 0)
		err = workers_start(&daemon->workers, world.worker_count,
				    spin_policy_of(given->poll), error);
	if (err == 0)
		server_init(&daemon->server, &world, &settings);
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

	if (rival == NULL || (err < 0 && err != -EADDRINUSE))
		return err;
	if (rival->takes_tcp_port ||
	    (err == 0 && daemon->server.listeners[index].listener->takes_tcp_port))
		return error_set(error, -EADDRINUSE,
				 "rdma:// and tcp:// both claim port %u, which iWARP cannot share; "
				 "give one --listen another port",
				 address->port);
	return err;
}

static int add_listener(struct daemon *daemon, unsigned index, struct error *error)
{
	const struct address *address = &daemon->settings.listen.addresses[index];
	struct manager *manager = &daemon->manager;
	struct patience patience = {.began = clock_now()};
	int err;

	while ((err = try_listener(daemon, address, error)) < 0 &&
	       patience_lasts(manager, &patience, patience_limit(manager, err), err, error))
		if (!service_pause(&daemon->service, START_RETRY_PAUSE))
			return -ECANCELED;
	return check_shared_port(daemon, index, err, error);
}

/* Starting and stopping. */

static int announce(struct daemon *daemon, struct error *error)
{
	const struct list *table = &daemon->server.exports;
	bool has_one_export = table->next == table->prev;
	const struct export *only = NULL;
	char target[1024];

	export_table_for_each(export, table) {
		banner_log(daemon, export);
		only = has_one_export ? export : NULL;
	}
	banner_log_listeners(daemon);
	if (daemon->manager.keyring == NULL)
		log_warning("with --no-auth, anybody who can reach this host can open its exports");
	if (daemon->settings.prints_json)
		command_print_json(daemon_report(daemon));
	/* With several exports, --run gets the address alone. */
	banner_target(daemon, only, target, sizeof(target));
	return service_ready(&daemon->service, "target", target, error);
}

static void on_stopped(struct task *task)
{
	loop_stop(container_of(task, struct daemon, stopped)->service.main_loop);
}

static void on_stop_asked(struct service *service)
{
	struct daemon *daemon = container_of(service, struct daemon, service);

	if (service->stop_count == 1)
		daemon->since = clock_now();
	manager_stop(&daemon->manager);
	if (!daemon->manager.is_ready)
		return;
	if (!server_is_stopping(&daemon->server))
		server_stop(&daemon->server, &daemon->stopped);
	else
		log_info("still waiting for the disks; SIGKILL ends that, and loses no flushed "
			 "write");
}

static void on_exports_opened(void *context, json_object *answer, int result,
			      const struct error *error)
{
	struct daemon *daemon = context;

	daemon->start_result = result;
	daemon->start_error = *error;
	json_object_put(answer);
	loop_stop(daemon->service.main_loop);
}

static int start(struct daemon *daemon, struct config *config, struct error *error)
{
	manager_start(&daemon->manager, config, on_exports_opened, daemon);
	loop_run(daemon->service.main_loop);
	*error = daemon->start_error;

	int err = daemon->start_result;

	for (unsigned i = 0; i < daemon->settings.listen.count && err == 0; i++)
		err = add_listener(daemon, i, error);
	if (err == 0 && daemon->manager.is_stopping)
		err = -ECANCELED;
	daemon->manager.is_ready = err == 0;
	daemon->manager.obstacle.text[0] = '\0';
	daemon->since = clock_now();
	return err < 0 ? err : announce(daemon, error);
}

static void fail(struct daemon *daemon, const struct error *error)
{
	service_fail(&daemon->service, error);
	command_print_failure(error);
}

static void serve(struct daemon *daemon, struct config *config)
{
	struct error error;
	int err = start(daemon, config, &error);

	if (err < 0 && err != -ECANCELED)
		fail(daemon, &error);
	log_forget_problem();
	daemon->manager.is_ready = true;
	if (err < 0) {
		manager_stop(&daemon->manager);
		server_stop(&daemon->server, &daemon->stopped);
	}
	loop_run(daemon->service.main_loop);
	if (daemon->manager.stop_result < 0 && daemon->service.exit_status == EXIT_OK)
		daemon->service.exit_status = EXIT_FAILED;
}

static void on_export_started(struct manager *manager, const struct export *export)
{
	banner_log(container_of(manager, struct daemon, manager), export);
}

/* The control socket. */

static void on_changed(void *call, json_object *answer, int result, const struct error *error)
{
	if (result < 0)
		control_refuse(call, error);
	else
		control_answer(call, answer);
}

static void handle_change(void *daemon, struct control_call *call, json_object *request)
{
	manager_request(&((struct daemon *)daemon)->manager, request, on_changed, call);
}

static void handle_reload(void *daemon, struct control_call *call, json_object *request)
{
	struct manager *manager = &((struct daemon *)daemon)->manager;
	struct error error;

	if (manager_check_serving(manager, &error) < 0)
		control_refuse(call, &error);
	else
		manager_reload(manager, on_changed, call);
}

static void handle_keys(void *daemon, struct control_call *call, json_object *request)
{
	struct manager *manager = &((struct daemon *)daemon)->manager;

	if (report_flag(request, "reload") && manager->keyring != NULL && !manager->is_stopping)
		manager_reload_keys(manager, on_changed, call);
	else
		control_answer(call, daemon_report_keys(daemon));
}

static void handle_status(void *daemon, struct control_call *call, json_object *request)
{
	control_answer_status(call, daemon_report(daemon));
}

static void on_reload_asked(struct service *service)
{
	struct manager *manager = &container_of(service, struct daemon, service)->manager;

	if (!manager->is_stopping)
		manager_reload(manager, NULL, NULL);
}

int daemon_run(struct config *config)
{
	static const struct control_handler handlers[] = {
		{"status", handle_status}, {"reload", handle_reload},
		{"add", handle_change},    {"remove", handle_change},
		{"set", handle_change},    {"resize", handle_change},
		{"evict", handle_change},  {"move", handle_change},
		{"keys", handle_keys},     {0},
	};
	static const struct manager_ops ops = {config_read, drop_in_write, security_load_for_server,
					       on_export_started};
	const struct daemon_settings *settings = &config->settings;
	const struct service_events events = {
		.stop = on_stop_asked,
		.reload = config->origin->path != NULL ? on_reload_asked : NULL};
	struct daemon daemon = {
		.settings = *settings,
		.manager = {&ops, &daemon.server, config->origin, .settings = &daemon.settings},
		.since = clock_now(),
		.worker_starter.start = start_further_worker,
		.stopped.run = on_stopped,
	};
	struct error error;

	placement_apply(settings->cpus, daemon_settings_use_rdma(settings));
	daemon_settings_fill_in(&daemon.settings);
	manager_init(&daemon.manager);
	list_init(&daemon.further_workers);

	int err = service_open(&daemon.service, &settings->service, &events, &error);

	if (err == 0)
		err = service_listen(&daemon.service, "server", handlers, &daemon, &error);
	if (err == 0)
		err = check_memlock(&daemon, &error);
	if (err == 0)
		err = security_load_for_server(&settings->security, true, &daemon.manager.keyring,
					       &error);
	if (err == 0)
		err = create_server(&daemon, &error);
	if (err == 0)
		serve(&daemon, config);
	else
		fail(&daemon, &error);
	stop_workers(&daemon);
	keyring_destroy(daemon.manager.keyring);
	return service_close(&daemon.service);
}
