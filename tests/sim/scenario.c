/* What one seed does: it builds a cluster, works it through a storm of faults, and lets it heal. */
#include "tests/sim/scenario.h"

#include "common/base/quantity.h"
#include "tests/sim/client_host.h"
#include "tests/sim/server_host.h"
#include "tests/sim/tally.h"

#define FAULT_TIME_MAX (16 * SECOND)
#define RECOVERY_TIME (40 * SECOND)

static struct client_host clients[HOSTS_MAX];
static unsigned client_count;
static uint64_t faults_end;
/* What a rollback takes from which client, at least. */
static struct {
	moment to;
	struct life *witness;
	unsigned block;
} rollback;

#define FOR_EACH_CLIENT(item) FOR_EACH_IN(item, clients, client_count)

/* The cluster. */

static struct client_plan plan_client(bool is_writer)
{
	struct client_plan plan = {
		.is_writer = is_writer,
		.is_shared = chance_one_in(2),
		.path_count = (unsigned)CHANCE_PICK(1, 1, 2, 2, CABLES_MAX),
		.queue_count = (unsigned)CHANCE_PICK(1, 1, 2, PROCESS_WORKERS_MAX),
		.timeout =
			chance_one_in(4) ? chance_scale(500, 10000) * MILLISECOND : 3600 * SECOND,
	};

	for (unsigned i = 0; i < plan.path_count; i++)
		plan.kinds[i] = chance_one_in(3) ? LINK_TCP : LINK_RDMA;
	return plan;
}

/* A writer that has written since the copy was made must notice. The operator detaches the rest. */
static void on_state_restored(uint64_t copied)
{
	model_lose_state();
	FOR_EACH_CLIENT(client) {
		client->is_detached = true;
		if (client->state != CLIENT_DOWN && model_has_written_since(client->life, copied))
			model_fork_history(client->life);
		else
			client_host_kill(client, ENDING_KILL);
	}
}

static void roll_back(void)
{
	trace("world", "the image is rolled back");
	model_change_contents(medium_roll_back(rollback.to, rollback.block) ? rollback.witness
									    : NULL);
}

static struct backend_pinning plan_pinning(uint32_t block_bytes)
{
	struct backend_pinning pinning = {
		.mode = CHANCE_PICK(PIN_NOTHING, PIN_HOT_PARTS, PIN_EVERYTHING, PIN_EVERYTHING),
		.least_part_bytes = max_u64(block_bytes, 4096) << chance_below(5),
	};

	pinning.is_writable = pinning.mode == PIN_EVERYTHING && chance_one_in(2);
	pinning.keeps_pages = pinning.is_writable;
	pinning.folio_bytes = pinning.least_part_bytes << chance_below(2);
	return pinning;
}

static void build(void)
{
	struct server_plan server = {
		.buffer_bytes = GIB, .state_restored = on_state_restored, .roll_back = roll_back};
	uint32_t block_bytes = chance_one_in(16) ? 32768 : (uint32_t)CHANCE_PICK(512, 2048, 4096);

	server.pinning = plan_pinning(block_bytes);
	server.pin_budget_bytes = server.pinning.least_part_bytes * CHANCE_PICK(1, 3, 64, 64);
	server.writers = chance_one_in(8) ? 2 : 1;
	server.has_key = chance_one_in(16);
	server.encrypt = server.has_key && chance_one_in(2) ? TOGGLE_ON : TOGGLE_DEFAULT;
	model_begin(block_bytes, (uint32_t)chance_between(OPERATION_BLOCKS_MAX, MEDIUM_BLOCKS_MAX),
		    server.writers);
	network_begin(server_host_note_remote_write);
	client_count = (unsigned)CHANCE_PICK(1, 1, 2, 2, 3);
	for (unsigned i = 0; i < client_count; i++) {
		struct client_plan plan = plan_client(i == 0 || !chance_one_in(3));

		client_host_begin(&clients[i], i, &plan);
	}
	/* Just enough for the smallest grant. */
	if (client_count == 1 && clients[0].plan.path_count == 1 && chance_one_in(2))
		server.buffer_bytes = (1 + clients[0].plan.queue_count) * 512 * KIB;
	trace("world", "%u blocks of %u bytes, pin mode %d, %u writers allowed", medium.block_count,
	      block_bytes, server.pinning.mode, server.writers);
	server_host_begin(&server);
}

/* The faults. Each is given a client and a duration, which it may ignore. */

static void expect_trouble_for(uint64_t duration)
{
	faults_end = max_u64(faults_end, world_now() + duration);
}

static void cut_cable(struct client_host *client, uint64_t duration)
{
	network_cut(client->index, (unsigned)chance_below(client->plan.path_count), duration);
}

static void cut_off_client(struct client_host *client, uint64_t duration)
{
	for (unsigned i = 0; i < CABLES_MAX; i++)
		network_cut(client->index, i, duration);
}

static void delay_link(struct client_host *client, uint64_t duration)
{
	network_delay_one(duration);
}

static void break_link(struct client_host *client, uint64_t duration)
{
	network_break_one(duration);
}

static void slow_disk(struct client_host *client, uint64_t duration)
{
	server_host_slow_disk(duration);
}

/* It is hardest to tell a client that is away. */
static void fail_sync(struct client_host *client, uint64_t duration)
{
	server_host_fail_next_sync();
	if (chance_one_in(2)) {
		expect_trouble_for(FAULT_TIME_MAX);
		cut_off_client(client, FAULT_TIME_MAX);
	}
}

static void run_short(struct client_host *client, uint64_t duration)
{
	shortage_until = max_u64(shortage_until, world_now() + duration);
}

static void fill_state_directory(struct client_host *client, uint64_t duration)
{
	run_short(client, duration);
	server_host_fill_state_directory(duration);
}

static void fork_state(struct client_host *client, uint64_t duration)
{
	server_host_restart(CHANCE_PICK(ENDING_EXIT, ENDING_KILL), MISHAP_STATE_FORKED, duration);
}

static void stall_server(struct client_host *client, uint64_t duration)
{
	server_host_stall(duration, chance_one_in(2));
}

static enum mishap choose_mishap(void)
{
	if (chance_one_in(12))
		return CHANCE_PICK(MISHAP_OTHER_FILE, MISHAP_STATE_LOST);
	return chance_one_in(4) ? MISHAP_REBOOT : MISHAP_NONE;
}

static void stop_server(struct client_host *client, uint64_t duration)
{
	server_host_restart(ENDING_EXIT, choose_mishap(), duration);
}

static void kill_server(struct client_host *client, uint64_t duration)
{
	server_host_restart(ENDING_KILL, choose_mishap(), duration);
}

static void cut_power(struct client_host *client, uint64_t duration)
{
	server_host_restart(ENDING_POWER_LOSS, MISHAP_NONE, duration);
}

static void reopen_export(struct client_host *client, uint64_t duration)
{
	server_host_reopen_export();
}

static void evict(struct client_host *client, uint64_t duration)
{
	server_host_evict_somebody();
}

static void switch_cpu(struct client_host *client, uint64_t duration)
{
	server_host_switch_cpu();
}

static void share_source(struct client_host *client, uint64_t duration)
{
	server_host_share_source(duration);
}

static void press_memory(struct client_host *client, uint64_t duration)
{
	server_host_press_memory(duration);
}

static void stall_client(struct client_host *client, uint64_t duration)
{
	if (client->process != NULL)
		(chance_one_in(2) ? process_stall_one_loop : process_stall)(client->process,
									    duration);
}

static void stop_client(struct client_host *client, uint64_t duration)
{
	client_host_stop(client, chance_one_in(3));
}

static void start_client(struct client_host *client, uint64_t duration)
{
	enum start_kind kind =
		chance_one_in(5) ? START_TAKEOVER : CHANCE_PICK(START_FRESH, START_RESUME);

	client_host_start(client, kind, chance_one_in(2) ? duration : 0);
	workload_add(client, 4);
}

static void restart_client(struct client_host *client, uint64_t duration)
{
	client_host_kill(client, chance_one_in(3) ? ENDING_POWER_LOSS : ENDING_KILL);
	if (!chance_one_in(4))
		start_client(client, duration);
}

static void change_targets(struct client_host *client, uint64_t duration)
{
	client_host_change_targets(client);
}

static const struct fault {
	const char *name;
	void (*inject)(struct client_host *client, uint64_t duration);
	unsigned weight;
} faults[] = {
	{"cut a cable", cut_cable, 6},
	{"cut off a client", cut_off_client, 3},
	{"delay a link", delay_link, 6},
	{"break a link", break_link, 10},
	{"slow the disk", slow_disk, 6},
	{"fail a sync", fail_sync, 2},
	{"run short", run_short, 3},
	{"fill the state directory", fill_state_directory, 2},
	{"fork the state", fork_state, 3},
	{"stall the server", stall_server, 4},
	{"stop the server", stop_server, 3},
	{"kill the server", kill_server, 3},
	{"cut the power", cut_power, 3},
	{"reopen the export", reopen_export, 1},
	{"evict a client", evict, 1},
	{"set or lift rate limits", switch_cpu, 4},
	{"open the source elsewhere", share_source, 6},
	{"press the server's memory", press_memory, 2},
	{"stall a client", stall_client, 4},
	{"stop a client", stop_client, 2},
	{"start a client", start_client, 5},
	{"restart a client", restart_client, 4},
	{"change targets", change_targets, 6},
};

static void inject_fault(uint64_t allowed)
{
	struct client_host *client = &clients[chance_below(client_count)];
	uint64_t shortest = chance_one_in(2) ? MILLISECOND : SECOND;
	uint64_t duration = chance_scale(shortest, FAULT_TIME_MAX);
	const struct fault *chosen = NULL;
	unsigned total = 0;

	for (size_t i = 0; i < ARRAY_LENGTH(faults); i++) {
		if (!(allowed & BIT(i)))
			continue;
		total += faults[i].weight;
		if (chance_below(total) < faults[i].weight)
			chosen = &faults[i];
	}
	if (chosen == NULL)
		return;
	trace("world", "fault: %s (%c, %s)", chosen->name, 'A' + client->index,
	      duration_text(duration).text);
	tally(TALLY_FAULTS, 1);
	expect_trouble_for(duration);
	chosen->inject(client, duration);
}

static void wait_out_faults(void)
{
	world_run_for(faults_end - min_u64(faults_end, world_now()));
}

/* As their users would: most clients that have failed or ended are started again. */
static void tend_clients(void)
{
	FOR_EACH_CLIENT(client) {
		if (client->state == CLIENT_READY && client->life->has_failed && !chance_one_in(4))
			client_host_kill(client, ENDING_KILL);
		if (client->state == CLIENT_DOWN && (client == clients || chance_one_in(3)))
			start_client(client, client == clients ? 30 * SECOND : SECOND);
		workload_add(client, (unsigned)chance_between(4, 20));
	}
}

static void pause_storm(void)
{
	if (chance_one_in(3))
		return;
	if (chance_one_in(2))
		wait_out_faults();
	world_run_for(chance_scale(chance_one_in(2) ? MILLISECOND : 500 * MILLISECOND, 4 * SECOND));
}

/* Faults come while there is work in flight, and often while the last ones are being mended. */
static void storm(void)
{
	/* Leaving some of them out lets the others meet more often. */
	uint64_t allowed = chance_below(BIT(ARRAY_LENGTH(faults)));

	if (chance_one_in(2))
		allowed &= chance_below(BIT(ARRAY_LENGTH(faults)));
	faults_end = world_now();
	client_host_start(&clients[0], START_FRESH, 30 * SECOND);
	world_run_events(chance_between(1, 1000), 100 * MILLISECOND);
	for (uint64_t round = chance_between(2, 7); round > 0; round--) {
		tend_clients();
		for (uint64_t count = chance_between(1, 3); count > 0; count--) {
			world_run_events(chance_between(1, chance_one_in(3) ? 300 : 40),
					 5 * SECOND);
			inject_fault(allowed);
		}
		pause_storm();
	}
}

/* Liveness. */

static void await(bool (*condition)(void), const char *what)
{
	require(world_run_until(condition, RECOVERY_TIME), "liveness: %s", what);
}

static bool clients_are_settled(void)
{
	FOR_EACH_CLIENT(client)
		if (client->state != CLIENT_DOWN &&
		    (client->state != CLIENT_READY ||
		     client->busy_count + client->operations_left > 0))
			return false;
	return true;
}

static bool paths_are_up(void)
{
	FOR_EACH_CLIENT(client)
		if (client_host_is_working(client) &&
		    client_session_status(client->session).paths_up <
			    client_session_status(client->session).path_count)
			return false;
	return true;
}

static bool clients_are_down(void)
{
	FOR_EACH_CLIENT(client)
		if (client->state != CLIENT_DOWN)
			return false;
	return true;
}

static void work_and_settle(void)
{
	FOR_EACH_CLIENT(client)
		workload_add(client, 6);
	await(clients_are_settled, "an operation, a start or a stop does not end");
}

static bool waits_on_new_targets(const struct client_host *client)
{
	return client->has_lost_targets && client->session != NULL &&
	       client_session_status(client->session).state == CLIENT_SESSION_RECONNECTING;
}

static bool new_targets_have_answered(void)
{
	FOR_EACH_CLIENT(client)
		if (waits_on_new_targets(client) &&
		    client_session_status(client->session).last_error->class != ERROR_LOST)
			return false;
	return true;
}

/* A target that has never worked may be a mistake, so its refusal is left to the operator. */
static void end_refused_clients(void)
{
	await(new_targets_have_answered, "a new target is neither taken nor refused");
	FOR_EACH_CLIENT(client)
		if (waits_on_new_targets(client))
			client_host_kill(client, ENDING_KILL);
}

static void heal(void)
{
	wait_out_faults();
	trace("world", "the faults are over");
	server_host_repair();
	await(server_host_is_healthy, "the server does not come back");
	end_refused_clients();
	work_and_settle();
	await(paths_are_up, "a path does not rejoin");
}

static void check_idle_flush(void)
{
	world_run_for(6 * SECOND);
	FOR_EACH_CLIENT(client)
		if (client_host_is_working(client))
			model_expect_durable(client->life, "after an idle while");
}

/* A writer that was working gets its own lease back at once; else it can always take over. */
static void check_restart(struct client_host *client)
{
	bool has_lease = client_host_is_working(client);
	bool has_saved_lease_state = shortage_until == 0;
	enum start_kind kind =
		has_saved_lease_state && chance_one_in(2) ? START_RESUME : START_FRESH;

	client_host_kill(client, ENDING_POWER_LOSS);
	client_host_start(client, has_lease ? kind : START_TAKEOVER, 0);
	work_and_settle();
	require(client_host_is_working(client), "promise 5: %s is not let in", client->life->name);
}

static void check_refused_takeover(struct client_host *holder, struct client_host *rival)
{
	if (!client_host_is_working(holder) || holder->plan.timeout < RECOVERY_TIME ||
	    !rival->plan.is_writer)
		return;
	client_host_kill(rival, ENDING_KILL);
	server_host_fill_state_directory(RECOVERY_TIME);
	client_host_start(rival, START_TAKEOVER, 0);
	work_and_settle();
	server_host_fill_state_directory(0);
	cut_off_client(holder, 6 * SECOND); /* it needs its lease only to come back */
	work_and_settle();
	tally(TALLY_TAKEOVERS_REFUSED, 1);
	require(!client_host_is_working(rival), "promise 5: a lease is granted but not saved");
	require(client_host_is_working(holder), "promise 3: %s fails, though nobody took over",
		holder->life->name);
}

/* The copy is of the running server's state, so only a later checkpoint can give it away. */
static void check_restored_state(void)
{
	server_host_copy_state();
	work_and_settle();
	world_run_for(10 * SECOND);
	server_host_restart(ENDING_KILL, MISHAP_STATE_FORKED, MILLISECOND);
	work_and_settle();
	await(server_host_is_healthy, "the server does not come back");
}

/* The image goes back by one write. A writer has just made that, and a reader has just read it. */
static void check_rollback(struct client_host *client)
{
	struct client_host *writer = &clients[0];

	if (!client_host_is_working(writer) || writer->plan.timeout < RECOVERY_TIME)
		return;
	FOR_EACH_CLIENT(other)
		if (other != writer)
			client_host_stop(other, false);
	work_and_settle();
	/* The lease of a writer that has failed or died would leave the samples in doubt. */
	client_host_kill(writer, ENDING_KILL);
	client_host_start(writer, START_TAKEOVER, 0);
	work_and_settle();
	world_run_for(6 * SECOND);
	rollback.to = medium.now;
	rollback.block = (unsigned)chance_below(medium.block_count);
	workload_add_one(writer, DISK_WRITE, rollback.block);
	await(clients_are_settled, "a write does not end");
	if (client->plan.is_writer) {
		client = writer;
	} else {
		client_host_stop(writer, false);
		await(clients_are_down, "a client does not stop");
		/* One that shares has no use for samples until the writer's connections have
		 * closed. */
		world_run_for(client->plan.is_shared ? 5 * SECOND : 0);
		client_host_start(client, START_FRESH, 0);
		workload_add_one(client, DISK_READ, rollback.block);
		await(clients_are_settled, "a read does not end");
	}
	require(client_host_is_working(client), "promise 5: %s is not let in", client->life->name);
	rollback.witness = client->life;
	if (chance_one_in(3))
		client_host_kill(client, ENDING_KILL);
	server_host_restart(CHANCE_PICK(ENDING_EXIT, ENDING_KILL), MISHAP_ROLLED_BACK, MILLISECOND);
	await(server_host_is_healthy, "the server does not come back");
	client_host_start(client, START_RESUME, 0);
	/* A write that went to the dead server would void the sample, and later replace its block.
	 */
	world_run_for(5 * SECOND);
	work_and_settle();
}

static void check_two_disks(struct client_host *client)
{
	if (client->plan.path_count == 1)
		return;
	client_host_kill(client, ENDING_KILL);
	server_host_add_other_export();
	await(server_host_is_healthy, "an export is not added");
	client_host_start(client, START_ON_TWO_DISKS, CHANCE_PICK(0, 10 * SECOND));
	tally(TALLY_STARTS_ON_TWO_DISKS, 1);
	work_and_settle();
}

/* With writes in flight, the client moves to the staged path and sees no error. */
static void check_withdrawal(struct client_host *client)
{
	if (!client_host_is_working(client) || client->plan.timeout < RECOVERY_TIME)
		return;
	workload_add(client, 12);
	world_run_events(chance_between(1, 100), SECOND);
	if (!server_host_needs_cpu())
		server_host_switch_cpu();
	work_and_settle();
	world_run_for(2 * SECOND);
	server_host_expect_no_grants();
	work_and_settle();
	require(client_host_is_working(client), "promise 3: %s fails when its grants are recalled",
		client->life->name);
}

static void work_for(uint64_t duration)
{
	for (uint64_t end = world_now() + duration; world_now() < end;) {
		work_and_settle();
		world_run_for(50 * MILLISECOND);
	}
}

/* Pins keep to the budget, and end when memory is short or nobody reads. */
static void check_pins(struct client_host *client)
{
	uint64_t allowed = server_host_pinnable_bytes();

	if (!client_host_is_working(client) || allowed == UINT64_MAX)
		return;
	work_for(SECOND);
	tally(TALLY_HOT_PARTS_PINNED, server_host_pinned_bytes() > 0);
	require(server_host_pinned_bytes() <= allowed, "promise 7: pins pass their budget");
	if (chance_one_in(2)) {
		server_host_press_memory(2 * SECOND);
		work_for(1500 * MILLISECOND);
		require(server_host_pinned_bytes() == 0, "promise 7: pins outlast free memory");
	}
	world_run_for(14 * SECOND);
	require(server_host_pinned_bytes() == 0, "promise 7: idle pins stay");
}

/* The server is slow to hear of the open, so that requests meet the dropped pages. */
static void check_other_program(void)
{
	work_for(chance_one_in(2) ? SECOND : 0);
	FOR_EACH_CLIENT(client)
		workload_add(client, 12);
	world_run_events(chance_between(1, 100), SECOND);
	if (chance_one_in(2))
		server_host_stall(chance_scale(MILLISECOND, 100 * MILLISECOND), true);
	server_host_share_source(MILLISECOND);
	work_and_settle();
	work_and_settle();
	world_run_for(2 * SECOND);
	heal();
}

/* What holds only when nothing else goes wrong. */
static void check_in_calm(void)
{
	if (chance_one_in(2))
		check_pins(&clients[0]);
	if (chance_one_in(4))
		check_other_program();
	if (chance_one_in(3))
		check_withdrawal(&clients[0]);
	if (chance_one_in(2)) {
		check_idle_flush();
		check_restart(&clients[0]);
	}
	if (client_count > 1 && chance_one_in(3))
		check_refused_takeover(&clients[0], &clients[1]);
	if (chance_one_in(6))
		check_restored_state();
	else if (chance_one_in(4))
		check_rollback(&clients[chance_below(client_count)]);
	if (chance_one_in(6))
		check_two_disks(&clients[0]);
}

uint64_t scenario_run(uint64_t seed, bool is_traced)
{
	world_begin(seed, is_traced);
	build();
	storm();
	heal();
	check_in_calm();
	FOR_EACH_CLIENT(client)
		client_host_stop(client, false);
	await(clients_are_down, "a client does not stop");
	server_host_retire();
	await(server_host_is_down, "the server does not stop");

	FOR_EACH_CLIENT(client)
		client_host_end(client);
	server_host_end();
	network_end();
	world_end();
	return world_fingerprint();
}
