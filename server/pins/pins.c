#include "server/pins/pins.h"

#include <unistd.h>

#include "common/base/log.h"

/* After another program's open, or a failure. One that opens the source often is left alone. */
#define RETRY_DELAY (500 * MILLISECOND)

static struct backend *backend_of(const struct pins *pins)
{
	return pins->setup.backend;
}

static uint64_t now_of(const struct pins *pins)
{
	return loop_now(pins->setup.loop);
}

static bool pins_everything(const struct pins *pins)
{
	return backend_of(pins)->pinning.mode == PIN_EVERYTHING;
}

static bool may_have_been_opened(const struct pins *pins)
{
	return backend_of(pins)->ops->may_have_been_opened(backend_of(pins));
}

static void enter(struct pins *pins, enum pins_state state)
{
	assert(state == (pins->state + 1) % PINS_STATE_COUNT);
	pins->state = state;
	atomic_store(&pins->is_active, state != PINS_OFF);
}

void pins_review(struct pins *pins)
{
	if (pins->parts.slots != NULL)
		loop_defer(pins->setup.loop, &pins->review);
}

static bool is_short_of_memory(const struct pins *pins)
{
	return pins->parts.budget != NULL && !parts_are_idle(&pins->parts) &&
	       pin_budget_allowed_bytes(pins->parts.budget) < parts_part_bytes(&pins->parts);
}

static bool has_no_budget(const struct pins *pins)
{
	return !pins_everything(pins) &&
	       pins->setup.budget->limit_bytes < backend_of(pins)->pinning.least_part_bytes;
}

const char *pins_why_staged(const struct pins *pins)
{
	const struct backend_pinning *pinning = &backend_of(pins)->pinning;

	if (pinning->mode == PIN_NOTHING)
		return pinning->why_staged;
	if (pins->needs_cpu != NULL)
		return pins->needs_cpu;
	if (has_no_budget(pins))
		return "--pin-budget leaves no room for a pin; raise it";
	if (is_short_of_memory(pins))
		return "the server is short of memory; free some";
	return pins->obstacle.text;
}

static bool is_wanted(const struct pins *pins)
{
	return !list_is_empty(&pins->holders) && pins->needs_cpu == NULL && !has_no_budget(pins) &&
	       backend_of(pins)->pinning.mode != PIN_NOTHING &&
	       atomic_load(&backend_of(pins)->fatal_error) == BACKEND_OK;
}

/* Workers' waits. */

static void end_wait(struct pin_wait *wait)
{
	wait->is_waiting = false;
	loop_post(wait->loop, &wait->resume);
}

static void review_waits(struct pins *pins)
{
	pthread_mutex_lock(&pins->lock);
	list_for_each(wait, &pins->drops, struct pin_wait, node)
		if (wait->is_waiting && parts_withdraw(&pins->parts, wait->start, wait->end))
			end_wait(wait);
	if (pins->state == PINS_OFF || !atomic_load(&backend_of(pins)->was_opened)) {
		list_for_each(wait, &pins->acknowledgements, struct pin_wait, node) {
			list_remove(&wait->node);
			end_wait(wait);
		}
	}
	pthread_mutex_unlock(&pins->lock);
}

/* A drop that has begun since finds the pins active, and waits for review_waits(). */
static bool is_clear_of_drops(struct parts *parts, const struct part *part)
{
	struct pins *pins = container_of(parts, struct pins, parts);
	bool is_clear = true;

	pthread_mutex_lock(&pins->lock);
	list_for_each(wait, &pins->drops, struct pin_wait, node)
		is_clear &= wait->end <= part->offset || wait->start >= part->offset + part->bytes;
	pthread_mutex_unlock(&pins->lock);
	return is_clear;
}

/* A folio that is pinned cannot be split, so the kernel may drop all of one that is cut. */
bool pins_begin_drop(struct pins *pins, const struct disk_op *op, struct pin_wait *wait)
{
	const struct backend_pinning *pinning = &backend_of(pins)->pinning;

	if (pinning->mode == PIN_NOTHING || pinning->keeps_pages)
		return true;
	wait->start = round_down(op->offset, pinning->folio_bytes);
	wait->end = round_up(op->offset + op->length, pinning->folio_bytes);
	pthread_mutex_lock(&pins->lock);
	list_append(&pins->drops, &wait->node);

	bool must_wait = wait->is_waiting = atomic_load(&pins->is_active);

	pthread_mutex_unlock(&pins->lock);
	if (must_wait)
		loop_post(pins->setup.loop, &pins->wake);
	return !must_wait;
}

void pins_end_drop(struct pins *pins, struct pin_wait *wait)
{
	pthread_mutex_lock(&pins->lock);
	list_remove(&wait->node);
	pthread_mutex_unlock(&pins->lock);
}

bool pins_may_acknowledge(struct pins *pins, struct pin_wait *wait)
{
	if (!atomic_load(&pins->is_active) || !may_have_been_opened(pins))
		return true;
	pthread_mutex_lock(&pins->lock);
	list_append(&pins->acknowledgements, &wait->node);
	pthread_mutex_unlock(&pins->lock);
	loop_post(pins->setup.loop, &pins->wake);
	return false;
}

/* The job. */

static int map_parts(struct pins *pins, bool *has_mapped, struct error *error)
{
	struct backend *backend = backend_of(pins);

	list_for_each(part, &pins->job.parts, struct part, job_node) {
		if (part->state != PART_MAPPING)
			continue;

		int err = backend->ops->map_part(backend, part->offset, part->bytes,
						 part->holes_are_cached, &part->base, error);

		if (err < 0)
			return err;
		*has_mapped |= part->base != NULL;
	}
	return 0;
}

static void unmap_parts(struct pins *pins, enum part_state state)
{
	list_for_each(part, &pins->job.parts, struct part, job_node) {
		if (part->state == state && part->base != NULL) {
			backend_of(pins)->ops->unmap_part(backend_of(pins), part->base,
							  part->bytes);
			part->base = NULL;
		}
	}
}

static int job_work(struct blocking_call *call, struct error *error)
{
	struct pins *pins = container_of(call, struct pins, job.call);
	struct backend *backend = backend_of(pins);
	struct pins_job *job = &pins->job;
	bool has_mapped = false;

	unmap_parts(pins, PART_UNMAPPING);
	if (job->state == PINS_ENDING) {
		backend->ops->end_pins(backend, job->has_unsure_writes);
		return 0;
	}
	if (pins->parts.budget != NULL)
		job->reclaimable_bytes = pins->setup.measure_reclaimable();

	/* Of the two steps, the one that is likelier to fail goes first, and saves the other. */
	int err = job->follows_failure ? backend->ops->begin_pins(backend, error) : 0;

	if (err == 0)
		err = map_parts(pins, &has_mapped, error);
	if (job->state == PINS_ON)
		backend->ops->check_size(backend);
	else if (err == 0 && has_mapped && !job->follows_failure)
		err = backend->ops->begin_pins(backend, error);
	if (err < 0)
		unmap_parts(pins, PART_MAPPING);
	return err;
}

static void note_obstacle(struct pins *pins, const struct error *error)
{
	if (strcmp(pins->obstacle.text, error->text) != 0)
		log_limited(LOG_LEVEL_INFO, "%s: its data path is staged for now, since %s",
			    pins->setup.name, error->text);
	pins->obstacle = *error;
	pins->retry_time = now_of(pins) + RETRY_DELAY;
}

static void job_done(struct blocking_call *call, int result, const struct error *error)
{
	struct pins *pins = container_of(call, struct pins, job.call);
	struct pin_budget *budget = pins->parts.budget;

	parts_finish_job(&pins->parts, &pins->job.parts, result < 0, is_clear_of_drops);
	if (result < 0)
		note_obstacle(pins, error);
	else if (pins->job.state != PINS_ENDING)
		pins->obstacle.text[0] = '\0';
	if (budget != NULL && pins->job.state != PINS_ENDING) {
		budget->reclaimable_bytes = pins->job.reclaimable_bytes;
		pin_budget_shed(budget);
	}
	if (pins->state == PINS_PREPARING) {
		enter(pins, PINS_ON);
	} else if (pins->state == PINS_ENDING) {
		enter(pins, PINS_OFF);
		backend_of(pins)->ops->unwatch(backend_of(pins), false);
	}
	if (pins->state == PINS_OFF || atomic_load(&backend_of(pins)->fatal_error) != BACKEND_OK)
		loop_defer(pins->setup.loop, pins->setup.changed);
	pins_review(pins);
}

static void start_job(struct pins *pins)
{
	parts_collect(&pins->parts, &pins->job.parts);
	pins->job.state = pins->state;
	pins->job.follows_failure = pins->state == PINS_PREPARING && pins->obstacle.text[0] != '\0';
	pins->job.has_unsure_writes = pins->has_unsure_writes;
	blocking_call_start(&pins->job.call, pins->setup.loop, job_work, job_done);
}

/* Deciding. */

/*
 * A truncate(2) by name to the same size, which nothing shows, drops a pinned folio that the end of
 * the file cuts. So that one is left out.
 */
static uint64_t pinnable_size(const struct pins *pins)
{
	const struct backend *backend = backend_of(pins);
	uint64_t size = atomic_load(&backend->size);

	if (backend->is_read_only || backend->pinning.keeps_pages ||
	    size % (uint64_t)getpagesize() == 0)
		return size;
	return round_down(size, backend->pinning.folio_bytes);
}

/* The watch begins before the job asks whether we are alone, so no open falls between them. */
static void prepare(struct pins *pins)
{
	struct backend *backend = backend_of(pins);
	struct error error;

	pins->is_due = false;
	parts_set_size(&pins->parts, pinnable_size(pins));
	parts_choose(&pins->parts, &pins->job.parts);
	/* Only a job finds out that memory is no longer short. */
	if (list_is_empty(&pins->job.parts) && !is_short_of_memory(pins))
		return;
	if (backend->ops->watch(backend, pins->setup.loop, &pins->opened, &error) < 0) {
		parts_finish_job(&pins->parts, &pins->job.parts, true, is_clear_of_drops);
		note_obstacle(pins, &error);
		return;
	}
	pins->has_unsure_writes = false;
	enter(pins, PINS_PREPARING);
	start_job(pins);
}

static bool must_recall(const struct pins *pins)
{
	const struct backend *backend = backend_of(pins);
	bool has_nothing_to_offer = pins->parts.offered_count == 0 && !pins->job.call.is_running;

	return !is_wanted(pins) || atomic_load(&backend->was_opened) ||
	       pinnable_size(pins) != pins->parts.size || has_nothing_to_offer;
}

static void keep_ticking(struct pins *pins)
{
	unsigned missing_count = pins->parts.slot_count - pins->parts.offered_count;
	bool is_needed = pins_everything(pins)
				 ? is_wanted(pins) && missing_count > 0
				 : pins->state != PINS_OFF || !parts_are_idle(&pins->parts);

	if ((is_needed || atomic_load(&pins->is_ticking)) && !timer_is_running(&pins->tick)) {
		atomic_store(&pins->is_ticking, true);
		timer_start(&pins->tick, pins->setup.loop, PARTS_TICK);
	}
}

static void review(struct task *task)
{
	struct pins *pins = container_of(task, struct pins, review);
	bool may_start_job = !pins->job.call.is_running;
	bool may_map = may_start_job && pins->is_due && now_of(pins) >= pins->retry_time;

	if (pins->state == PINS_ON && must_recall(pins)) {
		enter(pins, PINS_RECALLING);
		pins->parts.wants_scan |=
			atomic_load(&backend_of(pins)->was_opened) && !parts_are_idle(&pins->parts);
	}
	if (pins->state == PINS_RECALLING && parts_withdraw(&pins->parts, 0, UINT64_MAX) &&
	    may_start_job) {
		enter(pins, PINS_ENDING);
		start_job(pins);
	} else if (pins->state == PINS_OFF && may_map && is_wanted(pins)) {
		prepare(pins);
	} else if (pins->state == PINS_ON && may_map) {
		pins->is_due = false;
		parts_choose(&pins->parts, &pins->job.parts);
		start_job(pins);
	}
	review_waits(pins);
	keep_ticking(pins);
	list_for_each(holder, &pins->holders, struct pin_holder, node)
		loop_defer(pins->setup.loop, holder->review);
}

/* Events. */

static void on_tick(struct timer *timer)
{
	struct pins *pins = container_of(timer, struct pins, tick);

	atomic_store(&pins->is_ticking, false);
	parts_tick(&pins->parts);
	pins->is_due = true;
	if (!pins_everything(pins) && parts_are_idle(&pins->parts))
		pins->obstacle.text[0] = '\0';
	pins_review(pins);
}

static void on_opened(struct task *task)
{
	struct pins *pins = container_of(task, struct pins, opened);

	pins->retry_time = now_of(pins) + RETRY_DELAY;
	pins_review(pins);
}

static void on_wake(struct task *task)
{
	struct pins *pins = container_of(task, struct pins, wake);

	review_waits(pins);
	keep_ticking(pins);
}

void pins_note_read(struct pins *pins, const struct disk_op *op)
{
	if (pins_everything(pins))
		return;
	parts_note_read(&pins->parts, op->offset, op->length);
	if (!atomic_load_explicit(&pins->is_ticking, memory_order_relaxed) &&
	    !atomic_exchange(&pins->is_ticking, true))
		loop_post(pins->setup.loop, &pins->wake);
}

void pins_note_usage(struct pins *pins, unsigned slot, unsigned weight)
{
	if (!pins_everything(pins))
		parts_add_heat(&pins->parts, slot, weight);
}

/* If nobody has opened the source yet, all that has been reported is in the source's own pages. */
void pins_note_writes(struct pins *pins)
{
	if (pins->state != PINS_OFF)
		pins->has_unsure_writes = may_have_been_opened(pins);
}

void pins_set_needs_cpu(struct pins *pins, const char *why)
{
	pins->needs_cpu = why;
	pins_review(pins);
}

/* The clients know the size of a part, and whether they may write to it. */
void pins_change_backend(struct pins *pins, struct backend *backend)
{
	const struct backend_pinning *old = &backend_of(pins)->pinning;
	struct backend_pinning *pinning = &backend->pinning;

	assert(pins_are_off(pins));
	if (pins->parts.slots != NULL)
		backend_of(pins)->ops->unwatch(backend_of(pins), true);
	if (pins->parts.slots != NULL && pinning->mode != PIN_NOTHING &&
	    (pinning->mode != old->mode || pinning->is_writable != old->is_writable ||
	     pinning->least_part_bytes > parts_part_bytes(&pins->parts)))
		*pinning = (struct backend_pinning){
			.why_staged = "it has moved to another kind of source; restart the server"};
	pins->setup.backend = backend;
}

void pins_add_holder(struct pins *pins, struct pin_holder *holder)
{
	if (pins->parts.slots == NULL)
		parts_init(&pins->parts, backend_of(pins),
			   pins_everything(pins) ? NULL : pins->setup.budget, pins->setup.loop,
			   &pins->review);
	list_append(&pins->holders, &holder->node);
	pins->is_due |= pins_everything(pins);
	pins_review(pins);
}

void pins_remove_holder(struct pins *pins, struct pin_holder *holder)
{
	list_remove(&holder->node);
	pins_review(pins);
}

/* Questions. */

bool pins_are_starting(const struct pins *pins)
{
	return pins_everything(pins) && is_wanted(pins) && now_of(pins) >= pins->retry_time &&
	       (pins->state == PINS_PREPARING || (pins->state != PINS_ON && pins->is_due));
}

bool pins_are_offered(const struct pins *pins)
{
	return backend_of(pins)->pinning.mode != PIN_NOTHING && pins_why_staged(pins)[0] == '\0';
}

uint64_t pins_pinned_bytes(const struct pins *pins)
{
	uint64_t bytes = 0;

	for (unsigned slot = 0; slot < pins->parts.slot_count; slot++)
		if (pins->parts.slots[slot].holder_count > 0)
			bytes += pins->parts.slots[slot].bytes;
	return bytes;
}

bool pins_are_off(const struct pins *pins)
{
	return pins->state == PINS_OFF;
}

bool pins_are_idle(const struct pins *pins)
{
	return pins->state == PINS_OFF && list_is_empty(&pins->holders);
}

/* Its life. */

void pins_init(struct pins *pins, const struct pins_setup *setup)
{
	*pins = (struct pins){
		.setup = *setup,
		.tick.expired = on_tick,
		.review.run = review,
		.opened.run = on_opened,
		.wake.run = on_wake,
	};
	list_init(&pins->holders);
	list_init(&pins->job.parts);
	list_init(&pins->drops);
	list_init(&pins->acknowledgements);
	pthread_mutex_init(&pins->lock, NULL);
}

void pins_destroy(struct pins *pins)
{
	assert(pins_are_idle(pins) && list_is_empty(&pins->drops));
	timer_stop(&pins->tick);
	task_cancel(&pins->review);
	task_cancel(&pins->opened);
	if (pins->parts.slots != NULL)
		backend_of(pins)->ops->unwatch(backend_of(pins), true);
	parts_destroy(&pins->parts);
	pthread_mutex_destroy(&pins->lock);
}
