/*
 * An operator runs commands on several exports at once, and edits the config, while the server is
 * killed, loses power, and finds disks full or stalled. The model knows only what was asked and
 * what was answered.
 */
#include "tests/sim/records/scenario.h"

#include <stdlib.h>
#include <string.h>

#include "server/daemon/change.h"
#include "tests/sim/records/files.h"
#include "tests/sim/tally.h"
#include "tests/sim/world/state_store.h"

#define CONFIG_PATH "/server.conf"
#define STALL_TIME (30 * SECOND)
/* For all that does not wait for a stalled disk of its own. */
#define COMMAND_TIME (20 * SECOND)

enum {
	TENANTS = 3,
	STEPS = 24,
};

/* What an operator expects of an export. */
struct view {
	bool is_there;
	unsigned iops, client_iops;
	unsigned source; /* its number */
};

enum activity {
	IDLE,
	ADDING,
	REMOVING,
	SETTING,
	MOVING,
	EDITING, /* its section of the config, until a reload or a start has read that */
};

/* Stands in for an I/O queue, while its export is being moved. */
struct writer {
	struct filter_disks filters;
	struct disk *top, bottom;
	struct backend *backend;
	struct disk_op op;
	uint8_t value;
	enum {
		WRITER_IDLE,
		WRITER_FILTERED,
		WRITER_ON_DISK
	} state;
	struct timer timer;
};

struct tenant {
	char name[2];
	bool is_defined; /* the config file has a section for it */
	unsigned defined_iops;
	struct view live, kept, next_live, next_kept;
	unsigned source_count;
	uint8_t blocks[FILE_BLOCKS];

	enum activity activity;
	uint64_t deadline;
	json_object *request;
	struct task start;
	struct writer writer;
	struct export *stalled;
	struct timer stall;
};

static struct {
	struct sim_state_store state_store;
	struct id boot;
	struct tenant tenants[TENANTS];
	struct process *process;
	struct config_origin origin;
	struct config *config;
	struct server server;
	struct manager manager;
	struct task start, stop, stopped;
	bool has_stopped;
} host;

#define FOR_EACH_TENANT(item) FOR_EACH_IN(item, host.tenants, TENANTS)

struct source_name {
	char text[16];
};

static struct source_name source_name(const struct tenant *tenant, unsigned number)
{
	struct source_name name;

	text_format(name.text, sizeof(name.text), "/%s%u", tenant->name, number);
	return name;
}

static struct record *record_of(const struct tenant *tenant)
{
	return record_find(&host.manager, tenant->name);
}

static struct export *export_of(const struct tenant *tenant)
{
	return export_table_find(&host.server.exports, tenant->name);
}

/* Checking. */

static struct view view_now(const struct tenant *tenant)
{
	const struct record *record = record_of(tenant);

	if (record == NULL || record->goal != GOAL_SERVED)
		return (struct view){0};

	const struct export_settings *settings = record_settings(record);

	return (struct view){true, settings->limits.export.iops, settings->limits.client.iops,
			     (unsigned)strtoul(settings->source + 2, NULL, 10)};
}

static bool views_agree(struct view a, struct view b)
{
	return a.is_there == b.is_there &&
	       (!a.is_there ||
		(a.iops == b.iops && a.client_iops == b.client_iops && a.source == b.source));
}

static void check_data(struct tenant *tenant)
{
	for (unsigned i = 0; i < FILE_BLOCKS && export_of(tenant) != NULL; i++)
		require(files_read_block(export_backend(export_of(tenant)), i) == tenant->blocks[i],
			"promise 1: %s lacks an acknowledged write", tenant->name);
}

static void check_tenant(struct tenant *tenant)
{
	struct error error;

	require(views_agree(view_now(tenant), tenant->live),
		"promise 9: %s is not as its commands have left it", tenant->name);
	require(views_agree(tenant->live, tenant->kept) ||
			record_check_kept(record_of(tenant), &error) < 0,
		"promise 9: a restart would change %s, and is called safe", tenant->name);
	check_data(tenant);
}

/* Writes. */

static bool is_on_disk(void *context)
{
	return ((struct tenant *)context)->writer.state == WRITER_ON_DISK;
}

static void follow_backend(void *context)
{
	struct writer *writer = &((struct tenant *)context)->writer;

	require(!is_on_disk(context) || writer->backend == writer->filters.stack->backend,
		"promise 1: the backend changes under a write");
	writer->backend = writer->filters.stack->backend;
}

static void schedule_writer(struct writer *writer)
{
	timer_start(&writer->timer, host.process->main_loop,
		    chance_scale(MICROSECOND, chance_one_in(64) ? SECOND : 20 * MILLISECOND));
}

static void reach_disk(struct disk *disk, struct disk_op *op)
{
	struct writer *writer = container_of(disk, struct writer, bottom);

	writer->state = WRITER_ON_DISK;
	schedule_writer(writer);
}

static void become_idle(struct tenant *tenant)
{
	tenant->activity = IDLE;
	check_tenant(tenant);
}

static void step_writer(struct timer *timer)
{
	struct tenant *tenant = container_of(timer, struct tenant, writer.timer);
	struct writer *writer = &tenant->writer;

	if (writer->state == WRITER_ON_DISK) {
		unsigned block = (unsigned)(writer->op.offset / FILE_BLOCK_BYTES);

		files_write_block(writer->backend, block, writer->value);
		tenant->blocks[block] = writer->value;
		writer->state = WRITER_IDLE;
		filter_disks_note_done(&writer->filters, &writer->op);
		schedule_writer(writer);
	} else if (tenant->request == NULL) {
		filter_disks_close(&writer->filters);
		become_idle(tenant);
	} else {
		writer->value = chance_one_in(4) ? 0 : (uint8_t)chance_below(256);
		writer->op = (struct disk_op){
			DISK_WRITE, .offset = chance_below(FILE_BLOCKS) * FILE_BLOCK_BYTES,
			.length = FILE_BLOCK_BYTES};
		writer->state = WRITER_FILTERED;
		disk_submit(writer->filters.stack->is_filtering ? writer->top : &writer->bottom,
			    &writer->op);
	}
}

static void start_writer(struct tenant *tenant)
{
	struct writer *writer = &tenant->writer;
	const struct filter_user user = {host.process->main_loop, id_random(), tenant, is_on_disk,
					 follow_backend};

	*writer = (struct writer){.bottom.submit = reach_disk, .timer.expired = step_writer};
	writer->top =
		filter_disks_open(&writer->filters, &export_info(export_of(tenant))->view.disks,
				  &writer->bottom, &user);
	follow_backend(tenant);
	schedule_writer(writer);
}

/* Commands, inside the process. */

static void note_success(struct tenant *tenant, json_object *answer)
{
	bool is_saved = report_has(answer, "saved");

	tally(TALLY_MOVES, tenant->activity == MOVING);
	tally(TALLY_CHANGES_UNSAVED, !is_saved);
	tenant->live = tenant->next_live;
	/* The state directory keeps a move even if the config cannot. */
	if (is_saved || tenant->activity == MOVING)
		tenant->kept = tenant->next_kept;
}

static void on_answered(void *context, json_object *answer, int result, const struct error *error)
{
	struct tenant *tenant = context;

	if (report_has(answer, "move")) {
		json_object_put(answer);
		report_put_flag(tenant->request, "follows", true);
		manager_request(&host.manager, tenant->request, on_answered, tenant);
		return;
	}
	trace("operator", "%s: %s", tenant->name, result == 0 ? "done" : error->text);
	require(result == 0 || shortage_until > 0 || report_flag(tenant->request, "save") ||
			result == -EAGAIN,
		"a command fails with no cause: %s", error->text);
	if (result == 0)
		note_success(tenant, answer);
	else if (strstr(error->text, "removed, but not cleanly") != NULL)
		tenant->live.is_there = tenant->kept.is_there = false;
	else if (tenant->activity == MOVING)
		require(!files_has_source(source_name(tenant, tenant->next_live.source).text),
			"promise 9: a move that has failed leaves its copy");
	json_object_put(answer);
	json_object_put(tenant->request);
	tenant->request = NULL;
	if (tenant->activity != MOVING)
		become_idle(tenant);
}

static void put_option(json_object *request, const char *name, unsigned number)
{
	json_object *option = report_add_item(report_part(request, "options"));

	state_json_put_text(option, "name", name);
	state_json_put_number(option, "value", number);
}

static unsigned choose_iops(void)
{
	return 1000 * (unsigned)chance_between(1, 4);
}

static const char *plan_set(struct tenant *tenant, json_object *request)
{
	unsigned iops = choose_iops();

	if (chance_one_in(2)) {
		tenant->next_live.iops = tenant->next_kept.iops = iops;
		put_option(request, "max-iops", iops);
	} else {
		tenant->next_live.client_iops = tenant->next_kept.client_iops = iops;
		put_option(request, "max-client-iops", iops);
	}
	tenant->activity = SETTING;
	return "set";
}

/* With its id, as after a move by hand, so that it is the same export. */
static const char *plan_add(struct tenant *tenant, json_object *request)
{
	struct view *next = &tenant->next_live;
	json_object *id = report_add_item(report_part(request, "options"));

	*next = (struct view){true, choose_iops(), choose_iops(), tenant->live.source};
	tenant->next_kept = *next;
	state_json_put_text(request, "source", source_name(tenant, next->source).text);
	state_json_put_text(id, "name", "id");
	state_json_put_text(id, "value", tenant->name);
	put_option(request, "size", FILE_BLOCKS * FILE_BLOCK_BYTES);
	put_option(request, "max-iops", next->iops);
	put_option(request, "max-client-iops", next->client_iops);
	tenant->activity = ADDING;
	return "add";
}

static const char *plan_remove(struct tenant *tenant)
{
	tenant->next_live.is_there = tenant->next_kept.is_there = false;
	tenant->activity = REMOVING;
	return "remove";
}

static const char *plan_move(struct tenant *tenant, json_object *request)
{
	tenant->next_live.source = tenant->next_kept.source = ++tenant->source_count;
	state_json_put_text(request, "source", source_name(tenant, tenant->source_count).text);
	tenant->activity = MOVING;
	start_writer(tenant);
	return "move";
}

static void run_command(struct tenant *tenant)
{
	json_object *request = tenant->request = json_object_new_object();
	const char *name;

	report_add_list(request, "options");
	if (!tenant->live.is_there)
		name = plan_add(tenant, request);
	else if (chance_one_in(4))
		name = plan_remove(tenant);
	else if (chance_one_in(2) && export_of(tenant) != NULL && tenant->stalled == NULL &&
		 tenant->kept.is_there)
		name = plan_move(tenant, request);
	else
		name = plan_set(tenant, request);
	state_json_put_text(request, "request", name);
	state_json_put_text(request, "name", tenant->name);
	/* An export that comes and goes unsaved would make each reload change the others. */
	report_put_flag(request, "save",
			tenant->activity == SETTING ? chance_one_in(4)
						    : tenant->activity != MOVING);
	report_put_flag(request, "temporary", tenant->activity == SETTING && chance_one_in(4));
	trace("operator", "%s", json_object_to_json_string(request));
	manager_request(&host.manager, request, on_answered, tenant);
}

/* The config file. */

static void write_config(void)
{
	char text[512] = "[server]\nno-auth = on\nlisten = tcp://127.0.0.1\nwait = 1s\n";

	FOR_EACH_TENANT(tenant)
		if (tenant->is_defined)
			text_append(text, sizeof(text),
				    "[export %s]\nsource = %s\nid = %s\nsize = %u\nmax-iops = %u\n",
				    tenant->name, source_name(tenant, 0).text, tenant->name,
				    FILE_BLOCKS * FILE_BLOCK_BYTES, tenant->defined_iops);
	files_put_text(CONFIG_PATH, text);
}

static void on_reloaded(void *context, json_object *answer, int result, const struct error *error)
{
	struct tenant *tenant = context;

	require(result == 0, "a reload fails: %s", error->text);
	json_object_put(answer);
	tenant->live = tenant->next_live;
	become_idle(tenant);
}

/* To a value that it has never had, so that the edit is one for certain. */
static void edit_config(struct tenant *tenant)
{
	tenant->defined_iops++;
	trace("operator", "%s gets max-iops = %u in the config", tenant->name,
	      tenant->defined_iops);
	tenant->next_live.iops = tenant->next_kept.iops = tenant->kept.iops = tenant->defined_iops;
	tenant->activity = EDITING;
	write_config();
	manager_reload(&host.manager, on_reloaded, tenant);
}

static void end_stall(struct timer *timer)
{
	struct tenant *tenant = container_of(timer, struct tenant, stall);

	export_release(tenant->stalled);
	tenant->stalled = NULL;
}

static void act(struct task *task)
{
	struct tenant *tenant = container_of(task, struct tenant, start);

	if (tenant->activity != IDLE || !host.manager.is_ready || host.manager.is_stopping)
		return;
	/* An export that is held cannot close, as if its disk had stalled. */
	if (chance_one_in(8) && export_of(tenant) != NULL && tenant->stalled == NULL) {
		export_hold(tenant->stalled = export_of(tenant));
		tenant->stall = (struct timer){.expired = end_stall};
		timer_start(&tenant->stall, host.process->main_loop, STALL_TIME);
	}
	tenant->next_live = tenant->live;
	tenant->next_kept = tenant->kept;
	tenant->deadline = world_now() + COMMAND_TIME + (tenant->stalled != NULL ? STALL_TIME : 0);
	if (tenant->is_defined && chance_one_in(4))
		edit_config(tenant);
	else
		run_command(tenant);
}

/* The server's life. */

static void on_started(void *context, json_object *answer, int result, const struct error *error)
{
	require(result == 0, "the server does not start: %s", error->text);
	json_object_put(answer);
	host.manager.is_ready = true;
}

static void start_server(struct task *task)
{
	static const struct manager_ops ops = {files_read_config, files_write_drop_in,
					       security_load_for_server, NULL};
	const struct server_world world = {
		.main_loop = host.process->main_loop,
		.state_store = &host.state_store.state_store,
		.boot = host.boot,
		.open_backend = files_open_backend,
		.remove_source = files_remove_source,
	};
	struct error error;

	host.config = config_create(&host.origin);
	require(files_read_config(host.config, &error) == 0 &&
			config_interpret(host.config, &error) == 0,
		"promise 9: the config is left broken: %s", error.text);
	daemon_settings_fill_in(&host.config->settings);
	server_init(&host.server, &world, &(struct server_settings){0});
	host.manager = (struct manager){&ops, &host.server, &host.origin,
					.settings = &host.config->settings};
	manager_init(&host.manager);
	manager_start(&host.manager, host.config, on_started, NULL);
}

static void stop_server(struct task *task)
{
	manager_stop(&host.manager);
	server_stop(&host.server, &host.stopped);
}

static void on_stopped(struct task *task)
{
	config_destroy(host.config);
	host.has_stopped = true;
}

static bool has_stopped(void)
{
	return host.has_stopped && process_is_idle(host.process);
}

static bool is_serving_all(void)
{
	if (!host.manager.is_ready)
		return false;
	record_for_each(record, &host.manager)
		if (record->goal == GOAL_SERVED && record->entry.export == NULL)
			return false;
	return true;
}

static bool are_all_idle(void)
{
	bool are_idle = true;

	FOR_EACH_TENANT(tenant) {
		require(tenant->activity == IDLE || world_now() < tenant->deadline,
			"liveness: a command for %s does not end", tenant->name);
		are_idle &= tenant->activity == IDLE;
	}
	return are_idle;
}

/* A command that was cut off has happened as a whole, or not at all. */
static void check_restart(struct tenant *tenant)
{
	struct view found = view_now(tenant);

	if (tenant->activity != IDLE && views_agree(found, tenant->next_kept))
		tenant->kept = tenant->next_kept;
	require(views_agree(found, tenant->kept), "promise 9: a restart has changed %s",
		tenant->name);
	tally(TALLY_COMMANDS_CUT_OFF, tenant->activity != IDLE);
	json_object_put(tenant->request);
	tenant->request = NULL;
	tenant->live = tenant->kept;
	become_idle(tenant);
}

static void boot(void)
{
	trace("world", "the server starts");
	host.process = process_create("server", 0, 0);
	host.manager = (struct manager){0};
	host.has_stopped = false;
	host.start = (struct task){.run = start_server};
	host.stop = (struct task){.run = stop_server};
	host.stopped = (struct task){.run = on_stopped};
	FOR_EACH_TENANT(tenant) {
		tenant->start = (struct task){.run = act};
		tenant->stalled = NULL;
	}
	loop_post(host.process->main_loop, &host.start);
	require(world_run_until(is_serving_all, 40 * SECOND),
		"promise 9: an export is not served after a restart");
	FOR_EACH_TENANT(tenant)
		check_restart(tenant);
}

static void shut_down(enum ending ending)
{
	trace("world", "the server ends");
	if (ending == ENDING_EXIT) {
		world_run_for(10 * MILLISECOND);
		world_run_until(are_all_idle, FOREVER - world_now());
		loop_post(host.process->main_loop, &host.stop);
		require(world_run_until(has_stopped, STALL_TIME + COMMAND_TIME),
			"liveness: the server does not stop");
	}
	process_end(host.process, ending);
	if (ending == ENDING_POWER_LOSS) {
		host.boot = id_random();
		files_lose_power();
	}
}

uint64_t records_scenario_run(uint64_t seed, bool is_traced)
{
	world_begin(seed, is_traced);
	memset(&host, 0, sizeof(host));
	host.origin = (struct config_origin){CONFIG_PATH, .settings = DAEMON_SETTINGS_DEFAULT};
	host.boot = id_random();
	state_store_init(&host.state_store);
	files_begin();
	FOR_EACH_TENANT(tenant) {
		tenant->name[0] = (char)('a' + (tenant - host.tenants));
		tenant->is_defined = !chance_one_in(3);
		tenant->defined_iops = 5000;
		tenant->kept = (struct view){tenant->is_defined, .iops = tenant->defined_iops};
	}
	write_config();
	boot();
	for (unsigned step = 0; step < STEPS; step++) {
		loop_post(host.process->main_loop, &host.tenants[chance_below(TENANTS)].start);
		if (chance_one_in(8))
			shortage_until = world_now() + chance_scale(MILLISECOND, 2 * SECOND);
		world_run_events(chance_scale(1, 1000), 2 * SECOND);
		are_all_idle();
		if (chance_one_in(5)) {
			shut_down(CHANCE_PICK(ENDING_EXIT, ENDING_KILL, ENDING_KILL,
					      ENDING_POWER_LOSS));
			boot();
		}
	}
	shut_down(ENDING_EXIT);
	files_end();
	state_store_wipe(&host.state_store);
	world_end();
	return world_fingerprint();
}
