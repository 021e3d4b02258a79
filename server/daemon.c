#include "server/daemon.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/log_output.h"
#include "common/cli/placement.h"
#include "server/admin/absent.h"
#include "server/admin/admin.h"
#include "server/admin/admin_op.h"
#include "server/backend/ram.h"
#include "server/open_export.h"
#include "server/startup.h"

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

static int create_server(struct daemon *daemon, struct error *error)
{
	const struct daemon_settings *given = &daemon->settings;
	uint64_t ram = host_ram_bytes();
	struct server_settings settings = {
		.keyring = daemon->keyring,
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
		.worker_starter = &daemon->worker_starter,
		.available_ram = ram_available_bytes,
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
	if (!server_is_stopping(&daemon->server))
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
	int err = daemon_start(daemon, exports, count, &error);

	if (err < 0 && err != -ECANCELED)
		service_fail(&daemon->service, &error);
	daemon->is_ready = true;
	daemon->since = clock_now();
	daemon->obstacle.text[0] = '\0';
	log_forget_problem();
	if (err < 0)
		begin_stop(daemon);
	admin_ops_resume(daemon);
	loop_run(daemon->service.main_loop);
	if (daemon->server.stop_result < 0 && daemon->service.exit_status == EXIT_OK)
		daemon->service.exit_status = EXIT_FAILED;
}

int daemon_run(const struct daemon_settings *settings, const struct export_settings *exports,
	       unsigned export_count, const struct config_origin *origin)
{
	const struct service_events events = {on_stop_asked,
					      origin != NULL ? on_reload_asked : NULL};
	struct daemon daemon = {.settings = *settings,
				.origin = origin,
				.since = clock_now(),
				.worker_starter.start = start_further_worker,
				.stopped.run = on_stopped};
	struct error error;

	placement_apply(settings->cpus, daemon_settings_use_rdma(settings));
	daemon_settings_fill_in(&daemon.settings);
	list_init(&daemon.config_ops);
	list_init(&daemon.further_workers);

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
	stop_workers(&daemon);
	keyring_destroy(daemon.keyring);
	return service_close(&daemon.service);
}
