#include "client/lib/queue_set.h"

#define IDLE_TICK SECOND

static_assert((int)VOLUME_QUEUES_MAX <= (int)WIRE_QUEUES_MAX, "each queue needs a link");

static void send_flush(struct task *task)
{
	struct queue_set *set = container_of(task, struct queue_set, send_flush);

	disk_submit(&set->queues[0].disk, &set->flush);
}

static void on_flushed(struct disk_op *op, int result)
{
	struct queue_set *set = container_of(op, struct queue_set, flush);

	set->flush_result = result;
	loop_post(set->main_loop, &set->report_flush);
}

static void report_flush(struct task *task)
{
	struct queue_set *set = container_of(task, struct queue_set, report_flush);

	set->is_flushing = false;
	set->events->flushed(set->context, set->flush_result);
}

void queue_set_flush(struct queue_set *set)
{
	if (set->is_flushing)
		return;
	set->is_flushing = true;
	loop_post(set->queues[0].loop, &set->send_flush);
}

bool queue_set_is_flushing(const struct queue_set *set)
{
	return set->is_flushing;
}

static void on_tick(struct timer *timer)
{
	struct queue_set *set = container_of(timer, struct queue_set, tick);
	uint64_t write_count = 0;

	for (unsigned i = 0; i < set->count; i++)
		write_count += counter_get(&set->queues[i].cached_write_count);
	if (write_count == set->write_count)
		set->events->idle(set->context);
	set->write_count = write_count;
	timer_start(timer, set->main_loop, IDLE_TICK);
}

void queue_set_fail(struct queue_set *set)
{
	for (unsigned i = 0; i < set->count; i++)
		queue_fail(&set->queues[i]);
}

/* One queue after the other, since they share the task. */
static void stop_next(struct task *task)
{
	struct queue_set *set = container_of(task, struct queue_set, stop_next);

	if (set->stopped_count < set->count)
		queue_stop(&set->queues[set->stopped_count++], task);
	else
		set->events->stopped(set->context);
}

void queue_set_stop(struct queue_set *set)
{
	timer_stop(&set->tick);
	stop_next(&set->stop_next);
}

void queue_set_sum(const struct queue_set *set, struct queue_totals *totals)
{
	*totals = (struct queue_totals){.oldest_request = FOREVER};
	for (unsigned i = 0; i < set->count; i++) {
		const struct queue *queue = &set->queues[i];

		io_stats_merge(&totals->stats, &queue->stats);
		totals->copied_bytes += counter_get(&queue->copied_bytes);
		totals->oldest_request =
			min_u64(totals->oldest_request, counter_get(&queue->oldest_request));
	}
}

void queue_set_init(struct queue_set *set, struct loop *main_loop,
		    const struct queue_set_events *events, void *context)
{
	set->main_loop = main_loop;
	set->events = events;
	set->context = context;
	set->tick.expired = on_tick;
	set->flush = (struct disk_op){.command = DISK_FLUSH, .done = on_flushed};
	set->send_flush.run = send_flush;
	set->report_flush.run = report_flush;
	set->stop_next.run = stop_next;
	timer_start(&set->tick, main_loop, IDLE_TICK);
}

int queue_set_add(struct queue_set *set, const struct queue_setup *setup, struct volume *volume,
		  struct error *error)
{
	struct queue *queue = &set->queues[set->count];
	int err = queue_init(queue, setup, error);

	if (err < 0)
		return err;
	volume->queues[set->count++] =
		(struct volume_queue){queue->loop, &queue->disk, queue->pool, queue->pool_bytes};
	volume->queue_count = set->count;
	volume->queue_depth = setup->depth;
	return 0;
}

void queue_set_destroy(struct queue_set *set)
{
	timer_stop(&set->tick);
	for (unsigned i = 0; i < set->count; i++)
		queue_destroy(&set->queues[i]);
}
