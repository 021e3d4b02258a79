#include "server/export/health.h"

#include "common/base/log.h"
#include "common/base/quantity.h"

#define HEALTH_INTERVAL SECOND
#define IDLE_HEALTH_INTERVAL (2 * SECOND)
#define CHECKPOINT_INTERVAL (5 * SECOND)
#define SLOW_REQUEST_TIME (10 * SECOND)

static struct backend *backend_of(const struct health *health)
{
	return health->export->disks.backend;
}

static void check_growth(struct health *health)
{
	uint64_t size = atomic_load(&backend_of(health)->size);

	if (size == health->known_size)
		return;
	health->known_size = health->state_writer->state.history.size = size;
	log_info("%s: grown to %s", health->export->name, size_text(size).text);
}

static void check_speed(struct health *health)
{
	uint64_t now = loop_now(health->loop);
	bool is_slow =
		time_add(session_table_oldest_request(health->sessions), SLOW_REQUEST_TIME) <= now;

	if (is_slow == health->is_slow)
		return;
	health->is_slow = is_slow;
	health->changed_time = now;
	if (is_slow)
		log_warning("%s: the disk is slow: a request has waited for %s, and its client "
			    "is still waiting; check the backing device",
			    health->export->name, duration_text(SLOW_REQUEST_TIME).text);
	else
		log_info("%s: the disk answers again", health->export->name);
}

static void update_place(struct health *health, const struct source_place *found)
{
	if (found->kind != health->place.kind) {
		health->changed_time = loop_now(health->loop);
		if (found->kind == BACKEND_IN_PLACE)
			log_info("%s: its source is back in place", health->export->name);
		else
			log_error("%s: %s", health->export->name, found->problem.text);
	}
	health->place = *found;
}

void source_locate(struct backend *backend, struct source_place *place)
{
	place->kind = backend->ops->locate != NULL ? backend->ops->locate(backend, &place->problem)
						   : BACKEND_IN_PLACE;
}

struct backend_space backend_measure_space(struct backend *backend)
{
	return backend->ops->measure_space != NULL ? backend->ops->measure_space(backend)
						   : (struct backend_space){0};
}

/* Checkpoints. */

static void add_op_counts(struct io_stats *sum, const struct io_stats *part)
{
	for (unsigned command = 0; command < DISK_COMMAND_COUNT; command++)
		counter_add(&sum->op_counts[command], counter_get(&part->op_counts[command]));
}

static uint64_t count_changes(const struct health *health)
{
	struct io_stats sum = {0};
	const counter *counts = sum.op_counts;

	session_table_add_stats(health->sessions, &sum, add_op_counts);
	return counts[DISK_WRITE] + counts[DISK_ZERO] + counts[DISK_TRIM];
}

/* Checkpoints tell an export that has been written to from an earlier copy of itself. */
static void plan_checkpoint(struct health *health)
{
	uint64_t now = loop_now(health->loop);
	bool is_due = now >= health->next_checkpoint_time || health->is_sync_final;

	if (health->state_writer->branch_version == 0 || !is_due)
		return;

	uint64_t changes = count_changes(health);

	if (changes == health->checkpointed_changes)
		return;
	health->job.adds_checkpoint = true;
	health->checkpointed_changes = changes;
	health->next_checkpoint_time = now + CHECKPOINT_INTERVAL;
}

/* The job. */

/* A failure stays in backend->fatal_error, where the export finds it. */
static int job_work(struct blocking_call *call, struct error *error)
{
	struct health *health = container_of(call, struct health, job.call);
	struct backend *backend = backend_of(health);
	struct health_job *job = &health->job;

	backend->ops->check_size(backend);
	if (job->syncs)
		backend->ops->sync(backend);
	source_locate(backend, &job->place);
	job->space = backend_measure_space(backend);
	return 0;
}

static void job_done(struct blocking_call *call, int result, const struct error *error)
{
	struct health *health = container_of(call, struct health, job.call);
	const struct health_job *job = &health->job;

	if (job->adds_checkpoint)
		state_writer_add_checkpoint(health->state_writer, &health->export->instance);
	update_place(health, &job->place);
	health->space = job->space;
	loop_defer(health->loop, health->changed);
}

static void start_job(struct health *health)
{
	if (health->job.call.is_running || health->is_held)
		return;
	health->job = (struct health_job){.syncs = health->wants_sync};
	health->wants_sync = false;
	plan_checkpoint(health);
	blocking_call_start(&health->job.call, health->loop, job_work, job_done);
}

void health_sync_soon(struct health *health, bool is_final)
{
	health->wants_sync = !backend_of(health)->is_read_only;
	health->is_sync_final |= is_final;
	loop_defer(health->loop, health->changed);
}

bool health_is_busy(const struct health *health)
{
	return health->wants_sync || health->job.call.is_running;
}

/* The timer. */

static void on_timer(struct timer *timer)
{
	struct health *health = container_of(timer, struct health, timer);

	check_speed(health);
	start_job(health);
	state_writer_check(health->state_writer);
	loop_defer(health->loop, health->changed);
}

/* Since the last checkpoint. With none, the checks are most of what a server does. */
static bool has_new_writes(struct health *health)
{
	return health->state_writer->branch_version != 0 &&
	       count_changes(health) != health->checkpointed_changes;
}

static void keep_timer_running(struct health *health)
{
	const struct state_writer *state_writer = health->state_writer;
	/* Many exports that start together must not all need a thread of the pool at once. */
	uint64_t stagger = health->export->instance.bytes[0] * SECOND / 256;

	if (timer_is_running(&health->timer))
		return;
	if (state_writer->saved_version < state_writer->version)
		timer_start(&health->timer, health->loop, HEALTH_INTERVAL);
	else if (session_table_has_conns(health->sessions))
		timer_start(&health->timer, health->loop,
			    has_new_writes(health) ? HEALTH_INTERVAL : IDLE_HEALTH_INTERVAL);
	else if (health->watches_path)
		timer_start(&health->timer, health->loop, IDLE_HEALTH_INTERVAL + stagger);
}

void health_review(struct health *health)
{
	check_growth(health);
	if (health->wants_sync)
		start_job(health);
	keep_timer_running(health);
}

void health_init(struct health *health)
{
	health->space = backend_measure_space(backend_of(health));
	health->known_size = atomic_load(&backend_of(health)->size);
	health->timer.expired = on_timer;
}

void health_stop(struct health *health)
{
	timer_stop(&health->timer);
}
