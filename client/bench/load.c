#include "client/bench/load.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/base/random.h"

struct load_request {
	struct disk_op op;
	struct load *load;
	void *buffer;
	uint64_t submitted_at;
};

static uint64_t buffer_bytes(const struct load_plan *plan)
{
	return round_up(plan->block_bytes, (uint64_t)sysconf(_SC_PAGESIZE));
}

uint64_t load_pool_bytes(const struct load_plan *plan)
{
	return plan->depth * buffer_bytes(plan);
}

static uint64_t next_block(struct load *load)
{
	if (!load->plan.is_random)
		return load->cursor++ % load->plan.block_count;
	/* Marsaglia's xorshift: random_u64() would add a system call to each request. */
	load->cursor ^= load->cursor << 13;
	load->cursor ^= load->cursor >> 7;
	load->cursor ^= load->cursor << 17;
	return load->cursor % load->plan.block_count;
}

static void on_done(struct disk_op *op, int result);

static void submit(struct load_request *request, uint64_t now)
{
	struct load *load = request->load;

	request->submitted_at = now;
	request->op = (struct disk_op){
		.command = load->plan.command,
		.offset = next_block(load) * load->plan.block_bytes,
		.length = load->plan.block_bytes,
		.data = request->buffer,
		.done = on_done,
	};
	disk_submit(load->queue->disk, &request->op);
}

static void on_done(struct disk_op *op, int result)
{
	struct load_request *request = container_of(op, struct load_request, op);
	struct load *load = request->load;
	uint64_t now = clock_now();

	io_stats_count(&load->stats, op, result);
	histogram_add(&load->stats.total_time, now - request->submitted_at);
	if (result < 0 && load->result == 0) {
		load->result = result;
		load->failed_offset = op->offset;
		load->is_stopping = true;
	}
	if (!load->is_stopping)
		submit(request, now);
	else if (--load->busy_count == 0)
		loop_post(load->main_loop, &load->drained);
}

static void begin(struct task *task)
{
	struct load *load = container_of(task, struct load, begin);
	uint64_t now = clock_now();

	load->busy_count = load->plan.depth;
	for (unsigned i = 0; i < load->plan.depth; i++)
		submit(&load->requests[i], now);
}

static void halt(struct task *task)
{
	container_of(task, struct load, halt)->is_stopping = true;
}

void load_start(struct load *load, const struct load_plan *plan, struct volume_queue *queue,
		struct loop *main_loop)
{
	assert(plan->depth > 0 && load_pool_bytes(plan) <= queue->pool_bytes);
	load->plan = *plan;
	load->queue = queue;
	load->main_loop = main_loop;
	load->cursor = plan->is_random ? random_u64() | 1 : plan->first_block;
	load->begin.run = begin;
	load->halt.run = halt;
	load->requests = allocate(plan->depth * sizeof(*load->requests));
	for (unsigned i = 0; i < plan->depth; i++) {
		load->requests[i].load = load;
		load->requests[i].buffer = queue->pool + i * buffer_bytes(plan);
	}
	/* Some stores would make light work of zeroes. */
	if (plan->command == DISK_WRITE)
		random_fill(queue->pool, load_pool_bytes(plan));
	loop_post(queue->loop, &load->begin);
}

void load_stop(struct load *load)
{
	loop_post(load->queue->loop, &load->halt);
}

void load_destroy(struct load *load)
{
	free(load->requests);
}
