#include "tests/sim/world/process.h"

#include <stdlib.h>

#include "common/loop/driver.h"

struct sim_loop {
	struct loop loop;
	struct process *process;
	struct timer turn;
	struct list signals;
	uint64_t stalled_until;
};

struct sim_job {
	struct holding holding;
	struct process *process;
	struct job *job;
	struct timer timer;
	bool has_worked;
};

struct process *current_process;
static struct loop *current_loop;

static struct sim_loop *sim_of(struct loop *loop)
{
	return container_of(loop, struct sim_loop, loop);
}

bool loop_is_current(const struct loop *loop)
{
	return loop == current_loop;
}

/* How long a runnable thread waits for a CPU. */
static uint64_t scheduling_delay(void)
{
	return chance_scale(MICROSECOND, chance_one_in(16) ? 4 * MILLISECOND : 32 * MICROSECOND);
}

static void schedule_turn(struct sim_loop *sim)
{
	uint64_t due = list_is_empty(&sim->signals) ? loop_next_deadline(&sim->loop) : 0;

	if (due == FOREVER)
		return;

	uint64_t delay = due - min_u64(due, world_now()) + scheduling_delay();

	if (!timer_is_running(&sim->turn) || sim->turn.deadline > world_now() + delay)
		world_schedule(&sim->turn, delay);
}

static bool waits_out_stall(struct timer *timer, uint64_t stalled_until)
{
	if (stalled_until <= world_now())
		return false;
	world_schedule(timer, stalled_until - world_now() + scheduling_delay());
	return true;
}

static void take_turn(struct timer *timer)
{
	struct sim_loop *sim = container_of(timer, struct sim_loop, turn);

	if (waits_out_stall(timer, max_u64(sim->stalled_until, sim->process->stalled_until)))
		return;
	current_process = sim->process;
	current_loop = &sim->loop;
	loop_turn(&sim->loop);
	current_process = NULL;
	current_loop = NULL;
	schedule_turn(sim);
}

void loop_signal(struct loop *loop, struct task *task)
{
	if (list_is_linked(&task->node))
		return;
	list_append(&sim_of(loop)->signals, &task->node);
	schedule_turn(sim_of(loop));
}

static uint64_t sim_now(struct loop *loop)
{
	return world_now();
}

/* The world has done the waiting. */
static void sim_wait(struct loop *loop, uint64_t deadline)
{
}

static void sim_dispatch(struct loop *loop)
{
	struct list batch;

	list_init(&batch);
	list_splice(&batch, &sim_of(loop)->signals);
	for (struct task *task; (task = list_pop(&batch, struct task, node)) != NULL;)
		task->run(task);
}

static void sim_wake(struct loop *loop)
{
	schedule_turn(sim_of(loop));
}

static void drop_job(struct holding *holding, enum ending ending)
{
	struct sim_job *sim = container_of(holding, struct sim_job, holding);

	sim->process->job_count--;
	timer_stop(&sim->timer);
	list_remove(&holding->node);
	free(sim);
}

static uint64_t job_delay(void)
{
	return chance_scale(MICROSECOND, chance_one_in(8) ? 200 * MILLISECOND : MILLISECOND);
}

/* The work happens at one instant, some time after the start and before the report. */
static void advance_job(struct timer *timer)
{
	struct sim_job *sim = container_of(timer, struct sim_job, timer);

	if (waits_out_stall(timer, sim->process->stalled_until))
		return;
	if (sim->has_worked) {
		job_finish(sim->job);
		drop_job(&sim->holding, ENDING_EXIT);
		return;
	}
	current_process = sim->process;
	sim->job->work(sim->job);
	current_process = NULL;
	sim->has_worked = true;
	world_schedule(timer, job_delay());
}

static void sim_offload(struct job *job)
{
	struct sim_job *sim = world_allocate(sizeof(*sim));

	sim->process = current_process;
	sim->process->job_count++;
	sim->job = job;
	sim->timer.expired = advance_job;
	process_hold(&sim->holding, "a running job", drop_job);
	world_schedule(&sim->timer, job_delay());
}

static struct loop *create_loop(struct process *process)
{
	static const struct loop_driver driver = {
		.now = sim_now,
		.wait = sim_wait,
		.dispatch = sim_dispatch,
		.wake = sim_wake,
		.offload = sim_offload,
	};
	struct sim_loop *sim = world_allocate(sizeof(*sim));

	loop_init(&sim->loop, &driver);
	list_init(&sim->signals);
	sim->process = process;
	sim->turn.expired = take_turn;
	return &sim->loop;
}

static void destroy_loop(struct loop *loop, enum ending ending)
{
	struct sim_loop *sim = sim_of(loop);

	require(ending != ENDING_EXIT ||
			(list_is_empty(&loop->timers) && list_is_empty(&loop->posted)),
		"leak: %s exits with a timer or a task pending", sim->process->name);
	timer_stop(&sim->turn);
	free(sim);
}

struct process *process_create(const char *name, unsigned host, unsigned worker_count)
{
	struct process *process = world_allocate(sizeof(*process));

	text_copy(process->name, sizeof(process->name), name);
	process->host = host;
	process->main_loop = create_loop(process);
	for (; process->worker_count < worker_count; process->worker_count++)
		process->workers[process->worker_count] = create_loop(process);
	list_init(&process->holdings);
	list_init(&process->mappings);
	return process;
}

void process_hold(struct holding *holding, const char *what,
		  void (*reclaim)(struct holding *holding, enum ending ending))
{
	*holding = (struct holding){.what = what, .reclaim = reclaim};
	/* Newest first, so that a link goes before its domain. */
	list_insert_after(&current_process->holdings, &holding->node);
}

void process_end(struct process *process, enum ending ending)
{
	assert(current_process == NULL);
	for (struct holding *holding;
	     (holding = list_pop(&process->holdings, struct holding, node)) != NULL;) {
		require(ending != ENDING_EXIT, "leak: %s exits with %s", process->name,
			holding->what);
		holding->reclaim(holding, ending);
	}
	destroy_loop(process->main_loop, ending);
	for (unsigned i = 0; i < process->worker_count; i++)
		destroy_loop(process->workers[i], ending);
	process_release_memory(process, ending);
	free(process);
}

bool process_is_idle(const struct process *process)
{
	for (unsigned i = 0; i < process->worker_count; i++)
		if (loop_next_deadline(process->workers[i]) == 0)
			return false;
	return process->job_count == 0 && loop_next_deadline(process->main_loop) != 0;
}

void process_stall(struct process *process, uint64_t duration)
{
	process->stalled_until = max_u64(process->stalled_until, world_now() + duration);
}

void process_stall_one_loop(struct process *process, uint64_t duration)
{
	uint64_t index = chance_below(process->worker_count + 1);
	struct loop *loop =
		index < process->worker_count ? process->workers[index] : process->main_loop;

	sim_of(loop)->stalled_until = world_now() + duration;
}
