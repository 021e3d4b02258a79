#include "tests/sim/client_host.h"

#include <stdlib.h>
#include <string.h>

#include "client/session/resume.h"
#include "tests/sim/server_host.h"
#include "tests/sim/tally.h"

enum {
	DEPTH_MAX = 16,
	RECORD_BYTES = sizeof(struct resume_record) +
		       sizeof(struct sent_write) * PROCESS_WORKERS_MAX * DEPTH_MAX,
};

/* Inside the process. */

static void on_started(void *context, int result, const struct error *error)
{
	struct client_host *host = context;

	trace(host->life->name, "%s", result == 0 ? "is ready" : error->text);
	if (result < 0) {
		model_refused(host->life, error->text);
		client_host_stop(host, false);
		return;
	}
	require(!host->has_two_disks, "promise 4: %s starts on one of two disks", host->life->name);
	tally(TALLY_SESSIONS_RESUMED, host->life->resumed != NULL);
	model_ready(host->life);
	host->export_id = client_session_volume(host->session)->id;
	host->epoch = client_session_status(host->session).epoch;
	if (host->state == CLIENT_STARTING) {
		host->state = CLIENT_READY;
		workload_begin(host);
	}
}

static void on_changed(void *context)
{
	struct client_host *host = context;

	tally(TALLY_RECONNECTS, client_session_status(host->session).state == CLIENT_SESSION_LIVE);
	if (client_session_status(host->session).state == CLIENT_SESSION_FAILED &&
	    !host->life->has_failed)
		model_failed(host->life, client_session_status(host->session).last_error->text);
}

static const struct transport *sim_transport_of(enum link_kind kind)
{
	return kind == LINK_TCP ? &sim_tcp_transport : &sim_rdma_transport;
}

static void choose_settings(const struct client_host *host,
			    struct client_session_settings *settings)
{
	const struct client_plan *plan = &host->plan;
	uint64_t buffer_bytes = round_up((uint64_t)OPERATION_BLOCKS_MAX * medium.block_bytes, 4096);

	settings->path_count = plan->path_count;
	for (unsigned i = 0; i < plan->path_count; i++) {
		settings->destinations[i] = (struct destination){
			.address = network_address(plan->kinds[i], i),
			.keyring = host->keyring,
			.transport = sim_transport_of(plan->kinds[i]),
		};
		text_copy(settings->export_names[i], EXPORT_NAME_BYTES, EXPORT_NAME);
	}
	if (host->has_two_disks)
		text_copy(settings->export_names[plan->path_count - 1], EXPORT_NAME_BYTES,
			  OTHER_EXPORT_NAME);
	text_copy(settings->holder, sizeof(settings->holder), host->life->name);
	settings->policy = chance_one_in(3) ? PATH_FAILOVER : PATH_LEAST_BUSY;
	settings->is_read_only = !plan->is_writer;
	settings->is_shared = plan->is_shared;
	settings->record = host->record;
	settings->is_takeover = host->life->is_takeover;
	settings->wait = host->wait;
	settings->reconnect_timeout = plan->timeout;
	settings->queue_count = plan->queue_count;
	settings->queue_depth = (unsigned)CHANCE_PICK(1, 2, DEPTH_MAX, DEPTH_MAX);
	settings->pool_bytes = max_u64(VOLUME_POOL_BYTES_MIN, CALLERS_MAX * buffer_bytes);
	settings->queue_params = chance_one_in(2) ? wire_io_queue_params : wire_io_queue_params_min;
	if (host->life->resumed != NULL) {
		settings->resume = host->export_id;
		settings->resume_epoch = host->epoch;
		settings->resume_size = (uint64_t)medium.block_bytes * medium.block_count;
		settings->needs_all_queues = true;
	}
}

static void on_start(struct task *task)
{
	static const struct client_session_events events = {on_started, on_changed,
							    workload_on_registered};
	struct client_host *host = container_of(task, struct client_host, start);
	struct client_session_world world = {host->process->main_loop, host->process->workers,
					     &host->state_store.state_store, &events, host};
	struct client_session_settings settings = {0};
	struct error error;

	host->keyring = cluster_keyring();
	choose_settings(host, &settings);
	require(client_session_start(&settings, &world, &host->session, &error) == 0, "%s",
		error.text);
}

static void on_review(struct task *task)
{
	struct client_host *host = container_of(task, struct client_host, review);

	if (host->state == CLIENT_DRAINING && host->busy_count == 0 && !host->is_registering) {
		host->state = CLIENT_STOPPING;
		host->life->is_leaving = !host->keeps_lease;
		client_session_stop(host->session, host->keeps_lease, &host->stopped);
	}
}

static struct target choose_target(const struct client_plan *plan)
{
	unsigned cable = (unsigned)chance_below(plan->path_count);

	return (struct target){.address = network_address(plan->kinds[cable], cable)};
}

/* The session refuses what makes no sense, such as the removal of its last target. */
static void on_change_targets(struct task *task)
{
	struct client_host *host = container_of(task, struct client_host, change_targets);
	unsigned removed_count = 0;
	struct error error;

	for (uint64_t left = chance_between(1, 4); left > 0 && host->session != NULL; left--) {
		struct target target = choose_target(&host->plan);

		if (chance_one_in(2))
			client_session_add_target(host->session, &target,
						  sim_transport_of(target.address.kind), &error);
		else if (client_session_remove_target(host->session, &target, &error) == 0)
			removed_count++;
	}
	tally(TALLY_TARGETS_REMOVED, removed_count);
	host->has_lost_targets |= removed_count > 0;
}

static void on_stopped(struct task *task)
{
	struct client_host *host = container_of(task, struct client_host, stopped);
	/*
	 * A one-sided write can land after a stopping server's sync. Only memory takes such writes,
	 * and there no sync makes them any safer.
	 */
	bool needs_sync = !(server_host_is_volatile() &&
			    client_session_status(host->session).is_synced_by_stop);
	struct error error;

	if (client_session_destroy(host->session, &error) == 0 &&
	    host->life->became_ready != FOREVER && needs_sync)
		model_expect_durable(host->life, "after a clean stop");
	host->session = NULL;
	workload_end(host);
	keyring_destroy(host->keyring);
	world_schedule(&host->exit_timer, MICROSECOND);
}

/* Outside it. */

void client_host_kill(struct client_host *host, enum ending ending)
{
	if (host->state == CLIENT_DOWN)
		return;
	trace("world", "%s %s", host->life->name, ending == ENDING_EXIT ? "exits" : "dies");
	process_end(host->process, ending);
	model_end_life(host->life);
	timer_stop(&host->exit_timer);
	if (ending == ENDING_POWER_LOSS) {
		memset(host->record, 0, RECORD_BYTES);
		host->is_detached |= host->life->excludes_writers;
	}
	host->state = CLIENT_DOWN;
	host->process = NULL;
	host->session = NULL;
	host->memory = (struct buffer){0};
	host->is_registered = host->is_registering = false;
	host->caller_count = host->busy_count = host->operations_left = 0;
}

static void exit_when_idle(struct timer *timer)
{
	struct client_host *host = container_of(timer, struct client_host, exit_timer);

	if (process_is_idle(host->process))
		client_host_kill(host, ENDING_EXIT);
	else
		world_schedule(timer, 10 * MILLISECOND);
}

void client_host_start(struct client_host *host, enum start_kind kind, uint64_t wait)
{
	bool can_resume =
		host->life != NULL && host->life->became_ready != FOREVER && !host->is_detached;
	struct life life = {
		.host = host->index,
		.is_writer = host->plan.is_writer,
		.is_takeover = kind == START_TAKEOVER && host->plan.is_writer,
		.excludes_writers = !host->plan.is_writer && !host->plan.is_shared,
		.timeout = host->plan.timeout,
		.resumed = kind == START_RESUME && can_resume ? host->life : NULL,
	};

	if (host->state != CLIENT_DOWN)
		return;
	text_format(life.name, sizeof(life.name), "%s%c%u", life.is_writer ? "writer" : "reader",
		    'A' + host->index, ++host->run_count);
	trace("world", "%s starts%s%s", life.name, life.is_takeover ? ", to take over" : "",
	      life.resumed != NULL ? ", to resume" : "");
	host->life = model_begin_life(&life);
	host->state = CLIENT_STARTING;
	host->wait = wait;
	host->is_detached = false;
	host->has_lost_targets = false;
	host->has_two_disks = kind == START_ON_TWO_DISKS;
	host->process = process_create(life.name, host->index, host->plan.queue_count);
	host->start = (struct task){.run = on_start};
	host->review = (struct task){.run = on_review};
	host->stopped = (struct task){.run = on_stopped};
	host->change_targets = (struct task){.run = on_change_targets};
	loop_post(host->process->main_loop, &host->start);
}

void client_host_stop(struct client_host *host, bool keeps_lease)
{
	if (host->state != CLIENT_STARTING && host->state != CLIENT_READY)
		return;
	trace("world", "%s is asked to stop", host->life->name);
	host->state = CLIENT_DRAINING;
	host->keeps_lease = keeps_lease;
	host->operations_left = 0;
	loop_post(host->process->main_loop, &host->review);
}

void client_host_change_targets(struct client_host *host)
{
	if (host->state != CLIENT_DOWN)
		loop_post(host->process->main_loop, &host->change_targets);
}

bool client_host_is_working(const struct client_host *host)
{
	return host->state == CLIENT_READY && !host->life->has_failed;
}

void client_host_begin(struct client_host *host, unsigned index, const struct client_plan *plan)
{
	*host = (struct client_host){
		.index = index,
		.plan = *plan,
		.record = world_allocate(RECORD_BYTES),
		.exit_timer.expired = exit_when_idle,
	};
	state_store_init(&host->state_store);
}

void client_host_end(struct client_host *host)
{
	state_store_wipe(&host->state_store);
	free(host->record);
}
