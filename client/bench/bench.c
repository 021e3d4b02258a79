#include "client/bench/bench.h"

#include <inttypes.h>
#include <json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/base/random.h"

/* What `bench` prints. */

static const struct {
	const char *name;
	double fraction;
} percentiles[] = {{"p50", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {"p99.9", 0.999}};

static double seconds(uint64_t duration)
{
	return (double)duration / (double)SECOND;
}

static double mebibytes_per_second(double iops, uint64_t block_bytes)
{
	return iops * (double)block_bytes / (double)MIB;
}

static double iops_of(const struct bench_result *result)
{
	return (double)result->request_count / seconds(result->duration);
}

/* Logs one line on the last `interval`, in which `request_count` requests ended. */
static void bench_log_progress(uint64_t elapsed, uint64_t interval, uint64_t request_count,
			       uint64_t block_bytes)
{
	double iops = (double)request_count / seconds(interval);

	log_info("%.0f s: %.0f IOPS, %.1f MiB/s", seconds(elapsed), iops,
		 mebibytes_per_second(iops, block_bytes));
}

void bench_print_text(const struct bench_result *result)
{
	printf("%s, %s at depth %u on %u queue%s: %" PRIu64 " requests in %.2f s\n",
	       result->pattern, size_text(result->block_bytes).text, result->depth,
	       result->queue_count, result->queue_count == 1 ? "" : "s", result->request_count,
	       seconds(result->duration));
	printf("IOPS       %.0f\n", iops_of(result));
	printf("bandwidth  %.1f MiB/s\n",
	       mebibytes_per_second(iops_of(result), result->block_bytes));
	printf("latency  ");
	for (size_t i = 0; i < ARRAY_LENGTH(percentiles); i++)
		printf("  %s %.1f us", percentiles[i].name,
		       (double)histogram_percentile(&result->latency, percentiles[i].fraction) /
			       (double)MICROSECOND);
	printf("\n");
}

static void add_number(struct json_object *object, const char *name, uint64_t value)
{
	json_object_object_add(object, name, json_object_new_uint64(value));
}

void bench_print_json(const struct bench_result *result)
{
	struct json_object *root = json_object_new_object();
	struct json_object *latency = json_object_new_object();

	json_object_object_add(root, "pattern", json_object_new_string(result->pattern));
	add_number(root, "block_bytes", result->block_bytes);
	add_number(root, "depth", result->depth);
	add_number(root, "queues", result->queue_count);
	add_number(root, "duration_ns", result->duration);
	add_number(root, "requests", result->request_count);
	json_object_object_add(root, "iops", json_object_new_double(iops_of(result)));
	add_number(root, "bytes_per_second",
		   (uint64_t)(iops_of(result) * (double)result->block_bytes));
	for (size_t i = 0; i < ARRAY_LENGTH(percentiles); i++)
		add_number(latency, percentiles[i].name,
			   histogram_percentile(&result->latency, percentiles[i].fraction));
	json_object_object_add(root, "latency_ns", latency);
	puts(json_object_to_json_string_ext(root,
					    JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED));
	json_object_put(root);
}

#define PROGRESS_INTERVAL SECOND

struct load_request {
	struct disk_op op;
	struct load *load;
	uint64_t issued_at;
};

static struct bench *bench_of(struct client *client)
{
	return container_of(client, struct bench, client);
}

/* On the workers. */

static uint64_t next_block(struct load *load)
{
	if (!load->bench->plan.is_random)
		return load->cursor++ % load->bench->block_count;
	/* Marsaglia's xorshift: random_u64() would add a system call to each request. */
	load->cursor ^= load->cursor << 13;
	load->cursor ^= load->cursor >> 7;
	load->cursor ^= load->cursor << 17;
	return load->cursor % load->bench->block_count;
}

static void issue(struct load_request *request, uint64_t now)
{
	struct load *load = request->load;

	request->op.offset = next_block(load) * request->op.length;
	request->issued_at = now;
	disk_submit(load->queue->disk, &request->op);
}

static void on_done(struct disk_op *op, int result)
{
	struct load_request *request = container_of(op, struct load_request, op);
	struct load *load = request->load;
	uint64_t now = clock_now();

	histogram_add(&load->latency, now - request->issued_at);
	counter_add(&load->request_count, 1);
	if (result < 0 && load->result == 0) {
		load->result = result;
		load->failed_offset = op->offset;
	}
	if (load->result == 0 && !load->bench->is_stopping)
		issue(request, now);
	else if (--load->in_flight_count == 0)
		loop_post(load->bench->client.service.main_loop, &load->drained);
}

static void start_load(struct task *task)
{
	struct load *load = container_of(task, struct load, start);

	load->in_flight_count = load->depth;
	for (unsigned i = 0; i < load->depth; i++)
		issue(&load->requests[i], clock_now());
}

/* On the main loop. */

static uint64_t count_requests(const struct bench *bench)
{
	uint64_t count = 0;

	for (unsigned i = 0; i < bench->load_count; i++)
		count += counter_get(&bench->loads[i].request_count);
	return count;
}

static void on_progress_due(struct timer *timer)
{
	struct bench *bench = container_of(timer, struct bench, progress);
	uint64_t now = clock_now(), count = count_requests(bench);

	bench_log_progress(now - bench->started_at, now - bench->progress_at,
			   count - bench->progress_count, bench->plan.block_bytes);
	bench->progress_at = now;
	bench->progress_count = count;
	timer_start(timer, bench->client.service.main_loop, PROGRESS_INTERVAL);
}

static void on_time_up(struct timer *timer)
{
	client_stop(&container_of(timer, struct bench, end)->client);
}

static void report_failure(struct bench *bench, const struct load *load)
{
	struct client_session_status status = client_session_status(bench->client.session);
	struct error error;

	error_set(&error, load->result, "a %s at offset %" PRIu64 " failed (%s); %s",
		  bench->plan.command == DISK_READ ? "read" : "write", load->failed_offset,
		  strerror(-load->result),
		  status.state == CLIENT_SESSION_FAILED ? status.last_error->text
							: "see the server's log");
	client_abort(&bench->client, &error);
}

static void on_drained(struct task *task)
{
	struct load *load = container_of(task, struct load, drained);
	struct bench *bench = load->bench;

	if (load->result < 0 && bench->client.service.exit_status == EXIT_OK)
		report_failure(bench, load);
	histogram_merge(&bench->result.latency, &load->latency);
	if (--bench->running_count > 0)
		return;
	bench->result.queue_count = bench->load_count;
	bench->result.duration = clock_now() - bench->started_at;
	bench->result.request_count = count_requests(bench);
	if (bench->stopped != NULL)
		loop_post(bench->client.service.main_loop, bench->stopped);
}

/* The front end. */

/* The first queues take the remainder of the depth. */
static int prepare_load(struct bench *bench, unsigned index, struct error *error)
{
	const struct bench_plan *plan = &bench->plan;
	const struct volume_queue *queue = &bench->client.volume->queues[index];
	uint64_t stride = round_up(plan->block_bytes, (uint64_t)sysconf(_SC_PAGESIZE));
	unsigned count = bench->load_count;
	unsigned depth = plan->depth / count + (index < plan->depth % count);
	struct load *load = &bench->loads[index];

	if (depth * stride > queue->pool_bytes)
		return error_set(error, -EINVAL,
				 "this load needs %s on a queue, and each has %s; lower --depth or "
				 "--block-size, or raise --queues",
				 size_text(depth * stride).text, size_text(queue->pool_bytes).text);
	/* Not zeroes, which some backends need not store. */
	if (plan->command == DISK_WRITE)
		random_fill(queue->pool, depth * stride);
	*load = (struct load){
		.bench = bench,
		.queue = queue,
		.requests = allocate(depth * sizeof(*load->requests)),
		.depth = depth,
		.cursor = plan->is_random ? random_u64() | 1 : bench->block_count / count * index,
		.start.run = start_load,
		.drained.run = on_drained,
	};
	for (unsigned i = 0; i < depth; i++)
		load->requests[i] = (struct load_request){
			.op.command = plan->command,
			.op.length = plan->block_bytes,
			.op.data = queue->pool + i * stride,
			.op.done = on_done,
			.load = load,
		};
	return 0;
}

static int prepare_loads(struct client *client, struct error *error)
{
	struct bench *bench = bench_of(client);
	const struct volume *volume = client->volume;
	int err = 0;

	bench->block_count = volume->size / bench->plan.block_bytes;
	bench->load_count = (unsigned)min_u64(volume->queue_count, bench->plan.depth);
	if (bench->plan.command == DISK_WRITE && volume->is_read_only)
		return error_set(error, -EROFS, "%s is read-only; choose a read --pattern",
				 volume->name);
	if (bench->block_count == 0)
		return error_set(error, -EINVAL, "%s holds only %s; lower --block-size",
				 volume->name, size_text(volume->size).text);
	for (unsigned i = 0; i < bench->load_count && err == 0; i++)
		err = prepare_load(bench, i, error);
	return err;
}

static void start(struct client *client)
{
	struct bench *bench = bench_of(client);
	struct loop *main_loop = client->service.main_loop;

	bench->started_at = bench->progress_at = loop_update_now(main_loop);
	bench->running_count = bench->load_count;
	for (unsigned i = 0; i < bench->load_count; i++)
		loop_post(bench->loads[i].queue->loop, &bench->loads[i].start);
	bench->progress.expired = on_progress_due;
	bench->end.expired = on_time_up;
	timer_start(&bench->progress, main_loop, PROGRESS_INTERVAL);
	timer_start(&bench->end, main_loop, bench->plan.duration);
}

static void stop(struct client *client, struct task *done)
{
	struct bench *bench = bench_of(client);

	timer_stop(&bench->progress);
	timer_stop(&bench->end);
	bench->is_stopping = true;
	bench->stopped = done;
	if (bench->running_count == 0)
		loop_post(client->service.main_loop, done);
}

static void finish(struct client *client, bool has_ended)
{
	for (unsigned i = 0; i < VOLUME_QUEUES_MAX; i++)
		free(bench_of(client)->loads[i].requests);
}

const struct front_end bench_front_end = {
	.open = prepare_loads,
	.start = start,
	.stop = stop,
	.finish = finish,
	.variable = "export",
};
