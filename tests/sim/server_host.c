#include "tests/sim/server_host.h"

#include "tests/sim/model.h"
#include "tests/sim/tally.h"
#include "tests/sim/world/network.h"

/* Time enough for a server that is running to record a failed sync. */
#define RECORDING_TIME (2 * SECOND)

static struct {
	struct server_plan plan;
	struct sim_state_store state_store, copy;
	uint64_t copied; /* FOREVER if there is no copy */
	struct backend_faults faults;
	struct id boot, export_id;
	bool is_retired;
	bool was_closed_cleanly;
	bool is_damaged;
	bool needs_cpu;
	bool expects_no_grants;
	uint64_t pressed_until;  /* memory is short until then */
	uint64_t troubled_until; /* the latest failed sync or stall */

	struct process *process; /* NULL while it is down */
	struct server server;
	struct export_settings settings, other_settings;
	struct export_entry entry, other_entry;
	int stop_result;
	struct keyring *keyring;
	bool is_serving; /* it has started, and has not been asked to stop */
	enum mishap mishap;
	uint64_t downtime;
	struct task start, stop, stopped, reopen, evict, switch_cpu, add_other;
	struct timer boot_timer, exit_timer, operator_timer;
} host;

/* Inside the process. */

struct keyring *cluster_keyring(void)
{
	static const char text[] = "sim:000102030405060708090a0b0c0d0e0f\n";
	struct keyring *keyring = NULL;
	struct error error;

	if (host.plan.has_key)
		require(keyring_parse("key", text, sizeof(text) - 1, &keyring, &error) == 0, "%s",
			error.text);
	return keyring;
}

static void start_export(struct export *export, struct export_entry *entry,
			 const struct export_settings *settings)
{
	*entry = (struct export_entry){.settings = settings};
	list_append(&host.server.exports, &entry->node);
	export_start(export, entry);
}

static void add_export(void)
{
	struct backend *backend;
	struct export *export;
	struct error error;

	host.was_closed_cleanly = false;
	host.needs_cpu = host.expects_no_grants = false;
	host.state_store.full_until = 0;
	host.settings = (struct export_settings){EXPORT_NAME, .writers = host.plan.writers};
	model_forget_orphans();
	for (;;) {
		backend = sim_backend_open(&host.export_id, &host.plan.pinning, &host.faults);
		if (export_open(&host.server.env, &host.settings, backend, &export, &error) == 0)
			break;
		require(world_now() < shortage_until, "%s", error.text);
	}
	start_export(export, &host.entry, &host.settings);
}

static void on_add_other(struct task *task)
{
	struct id id = id_random();
	struct backend *backend = sim_backend_open(&id, &(struct backend_pinning){0}, &host.faults);
	struct export *export;
	struct error error;

	host.other_settings = (struct export_settings){OTHER_EXPORT_NAME, .writers = 1};
	backend->is_read_only = true;
	require(export_open(&host.server.env, &host.other_settings, backend, &export, &error) == 0,
		"%s", error.text);
	start_export(export, &host.other_entry, &host.other_settings);
}

static uint64_t available_ram(void)
{
	return world_now() < host.pressed_until ? 0 : GIB;
}

static void on_start(struct task *task)
{
	struct process *process = host.process;
	struct server_world world = {
		.main_loop = process->main_loop,
		.workers = process->workers,
		.worker_count = process->worker_count,
		.state_store = &host.state_store.state_store,
		.boot = host.boot,
		.available_ram = available_ram,
	};
	struct server_settings settings = {
		.keyring = host.keyring = cluster_keyring(),
		.encrypt = host.plan.encrypt,
		.max_clients = SERVER_CLIENTS_DEFAULT,
		.limits = {UINT64_MAX, host.plan.buffer_bytes, UINT64_MAX},
		.pin_budget_bytes = host.plan.pin_budget_bytes,
	};
	struct sockaddr_storage any = {.ss_family = AF_INET};
	struct error error;

	server_init(&host.server, &world, &settings);
	add_export();
	server_listen(&host.server, &sim_rdma_transport, &any, &error);
	server_listen(&host.server, &sim_tcp_transport, &any, &error);
}

static void on_export_stopped(void *context, int result, const struct error *error)
{
	host.stop_result = result < 0 ? result : host.stop_result;
}

static void on_stop(struct task *task)
{
	host.stop_result = 0;
	export_table_for_each(export, &host.server.exports)
		if (export_is_serving(export))
			export_retire(export, EXPORT_STOPPED, on_export_stopped, NULL);
	server_stop(&host.server, &host.stopped);
}

static void on_stopped(struct task *task)
{
	const struct mem_charge *total = &host.server.env.mem_quota.total;

	require(host.server.env.pin_budget.taken_bytes == 0 && total->pinned_bytes == 0 &&
			total->buffer_bytes == 0 && total->grant_bytes == 0,
		"leak: the server stops with part of its budget taken");
	require(host.stop_result == 0 || host.is_damaged || shortage_until > 0,
		"the server's stop fails");
	host.was_closed_cleanly = host.stop_result == 0;
	keyring_destroy(host.keyring);
	world_schedule(&host.exit_timer, MICROSECOND);
}

/*
 * The kernel has marked the pages clean, and drops them sooner or later. The next server can know
 * that only from a note, so they stay if this one had no chance to make it.
 */
static void drop_failed_pages(uint64_t hindered_until)
{
	if (host.is_damaged)
		model_excuse_all();
	if (host.is_damaged &&
	    world_now() > max_u64(hindered_until, shortage_until) + RECORDING_TIME)
		model_lose_cache();
	host.is_damaged = false;
}

static void on_export_removed(void *context, int result, const struct error *error)
{
	list_remove(&host.entry.node);
	drop_failed_pages(0);
	if (host.server.stopped == NULL)
		add_export();
}

static struct export *serving_export(void)
{
	struct export *export = export_table_find(&host.server.exports, EXPORT_NAME);

	return export != NULL && export_is_serving(export) ? export : NULL;
}

static void on_reopen(struct task *task)
{
	if (serving_export() != NULL)
		export_retire(serving_export(), EXPORT_REMOVED, on_export_removed, NULL);
}

static void on_evict(struct task *task)
{
	struct export *export = serving_export();
	const struct session *session =
		export != NULL ? session_after(&export_sessions(export)->sessions, NULL) : NULL;

	if (session != NULL) {
		struct id id = session_info(session)->claim.session;

		model_excuse_all();
		export_evict(export, &id);
	}
}

static struct rate choose_rate(void)
{
	return (struct rate){(unsigned)chance_scale(50, 5000),
			     chance_one_in(2) ? 0 : chance_scale(4 * MIB, GIB)};
}

/* Rate limits are what makes an export need the server's CPU. */
static void on_switch_cpu(struct task *task)
{
	struct export *export = serving_export();
	struct rate_limits limits = {.burst = 10 * MILLISECOND};

	if (export == NULL)
		return;
	host.needs_cpu = !host.needs_cpu;
	host.expects_no_grants = false;
	if (host.needs_cpu)
		*(chance_one_in(2) ? &limits.export : &limits.client) = choose_rate();
	trace("world", "one-sided access is %s", host.needs_cpu ? "withdrawn" : "allowed");
	tally(TALLY_LIMITS_ON_GRANTS, host.needs_cpu && server_host_pinned_bytes() > 0);
	host.settings.limits = limits;
	export_apply_settings(export, &host.settings);
}

void server_host_note_remote_write(void *data, size_t size)
{
	bool is_to_export = (uintptr_t)data - (uintptr_t)medium.bytes <
			    (size_t)medium.block_bytes * medium.block_count;

	require(!is_to_export || !host.expects_no_grants,
		"promise 6: a client writes one-sided to an export with limits");
	medium_note_write(data, size);
}

/* Outside it. */

static void boot(struct timer *timer)
{
	trace("world", "the server starts");
	host.process = process_create("server", 0, (unsigned)chance_between(1, 2));
	host.start = (struct task){.run = on_start};
	host.stop = (struct task){.run = on_stop};
	host.stopped = (struct task){.run = on_stopped};
	host.reopen = (struct task){.run = on_reopen};
	host.evict = (struct task){.run = on_evict};
	host.switch_cpu = (struct task){.run = on_switch_cpu};
	host.add_other = (struct task){.run = on_add_other};
	host.is_serving = true;
	loop_post(host.process->main_loop, &host.start);
}

static void replace_export(void)
{
	trace("world", "the export is replaced");
	host.export_id = id_random();
	model_replace_export();
}

static void reboot(void)
{
	trace("world", "the server's host reboots");
	host.boot = id_random();
	if (!host.was_closed_cleanly)
		model_excuse_unflushed();
	if (host.plan.pinning.is_writable)
		replace_export();
	else
		model_lose_cache();
}

void server_host_copy_state(void)
{
	trace("world", "the server's state is copied");
	state_store_wipe(&host.copy);
	state_store_copy(&host.copy, &host.state_store);
	host.copied = world_now();
}

static void fork_state(void)
{
	struct sim_state_store earlier;
	uint64_t copied = host.copied;

	state_store_init(&earlier);
	state_store_copy(&earlier, &host.copy);
	server_host_copy_state();
	if (copied == FOREVER)
		return;
	trace("world", "the server's earlier state is restored");
	state_store_wipe(&host.state_store);
	state_store_copy(&host.state_store, &earlier);
	state_store_wipe(&earlier);
	host.plan.state_restored(copied);
}

static void end_process(enum ending ending)
{
	process_end(host.process, ending);
	host.process = NULL;
	host.is_serving = false;
	timer_stop(&host.exit_timer);

	if (ending == ENDING_POWER_LOSS || host.mishap == MISHAP_REBOOT)
		reboot();
	drop_failed_pages(ending == ENDING_KILL ? host.troubled_until : 0);
	if (host.mishap == MISHAP_OTHER_FILE)
		replace_export();
	if (host.mishap == MISHAP_STATE_LOST) {
		trace("world", "the server's state is deleted");
		state_store_wipe(&host.state_store);
		model_lose_state();
	}
	if (host.mishap == MISHAP_ROLLED_BACK)
		host.plan.roll_back();
	if (host.mishap == MISHAP_STATE_FORKED)
		fork_state();
	if (!host.is_retired)
		world_schedule(&host.boot_timer, host.downtime);
}

static void exit_when_idle(struct timer *timer)
{
	if (process_is_idle(host.process))
		end_process(ENDING_EXIT);
	else
		world_schedule(timer, 10 * MILLISECOND);
}

void server_host_restart(enum ending ending, enum mishap mishap, uint64_t downtime)
{
	if (host.process == NULL)
		return;
	host.mishap = mishap;
	host.downtime = downtime;
	if (ending != ENDING_EXIT)
		end_process(ending);
	else if (host.is_serving)
		loop_post(host.process->main_loop, &host.stop);
	host.is_serving = false;
}

void server_host_reopen_export(void)
{
	if (host.is_serving)
		loop_post(host.process->main_loop, &host.reopen);
}

void server_host_evict_somebody(void)
{
	if (host.is_serving)
		loop_post(host.process->main_loop, &host.evict);
}

void server_host_switch_cpu(void)
{
	if (host.is_serving)
		loop_post(host.process->main_loop, &host.switch_cpu);
}

bool server_host_needs_cpu(void)
{
	return host.needs_cpu;
}

void server_host_expect_no_grants(void)
{
	host.expects_no_grants = true;
}

static struct export *running_export(void)
{
	return host.process != NULL && !list_is_linked(&host.start.node)
		       ? export_table_find(&host.server.exports, EXPORT_NAME)
		       : NULL;
}

uint64_t server_host_pinned_bytes(void)
{
	return running_export() != NULL
		       ? pins_pinned_bytes(export_info(running_export())->view.pins)
		       : 0;
}

uint64_t server_host_pinnable_bytes(void)
{
	if (host.plan.pinning.mode == PIN_EVERYTHING)
		return UINT64_MAX;
	return min_u64(host.plan.pin_budget_bytes, available_ram());
}

void server_host_share_source(uint64_t duration)
{
	host.faults.shared_until = max_u64(host.faults.shared_until, world_now() + duration);
	if (running_export() != NULL)
		sim_backend_open_elsewhere(export_backend(running_export()), chance_one_in(2));
}

void server_host_press_memory(uint64_t duration)
{
	host.pressed_until = world_now() + duration;
}

void server_host_add_other_export(void)
{
	if (host.is_serving)
		loop_post(host.process->main_loop, &host.add_other);
}

void server_host_fill_state_directory(uint64_t duration)
{
	host.state_store.full_until = world_now() + duration;
}

void server_host_stall(uint64_t duration, bool is_one_thread)
{
	if (host.process == NULL)
		return;
	host.troubled_until = max_u64(host.troubled_until, world_now() + duration);
	(is_one_thread ? process_stall_one_loop : process_stall)(host.process, duration);
}

void server_host_slow_disk(uint64_t duration)
{
	host.faults.slow_until = world_now() + duration;
}

static void restart_damaged(struct timer *timer)
{
	if (host.is_damaged)
		server_host_restart(chance_one_in(2) ? ENDING_KILL : ENDING_EXIT, MISHAP_NONE,
				    MILLISECOND);
}

static void on_export_failed(void)
{
	host.is_damaged = true;
	host.troubled_until = max_u64(host.troubled_until, world_now());
	model_excuse_all();
	world_schedule(&host.operator_timer, chance_between(1, 8 * SECOND));
}

static void on_sync_failed(void)
{
	trace("world", "a sync fails");
	tally(TALLY_SYNCS_FAILED, 1);
	on_export_failed();
}

void server_host_fail_next_sync(void)
{
	host.faults.fails_next_sync = true;
}

void server_host_repair(void)
{
	host.faults.fails_next_sync = false;
	timer_stop(&host.operator_timer);
	restart_damaged(&host.operator_timer);
}

bool server_host_is_healthy(void)
{
	return host.is_serving && !host.is_damaged && process_is_idle(host.process) &&
	       serving_export() != NULL;
}

void server_host_begin(const struct server_plan *plan)
{
	host = (typeof(host)){
		.plan = *plan,
		.faults.sync_failed = on_sync_failed,
		.faults.pages_dropped = on_export_failed,
		.boot = id_random(),
		.copied = FOREVER,
		.boot_timer.expired = boot,
		.operator_timer.expired = restart_damaged,
		.exit_timer.expired = exit_when_idle,
	};
	medium.is_volatile = plan->pinning.is_writable;
	host.export_id = id_random();
	state_store_init(&host.state_store);
	state_store_init(&host.copy);
	boot(&host.boot_timer);
}

void server_host_retire(void)
{
	host.is_retired = true;
	server_host_restart(ENDING_EXIT, MISHAP_NONE, 0);
}

bool server_host_is_down(void)
{
	return host.process == NULL;
}

bool server_host_is_volatile(void)
{
	return host.plan.pinning.is_writable;
}

void server_host_end(void)
{
	state_store_wipe(&host.copy);
	state_store_wipe(&host.state_store);
}
