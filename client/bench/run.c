#include "client/bench/run.h"

#include <stdlib.h>

#include "client/admin/set_request.h"
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/log_output.h"

#define PROGRESS_INTERVAL SECOND
/* How long a stop waits for a server that is away. */
#define STOP_TIMEOUT (10 * SECOND)

enum bench_state {      /* what it waits for; it only moves down this list */
	BENCH_STARTING, /* the server */
	BENCH_RUNNING,  /* the end of its time */
	BENCH_DRAINING, /* the requests in flight */
	BENCH_CLOSING,  /* the last flush */
};

struct bench_queue {
	struct load load;
	struct bench *bench;
};

struct bench {
	const struct bench_plan *plan;
	struct service service;
	struct rdma_nbd *handle;
	enum bench_state state;
	uint64_t reconnect_timeout;
	struct task changed;
	struct bench_queue queues[RDMA_NBD_QUEUES_MAX];
	unsigned started_count, drained_count;
	uint64_t started_at, drained_at;
	uint64_t progress_at, progress_count; /* as of the last line of progress */
	struct timer progress, end, stop_deadline;
	struct blocking_call shutdown;
};

static int library_error(int code, struct error *error)
{
	return code < 0 ? error_set(error, code, "%s", rdma_nbd_last_error()) : 0;
}

static void note_failure(struct bench *bench, const struct error *error)
{
	if (bench->service.exit_status == EXIT_OK)
		service_fail(&bench->service, error);
}

static int set_reconnect_timeout(struct bench *bench, uint64_t timeout, struct error *error)
{
	uint64_t ms = timeout == FOREVER ? RDMA_NBD_FOREVER : timeout / MILLISECOND;

	bench->reconnect_timeout = timeout;
	return library_error(rdma_nbd_set_reconnect_timeout(bench->handle, ms), error);
}

/* Stopping. */

static int shut_down(struct blocking_call *call, struct error *error)
{
	struct bench *bench = container_of(call, struct bench, shutdown);

	return library_error(rdma_nbd_shutdown(bench->handle), error);
}

static void on_shut_down(struct blocking_call *call, int result, const struct error *error)
{
	struct bench *bench = container_of(call, struct bench, shutdown);

	if (result < 0)
		note_failure(bench, error);
	timer_stop(&bench->stop_deadline);
	loop_stop(bench->service.main_loop);
}

static void on_stop_deadline(struct timer *timer)
{
	struct bench *bench = container_of(timer, struct bench, stop_deadline);
	struct error ignored;

	set_reconnect_timeout(bench, min_u64(bench->reconnect_timeout, STOP_TIMEOUT), &ignored);
}

static void stop(struct bench *bench)
{
	struct loop *main_loop = bench->service.main_loop;

	if (bench->state < BENCH_DRAINING) {
		bench->state = BENCH_DRAINING;
		timer_stop(&bench->progress);
		timer_stop(&bench->end);
		timer_start(&bench->stop_deadline, main_loop, STOP_TIMEOUT);
		for (unsigned i = 0; i < bench->started_count; i++)
			load_stop(&bench->queues[i].load);
	}
	if (bench->state == BENCH_DRAINING && bench->drained_count == bench->started_count) {
		bench->state = BENCH_CLOSING;
		bench->drained_at = clock_now();
		blocking_call_start(&bench->shutdown, main_loop, shut_down, on_shut_down);
	}
}

static void on_drained(struct task *task)
{
	struct bench_queue *queue = container_of(task, struct bench_queue, load.drained);

	load_join(&queue->load);
	if (queue->load.result < 0)
		note_failure(queue->bench, &queue->load.error);
	queue->bench->drained_count++;
	stop(queue->bench);
}

static void on_time_up(struct timer *timer)
{
	stop(container_of(timer, struct bench, end));
}

static void on_stop_asked(struct service *service)
{
	struct bench *bench = container_of(service, struct bench, service);

	if (service->stop_count > 1)
		rdma_nbd_abort(bench->handle);
	stop(bench);
}

/* The load. */

static uint64_t count_requests(const struct bench *bench)
{
	uint64_t count = 0;

	for (unsigned i = 0; i < bench->started_count; i++)
		count += counter_get(&bench->queues[i].load.request_count);
	return count;
}

static void on_progress_due(struct timer *timer)
{
	struct bench *bench = container_of(timer, struct bench, progress);
	uint64_t now = clock_now(), count = count_requests(bench);

	bench_log_progress(now - bench->started_at, now - bench->progress_at,
			   count - bench->progress_count, bench->plan->load.block_bytes);
	bench->progress_at = now;
	bench->progress_count = count;
	timer_start(timer, bench->service.main_loop, PROGRESS_INTERVAL);
}

/* The first queues take what does not divide, so none needs more memory than queue 0. */
static struct load_plan plan_queue(struct load_plan plan, uint64_t export_bytes, unsigned index,
				   unsigned count)
{
	plan.block_count = export_bytes / plan.block_bytes;
	plan.first_block = plan.block_count / count * index;
	plan.depth = plan.depth / count + (index < plan.depth % count);
	return plan;
}

static int check_load(const struct rdma_nbd_info *info, const struct load_plan *plan,
		      struct error *error)
{
	if (plan->command == RDMA_NBD_CMD_WRITE && info->is_read_only)
		return error_set(error, -EROFS, "%s is read-only; choose a read --pattern",
				 info->export_name);
	if (plan->block_count == 0)
		return error_set(error, -EINVAL, "%s holds only %s; lower --block-size",
				 info->export_name, size_text(info->size).text);
	if (load_buffer_bytes(plan) > BENCH_QUEUE_BYTES_MAX)
		return error_set(error, -EINVAL,
				 "this load needs %s on a queue, and each has %s; lower --depth or "
				 "--block-size, or raise --queues",
				 size_text(load_buffer_bytes(plan)).text,
				 size_text(BENCH_QUEUE_BYTES_MAX).text);
	return 0;
}

static int start_load(struct bench *bench, const struct rdma_nbd_info *info, struct error *error)
{
	struct loop *main_loop = bench->service.main_loop;
	unsigned count = (unsigned)min_u64(info->queues, bench->plan->load.depth);
	int err = 0;

	for (unsigned i = 0; i < count && err == 0; i++) {
		struct load *load = &bench->queues[i].load;

		bench->queues[i].bench = bench;
		load->plan = plan_queue(bench->plan->load, info->size, i, count);
		load->handle = bench->handle;
		load->main_loop = main_loop;
		load->drained.run = on_drained;
		err = check_load(info, &load->plan, error);
		if (err == 0)
			err = load_prepare(load, i, error);
	}
	bench->started_at = bench->progress_at = clock_now();
	while (err == 0 && bench->started_count < count) {
		err = load_start(&bench->queues[bench->started_count].load, error);
		bench->started_count += err == 0;
	}
	if (err < 0)
		return err;

	/* The loop's clock has stood still while the buffers were registered. */
	uint64_t lag = bench->started_at - loop_now(main_loop);

	bench->state = BENCH_RUNNING;
	timer_start(&bench->progress, main_loop, lag + PROGRESS_INTERVAL);
	timer_start(&bench->end, main_loop, time_add(lag, bench->plan->duration));
	return service_ready(&bench->service, "export", info->export_name, error);
}

/* The library's callbacks. */

static void review(struct task *task)
{
	struct bench *bench = container_of(task, struct bench, changed);
	struct rdma_nbd_info info = {.struct_size = sizeof(info)};
	struct error error;

	if (bench->state != BENCH_STARTING || rdma_nbd_get_info(bench->handle, &info) < 0)
		return;
	/* The shutdown gives the reason for a failed start. */
	if (info.state == RDMA_NBD_FAILED) {
		stop(bench);
	} else if (start_load(bench, &info, &error) < 0) {
		note_failure(bench, &error);
		stop(bench);
	}
}

static void on_changed(void *context, const struct rdma_nbd_info *info)
{
	struct bench *bench = context;

	loop_post(bench->service.main_loop, &bench->changed);
}

/* The library has escaped the line, and log_line() would send it back there. */
static void on_log(void *context, enum rdma_nbd_log_level level, const char *line)
{
	static const enum log_level levels[] = {
		[RDMA_NBD_LOG_INFO] = LOG_LEVEL_INFO,
		[RDMA_NBD_LOG_WARNING] = LOG_LEVEL_WARNING,
		[RDMA_NBD_LOG_ERROR] = LOG_LEVEL_ERROR,
	};

	log_output.write(&log_output, levels[level], line);
}

/* The control socket. */

static void handle_status(void *context, struct control_call *call, json_object *request)
{
	struct bench *bench = context;
	struct error error;
	char *json;

	if (library_error(rdma_nbd_get_status(bench->handle, &json), &error) < 0) {
		control_refuse(call, &error);
		return;
	}
	control_answer_status(call, json_tokener_parse(json));
	free(json);
}

static void handle_set(void *context, struct control_call *call, json_object *request)
{
	struct bench *bench = context;
	struct rdma_nbd_info info = {.struct_size = sizeof(info)};
	bool has_failed =
		rdma_nbd_get_info(bench->handle, &info) == 0 && info.state == RDMA_NBD_FAILED;
	struct error error;
	uint64_t timeout;
	int err = set_request_read(request, has_failed ? "see its log" : NULL, &timeout, &error);

	if (err == 0)
		err = set_reconnect_timeout(bench, timeout, &error);
	if (err < 0)
		control_refuse(call, &error);
	else
		control_answer(call, NULL);
}

/* The whole. */

static int start(struct bench *bench, struct error *error)
{
	static const struct service_events events = {.stop = on_stop_asked};
	static const struct control_handler handlers[] = {
		{"status", handle_status}, {"set", handle_set}, {0}};
	const struct bench_plan *plan = bench->plan;
	struct rdma_nbd_options options = plan->options;
	int err = service_open(&bench->service, &plan->service, &events, error);

	options.flags |= RDMA_NBD_OPEN_ASYNC;
	options.more_targets = plan->targets + 1;
	options.log = on_log;
	options.changed = on_changed;
	options.context = bench;
	if (err == 0)
		err = service_check_pidfile(&plan->service, error);
	if (err == 0)
		err = service_listen(&bench->service, "client", handlers, bench, error);
	if (err == 0)
		err = library_error(rdma_nbd_open(plan->targets[0], &options, &bench->handle),
				    error);
	return err < 0 ? err : set_reconnect_timeout(bench, plan->reconnect_timeout, error);
}

int bench_run(const struct bench_plan *plan, struct bench_result *result)
{
	struct bench bench = {
		.plan = plan,
		.changed.run = review,
		.progress.expired = on_progress_due,
		.end.expired = on_time_up,
		.stop_deadline.expired = on_stop_deadline,
	};
	struct error error;

	if (start(&bench, &error) < 0)
		note_failure(&bench, &error);
	else
		loop_run(bench.service.main_loop);
	rdma_nbd_close(bench.handle);
	result->queue_count = bench.started_count;
	result->duration = bench.drained_at - bench.started_at;
	result->request_count = count_requests(&bench);
	for (unsigned i = 0; i < RDMA_NBD_QUEUES_MAX; i++) {
		histogram_merge(&result->latency, &bench.queues[i].load.latency);
		load_destroy(&bench.queues[i].load);
	}
	return service_close(&bench.service);
}
