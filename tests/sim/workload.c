/* The application: a few callers on each queue, all working on the same few blocks. */
#include "tests/sim/client_host.h"
#include "tests/sim/tally.h"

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

/* Requests in flight meet each change, and must not notice. */
static void switch_registration(struct task *task)
{
	struct client_host *host = container_of(task, struct client_host, switch_registration);
	struct error error;

	if (host->is_registering || host->state != CLIENT_READY)
		return;

	int err = host->is_registered
			  ? client_session_unregister(host->session, host->memory.base, &error)
			  : client_session_register(host->session, host->memory, &error);

	require(err == 0, "%s", error.text);
	host->is_registering = true;
	host->is_registered = !host->is_registered;
}

void workload_on_registered(void *context, int result, const struct error *error)
{
	struct client_host *host = context;

	require(host->is_registering, "a registration ends twice");
	tally(TALLY_BUFFERS_REGISTERED, host->is_registered && result == 0);
	host->is_registering = false;
	loop_post(host->process->main_loop, &host->review);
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
	if (host->memory.base != NULL && chance_one_in(host->is_registered ? 32 : 8))
		loop_post(host->process->main_loop, &host->switch_registration);
	if (host->state == CLIENT_DRAINING)
		loop_post(host->process->main_loop, &host->review);
}

static void on_submit(struct task *task)
{
	struct caller *caller = container_of(task, struct caller, submit);
	struct disk_op *chosen = &caller->host->chosen;

	caller->op = (struct disk_op){.data = caller->buffer, .done = on_done};
	if (chosen->length > 0) {
		caller->op.command = chosen->command;
		caller->op.offset = chosen->offset;
		caller->op.length = chosen->length;
		chosen->length = 0;
	} else {
		choose_op(&caller->op, caller->host->plan.is_writer);
	}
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

void workload_add_one(struct client_host *host, enum disk_command command, unsigned block)
{
	host->chosen = (struct disk_op){.command = command,
					.offset = (uint64_t)block * medium.block_bytes,
					.length = medium.block_bytes};
	workload_add(host, 1);
}

void workload_begin(struct client_host *host)
{
	const struct volume *volume = client_session_volume(host->session);

	host->switch_registration = (struct task){.run = switch_registration};
	if (chance_one_in(2)) {
		host->memory.size = volume->queues[0].pool_bytes;
		host->memory.base = pages_map(host->memory.size);
	}
	host->caller_count = (unsigned)chance_between(1, CALLERS_MAX);
	for (unsigned i = 0; i < host->caller_count; i++) {
		const struct volume_queue *queue = &volume->queues[i % volume->queue_count];
		uint8_t *memory = host->memory.base ?: queue->pool;

		host->callers[i] = (struct caller){
			.host = host,
			.queue = queue,
			.buffer = memory + i * (queue->pool_bytes / CALLERS_MAX),
			.submit.run = on_submit,
		};
	}
	workload_add(host, 0);
}

void workload_end(struct client_host *host)
{
	if (host->memory.base != NULL)
		pages_unmap(host->memory.base, host->memory.size);
}
