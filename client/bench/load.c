#include "client/bench/load.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/pages.h"
#include "common/base/random.h"
#include "common/base/thread.h"

struct load_request {
	struct rdma_nbd_request request;
	uint64_t issued_at;
};

static uint64_t request_bytes(const struct load_plan *plan)
{
	return round_up(plan->block_bytes, (uint64_t)sysconf(_SC_PAGESIZE));
}

uint64_t load_buffer_bytes(const struct load_plan *plan)
{
	return plan->depth * request_bytes(plan);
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

static void issue(struct load *load, struct rdma_nbd_request *request, uint64_t now)
{
	request->offset = next_block(load) * load->plan.block_bytes;
	container_of(request, struct load_request, request)->issued_at = now;
}

static void note_failure(struct load *load, int code)
{
	if (load->result == 0)
		load->result = error_set(&load->error, code, "%s", rdma_nbd_last_error());
	load_stop(load);
}

/* A load that is deeper than its queue keeps the rest for later. */
static void submit_ready(struct load *load)
{
	int count = rdma_nbd_submit(load->queue, load->ready, load->ready_count);

	if (count < 0) {
		note_failure(load, count);
		return;
	}
	load->held_count += (unsigned)count;
	load->ready_count -= (unsigned)count;
	memmove(load->ready, load->ready + count, load->ready_count * sizeof(void *));
}

static void reap(struct load *load)
{
	struct rdma_nbd_request **ended = load->ready + load->ready_count;
	int count;

	do
		count = rdma_nbd_poll(load->queue, ended, load->held_count,
				      load->plan.always_spins ? 0 : -1);
	while (count == 0);
	assert(count > 0);

	uint64_t now = clock_now();

	for (int i = 0; i < count; i++) {
		const struct load_request *own =
			container_of(ended[i], struct load_request, request);

		if (ended[i]->result < 0 && load->result == 0)
			note_failure(load, rdma_nbd_check(load->handle, ended[i]));
		histogram_add(&load->latency, now - own->issued_at);
		issue(load, ended[i], now);
	}
	counter_add(&load->request_count, (unsigned)count);
	load->held_count -= (unsigned)count;
	load->ready_count += (unsigned)count;
}

static void *run(void *argument)
{
	struct load *load = argument;

	for (unsigned i = 0; i < load->ready_count; i++)
		issue(load, load->ready[i], clock_now());
	submit_ready(load);
	while (load->held_count > 0) {
		reap(load);
		if (!atomic_load(&load->is_stopping))
			submit_ready(load);
	}
	loop_post(load->main_loop, &load->drained);
	return NULL;
}

int load_prepare(struct load *load, unsigned queue_index, struct error *error)
{
	const struct load_plan *plan = &load->plan;
	int err = rdma_nbd_get_queue(load->handle, queue_index, &load->queue);

	if (err < 0)
		return error_set(error, err, "%s", rdma_nbd_last_error());
	load->buffers = pages_map(load_buffer_bytes(plan));
	if (load->buffers == NULL)
		return error_set(error, -ENOMEM, "there is no memory for buffers; lower --depth");
	/* Some backends would make light work of zeroes. */
	if (plan->command == RDMA_NBD_CMD_WRITE)
		random_fill(load->buffers, load_buffer_bytes(plan));
	if (rdma_nbd_register(load->handle, load->buffers, load_buffer_bytes(plan)) < 0)
		log_warning("the figures include a copy of the data: %s", rdma_nbd_last_error());

	load->cursor = plan->is_random ? random_u64() | 1 : plan->first_block;
	load->requests = allocate(plan->depth * sizeof(*load->requests));
	load->ready = allocate(plan->depth * sizeof(void *));
	for (unsigned i = 0; i < plan->depth; i++) {
		load->requests[i].request = (struct rdma_nbd_request){
			.struct_size = sizeof(struct rdma_nbd_request),
			.command = plan->command,
			.length = plan->block_bytes,
			.data = load->buffers + i * request_bytes(plan),
		};
		load->ready[load->ready_count++] = &load->requests[i].request;
	}
	return 0;
}

int load_start(struct load *load, struct error *error)
{
	return thread_start(&load->thread, "worker", run, load, error);
}

void load_stop(struct load *load)
{
	atomic_store(&load->is_stopping, true);
}

void load_join(struct load *load)
{
	pthread_join(load->thread, NULL);
}

void load_destroy(struct load *load)
{
	pages_unmap(load->buffers, load_buffer_bytes(&load->plan));
	free(load->requests);
	free(load->ready);
}
