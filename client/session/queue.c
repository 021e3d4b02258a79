#include "client/session/queue.h"

#include <stdlib.h>

#include "client/session/io_queue.h"

/* One queue. */

/* Kept in an operation's scratch space. */
struct progress {
	struct list active_node;
	uint64_t submitted;
	uint32_t cut_bytes;
	uint32_t request_count; /* unfinished */
	int result;
};

static_assert(sizeof(struct progress) <= sizeof(((struct disk_op *)0)->scratch), "it must fit");

static struct progress *progress_of(struct disk_op *op)
{
	return (struct progress *)op->scratch;
}

void queue_schedule(struct queue *queue)
{
	loop_defer(queue->loop, &queue->pump);
}

static void submit(struct disk *disk, struct disk_op *op)
{
	struct queue *queue = container_of(disk, struct queue, disk);

	*progress_of(op) = (struct progress){.submitted = loop_now(queue->loop)};
	op->node = (struct list){0};
	list_append(&queue->uncut, &op->node);
	list_append(&queue->active, &progress_of(op)->active_node);
	queue->active_count++;
	queue->active_load += disk_op_load(op);
	queue_schedule(queue);
}

void io_request_enter(struct io_request *req, enum io_request_state state)
{
	static const unsigned may_follow[] = {
		[REQUEST_FREE] = BIT(REQUEST_UNSENT),
		[REQUEST_UNSENT] = BIT(REQUEST_STAGED) | BIT(REQUEST_DIRECT) | BIT(REQUEST_FREE),
		[REQUEST_STAGED] = BIT(REQUEST_FREE) | BIT(REQUEST_UNSENT),
		[REQUEST_DIRECT] = BIT(REQUEST_FREE) | BIT(REQUEST_UNSENT),
	};

	assert(may_follow[req->state] & BIT(state));
	req->state = state;
}

bool queue_take_bounce(struct queue *queue, struct io_request *req)
{
	size_t offset;

	if (!arena_take(&queue->bounces, req->length, &offset))
		return false;
	req->bounce = queue->pool + offset;
	return true;
}

void queue_return_bounce(struct queue *queue, struct io_request *req)
{
	if (req->bounce != NULL)
		arena_give_back(&queue->bounces, (size_t)(req->bounce - queue->pool), req->length);
	req->bounce = NULL;
}

static void note_durability(struct queue *queue, const struct io_request *req)
{
	if (req->op->command == DISK_FLUSH) {
		flush_tracker_end_flush(queue->flush_tracker, req->flush_period);
	} else if (disk_command_modifies(req->op->command) && !(req->op->flags & DISK_FUA)) {
		flush_tracker_note_write(queue->flush_tracker);
		counter_add(&queue->cached_write_count, 1);
	}
}

static void finish_op(struct queue *queue, struct disk_op *op)
{
	struct progress *progress = progress_of(op);

	list_remove(&progress->active_node);
	queue->active_count--;
	queue->active_load -= disk_op_load(op);
	io_stats_count(&queue->stats, op, progress->result);
	histogram_add(&queue->stats.total_time, loop_now(queue->loop) - progress->submitted);
	op->done(op, progress->result);
}

static void finish_request(struct queue *queue, struct io_request *req, int result)
{
	struct disk_op *op = req->op;
	struct progress *progress = progress_of(op);

	if (result == 0)
		note_durability(queue, req);
	else if (progress->result == 0)
		progress->result = result;
	if (req->sampled.is_watched)
		sampler_note_end(&queue->sampler, &req->sampled, result < 0 || req->is_abandoned,
				 disk_op_has_payload(op) ? io_request_data(req) : NULL);
	list_remove(&req->node);
	queue_return_bounce(queue, req);
	io_request_enter(req, REQUEST_FREE);
	req->io_queue = NULL;
	req->is_abandoned = false;
	list_insert_after(&queue->free_requests, &req->node);
	if (--progress->request_count == 0 && !list_is_linked(&op->node))
		finish_op(queue, op);
}

void queue_complete(struct queue *queue, struct io_request *req, int result, uint64_t disk_time,
		    uint64_t limit_time)
{
	uint64_t round_trip = loop_now(queue->loop) - req->sent;
	uint64_t network_time = round_trip - min_u64(round_trip, disk_time + limit_time);

	if (req->state == REQUEST_DIRECT)
		counter_add(&queue->stats.one_sided_count, 1);
	else
		histogram_add(&queue->stats.disk_time, disk_time);
	if (limit_time > 0)
		histogram_add(&queue->stats.limit_time, limit_time);
	histogram_add(&queue->stats.network_time, network_time);
	if (req->bounce != NULL && req->op->command == DISK_READ && result == 0 &&
	    !req->is_abandoned)
		memcpy(io_request_data(req), req->bounce, req->length);
	finish_request(queue, req, result);
	queue_schedule(queue);
}

void queue_replay(struct queue *queue, struct list *requests)
{
	list_for_each(req, requests, struct io_request, node) {
		io_request_enter(req, REQUEST_UNSENT);
		queue_return_bounce(queue, req);
		req->io_queue = NULL;
		if (req->is_abandoned)
			finish_request(queue, req, -ECANCELED);
		else
			counter_add(&queue->stats.replay_count, !queue->has_failed);
	}
	list_splice(&queue->unsent, requests);
	queue_schedule(queue);
}

void queue_review_abandoned(struct queue *queue)
{
	struct task *released = queue->released;

	if (released == NULL)
		return;
	for (struct io_request *req = queue->requests; req < queue->requests + queue->depth; req++)
		if (req->is_abandoned && !client_io_queue_let_go(req->io_queue, req))
			return;
	queue->released = NULL;
	released->run(released);
}

void queue_abandon(struct disk *disk, struct disk_op *op, struct task *released)
{
	struct queue *queue = container_of(disk, struct queue, disk);

	progress_of(op)->result = -ECANCELED;
	if (list_is_linked(&op->node))
		list_remove(&op->node);
	if (progress_of(op)->request_count == 0)
		finish_op(queue, op);
	for (struct io_request *req = queue->requests; req < queue->requests + queue->depth;
	     req++) {
		req->is_abandoned = req->state != REQUEST_FREE && req->op == op;
		if (req->is_abandoned && req->state == REQUEST_UNSENT)
			finish_request(queue, req, -ECANCELED);
	}
	queue->released = released;
	queue_review_abandoned(queue);
	queue_schedule(queue);
}

static void cut_request(struct queue *queue)
{
	struct disk_op *op = list_first(&queue->uncut, struct disk_op, node);
	struct io_request *req =
		op != NULL ? list_pop(&queue->free_requests, struct io_request, node) : NULL;

	if (req == NULL)
		return;

	struct progress *progress = progress_of(op);
	bool has_payload = disk_op_has_payload(op);
	uint32_t left = op->command == DISK_FLUSH ? 0 : op->length - progress->cut_bytes;

	io_request_enter(req, REQUEST_UNSENT);
	req->op = op;
	req->start = progress->cut_bytes;
	req->length = has_payload ? (uint32_t)min_u64(left, WIRE_IO_BYTES_MAX) : left;
	list_append(&queue->unsent, &req->node);
	progress->cut_bytes += req->length;
	progress->request_count++;
	if (req->length == left)
		list_remove(&op->node);
}

static struct io_request *next_unsent(struct queue *queue)
{
	if (list_is_empty(&queue->unsent))
		cut_request(queue);
	return list_first(&queue->unsent, struct io_request, node);
}

/* Among the paths not in `blocked`. Equally busy ones take turns. */
static struct client_io_queue *choose_io_queue(struct queue *queue, unsigned blocked)
{
	unsigned first = queue->policy == PATH_FAILOVER ? 0 : queue->next_path;
	struct client_io_queue *best = NULL;

	for (unsigned i = first; i < first + queue->path_count; i++) {
		unsigned path = i < queue->path_count ? i : i - queue->path_count;
		struct client_io_queue *io_queue = queue->io_queues[path];

		if (io_queue == NULL)
			continue;
		if (queue->policy == PATH_FAILOVER)
			return blocked & BIT(path) ? NULL : io_queue;
		if (!(blocked & BIT(path)) &&
		    (best == NULL || io_queue->request_count < best->request_count))
			best = io_queue;
	}
	return best;
}

static void send_requests(struct queue *queue)
{
	unsigned blocked = 0;
	struct io_request *req;
	struct client_io_queue *io_queue;

	while ((req = next_unsent(queue)) != NULL &&
	       (io_queue = choose_io_queue(queue, blocked)) != NULL) {
		if (req->op->command == DISK_FLUSH)
			req->flush_period = flush_tracker_begin_flush(queue->flush_tracker);
		if (!client_io_queue_send(io_queue, req))
			blocked |= BIT(io_queue->setup.path);
		queue->next_path = io_queue->setup.path + 1;
	}
	for (unsigned path = 0; path < queue->path_count; path++)
		if (queue->io_queues[path] != NULL)
			client_io_queue_flush(queue->io_queues[path]);
}

static void pump(struct task *task)
{
	struct queue *queue = container_of(task, struct queue, pump);

	if (queue->has_failed) {
		for (struct io_request *req; (req = next_unsent(queue)) != NULL;)
			finish_request(queue, req, -EIO);
	} else {
		send_requests(queue);
	}
	loop_note_load(queue->loop, queue->active_load);

	const struct progress *oldest = list_first(&queue->active, struct progress, active_node);

	counter_set(&queue->oldest_request, oldest != NULL ? oldest->submitted : FOREVER);
}

static void on_fail(struct task *task)
{
	struct queue *queue = container_of(task, struct queue, fail);

	queue->has_failed = true;
	queue_schedule(queue);
}

static void on_stop(struct task *task)
{
	struct queue *queue = container_of(task, struct queue, stop);

	assert(list_is_empty(&queue->active));
	task_cancel(&queue->pump);
	loop_post(queue->main_loop, queue->stopped);
}

void queue_fail(struct queue *queue)
{
	loop_post(queue->loop, &queue->fail);
}

void queue_stop(struct queue *queue, struct task *stopped)
{
	queue->stopped = stopped;
	loop_post(queue->loop, &queue->stop);
}

int queue_init(struct queue *queue, const struct queue_setup *setup, struct error *error)
{
	size_t pool_bytes = setup->pool_bytes;
	unsigned depth = setup->depth;

	queue->pool = pages_map_at_random(pool_bytes + QUEUE_SCRATCH_BYTES, HUGE_PAGE_BYTES);
	if (queue->pool == NULL)
		return error_set(error, -ENOMEM,
				 "there is no memory for buffers; free some, or use fewer queues");
	queue->disk.submit = submit;
	queue->main_loop = setup->main_loop;
	queue->loop = setup->loop;
	queue->policy = setup->policy;
	queue->flush_tracker = setup->flush_tracker;
	queue->sampler = setup->sampler;
	queue->pool_bytes = pool_bytes;
	queue->depth = depth;
	queue->requests = allocate(depth * sizeof(*queue->requests));
	queue->pump.run = pump;
	queue->fail.run = on_fail;
	queue->stop.run = on_stop;
	queue->oldest_request = FOREVER;
	arena_init(&queue->bounces, pool_bytes);
	list_init(&queue->free_requests);
	list_init(&queue->unsent);
	list_init(&queue->uncut);
	list_init(&queue->active);
	for (unsigned tag = 0; tag < depth; tag++) {
		queue->requests[tag].sampled.write = &setup->sampler.writes[tag];
		list_append(&queue->free_requests, &queue->requests[tag].node);
	}
	return 0;
}

void queue_destroy(struct queue *queue)
{
	pages_unmap(queue->pool, queue->pool_bytes + QUEUE_SCRATCH_BYTES);
	arena_destroy(&queue->bounces);
	free(queue->requests);
}

/* All the queues, from the main loop. */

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
