/* The application: a few callers on each queue, all working on the same few blocks. */
#include "tests/sim/client_host.h"

static enum disk_command choose_command(bool is_writer)
{
	if (chance_one_in(16))
		return CHANCE_PICK(DISK_EXTENTS, DISK_CACHE, is_writer ? DISK_TRIM : DISK_FLUSH);
	if (!is_writer || chance_one_in(3))
		return DISK_READ;
	return chance_one_in(4) ? CHANCE_PICK(DISK_FLUSH, DISK_FLUSH, DISK_ZERO) : DISK_WRITE;
}

static void choose_op(struct disk_op *op, bool is_writer)
{
	uint64_t count = chance_between(1, chance_one_in(4) ? OPERATION_BLOCKS_MAX : 2);

	op->command = choose_command(is_writer);
	if (disk_command_modifies(op->command) && chance_one_in(6))
		op->flags = DISK_FUA;
	if (op->command == DISK_EXTENTS)
		op->extent_count = 4;
	if (op->command != DISK_FLUSH) {
		op->offset = chance_below(medium.block_count - count + 1) * medium.block_bytes;
		op->length = (uint32_t)count * medium.block_bytes;
	}
}

static void wake(struct caller *caller)
{
	struct client_host *host = caller->host;

	if (caller->is_busy || host->operations_left == 0)
		return;
	caller->is_busy = true;
	host->busy_count++;
	host->operations_left--;
	loop_post(caller->queue->loop, &caller->submit);
}

static void on_done(struct disk_op *op, int result)
{
	struct caller *caller = container_of(op, struct caller, op);
	struct client_host *host = caller->host;

	require(loop_is_current(caller->queue->loop), "an operation completes on another thread");
	require(result < 0 || !caller->has_seen_failure, "promise 4: %s works again after failing",
		host->life->name);
	model_complete(caller->operation, op, result);
	caller->has_seen_failure = result < 0;
	caller->is_busy = false;
	host->busy_count--;
	wake(caller);
	if (host->state == CLIENT_DRAINING)
		loop_post(host->process->main_loop, &host->review);
}

static void on_submit(struct task *task)
{
	struct caller *caller = container_of(task, struct caller, submit);

	caller->op = (struct disk_op){.data = caller->buffer, .done = on_done};
	choose_op(&caller->op, caller->host->plan.is_writer);
	caller->operation = model_submit(caller->host->life, &caller->op);
	disk_submit(caller->queue->disk, &caller->op);
}

void workload_add(struct client_host *host, unsigned operation_count)
{
	if (host->state != CLIENT_STARTING && host->state != CLIENT_READY)
		return;
	host->operations_left += operation_count;
	for (unsigned i = 0; i < host->caller_count; i++)
		wake(&host->callers[i]);
}

void workload_begin(struct client_host *host)
{
	const struct volume *volume = &host->session->volume;

	host->caller_count = (unsigned)chance_between(1, CALLERS_MAX);
	for (unsigned i = 0; i < host->caller_count; i++) {
		const struct volume_queue *queue = &volume->queues[i % volume->queue_count];

		host->callers[i] = (struct caller){
			.host = host,
			.queue = queue,
			.buffer = queue->pool + i * (queue->pool_bytes / CALLERS_MAX),
			.submit.run = on_submit,
		};
	}
	workload_add(host, 0);
}
