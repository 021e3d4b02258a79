/* `bench`: load straight on the session, with no NBD and no kernel device before it. */
#include <inttypes.h>
#include <string.h>

#include "client/admin/admin.h"
#include "client/bench/load.h"
#include "client/bench/report.h"
#include "client/client.h"
#include "client/cmd/commands.h"
#include "common/base/quantity.h"

#define PROGRESS_INTERVAL SECOND

enum pattern {
	PATTERN_RANDREAD,
	PATTERN_RANDWRITE,
	PATTERN_READ,
	PATTERN_WRITE,
};

static const struct {
	const char *name;
	enum disk_command command;
	bool is_random;
} patterns[] = {
	[PATTERN_RANDREAD] = {"randread", DISK_READ, true},
	[PATTERN_RANDWRITE] = {"randwrite", DISK_WRITE, true},
	[PATTERN_READ] = {"read", DISK_READ, false},
	[PATTERN_WRITE] = {"write", DISK_WRITE, false},
};

struct bench_settings {
	enum pattern pattern;
	uint64_t block_bytes;
	unsigned depth;
	uint64_t duration;
	bool may_overwrite;
	bool is_json;
};

struct bench_queue {
	struct load load;
	struct bench *bench;
};

struct bench {
	struct client client;
	struct bench_settings settings;
	struct bench_queue queues[VOLUME_QUEUES_MAX];
	unsigned queue_count, drained_count;
	bool has_failed;
	uint64_t started_at, drained_at;
	uint64_t progress_at, progress_count; /* as of the last line of progress */
	struct timer progress, end;
	struct task *stopped;
};

#define FIELD(name) .offset = offsetof(struct bench_settings, name)

static const struct option_spec bench_options[] = {
	{"pattern", "randread|randwrite|read|write", "the load (default: randread)", option_choice,
	 FIELD(pattern)},
	{"block-size", "SIZE", "of each request (default: 4K)", option_size, FIELD(block_bytes)},
	{"depth", "N", "requests in flight, over all queues (default: 32)", option_number,
	 FIELD(depth), 1, 65536},
	{"duration", "TIME", "how long to run (default: 10s)", option_duration, FIELD(duration)},
	{"overwrite", NULL, "let a write pattern destroy the export's data", option_switch,
	 FIELD(may_overwrite)},
	{"json", NULL, "print the result as JSON", option_switch, FIELD(is_json)},
	{0},
};

static enum disk_command command_of(const struct bench_settings *settings)
{
	return patterns[settings->pattern].command;
}

static uint64_t count_requests(const struct bench *bench)
{
	enum disk_command command = command_of(&bench->settings);
	uint64_t count = 0;

	for (unsigned i = 0; i < bench->queue_count; i++)
		count += counter_get(&bench->queues[i].load.stats.op_counts[command]);
	return count;
}

static void on_progress_due(struct timer *timer)
{
	struct bench *bench = container_of(timer, struct bench, progress);
	uint64_t now = clock_now(), count = count_requests(bench);

	bench_log_progress(now - bench->started_at, now - bench->progress_at,
			   count - bench->progress_count, bench->settings.block_bytes);
	bench->progress_at = now;
	bench->progress_count = count;
	timer_start(timer, bench->client.service.main_loop, PROGRESS_INTERVAL);
}

static void on_time_up(struct timer *timer)
{
	client_stop(&container_of(timer, struct bench, end)->client);
}

static void fail(struct bench *bench, const struct load *load)
{
	struct error error;

	error_set(&error, load->result,
		  "a %s at offset %" PRIu64 " failed: %s; see the lines above and the server's log",
		  load->plan.command == DISK_WRITE ? "write" : "read", load->failed_offset,
		  strerror(-load->result));
	bench->has_failed = true;
	service_fail(&bench->client.service, &error);
	client_stop(&bench->client);
}

static void on_drained(struct task *task)
{
	struct bench_queue *queue = container_of(task, struct bench_queue, load.drained);
	struct bench *bench = queue->bench;

	if (queue->load.result < 0 && !bench->has_failed)
		fail(bench, &queue->load);
	if (++bench->drained_count < bench->queue_count)
		return;
	bench->drained_at = clock_now();
	loop_defer(bench->client.service.main_loop, bench->stopped);
}

/* The first queues take what does not divide, so none needs more of its pool than queue 0. */
static struct load_plan plan_queue(const struct bench_settings *settings, uint64_t export_bytes,
				   unsigned index, unsigned count)
{
	uint64_t block_count = export_bytes / settings->block_bytes;

	return (struct load_plan){
		.command = command_of(settings),
		.is_random = patterns[settings->pattern].is_random,
		.block_bytes = (uint32_t)settings->block_bytes,
		.block_count = block_count,
		.first_block = block_count / count * index,
		.depth = settings->depth / count + (index < settings->depth % count),
	};
}

static int check_volume(const struct volume *volume, const struct load_plan *plan,
			struct error *error)
{
	if (plan->command == DISK_WRITE && volume->is_read_only)
		return error_set(error, -EROFS, "%s is read-only; choose a read --pattern",
				 volume->name);
	if (plan->block_count == 0)
		return error_set(error, -EINVAL, "%s holds only %s; lower --block-size",
				 volume->name, size_text(volume->size).text);
	if (load_pool_bytes(plan) > volume->queues[0].pool_bytes)
		return error_set(error, -EINVAL,
				 "this load needs %s on a queue, and each has %s; lower --depth or "
				 "--block-size, or raise --queues",
				 size_text(load_pool_bytes(plan)).text,
				 size_text(volume->queues[0].pool_bytes).text);
	return 0;
}

static int start_load(struct client *client, struct error *error)
{
	struct bench *bench = container_of(client, struct bench, client);
	struct volume *volume = client_session_volume(client->session);
	struct loop *main_loop = client->service.main_loop;
	unsigned count = (unsigned)min_u64(volume->queue_count, bench->settings.depth);
	struct load_plan plan = plan_queue(&bench->settings, volume->size, 0, count);
	int err = check_volume(volume, &plan, error);

	if (err < 0)
		return err;
	bench->queue_count = count;
	bench->started_at = bench->progress_at = clock_now();
	for (unsigned i = 0; i < count; i++) {
		struct bench_queue *queue = &bench->queues[i];

		plan = plan_queue(&bench->settings, volume->size, i, count);
		queue->bench = bench;
		queue->load.drained.run = on_drained;
		load_start(&queue->load, &plan, &volume->queues[i], main_loop);
	}
	bench->progress.expired = on_progress_due;
	bench->end.expired = on_time_up;
	timer_start(&bench->progress, main_loop, PROGRESS_INTERVAL);
	timer_start(&bench->end, main_loop, bench->settings.duration);
	client_ready(client, "export", volume->name);
	return 0;
}

static void stop_load(struct client *client, struct task *stopped)
{
	struct bench *bench = container_of(client, struct bench, client);

	bench->stopped = stopped;
	timer_stop(&bench->progress);
	timer_stop(&bench->end);
	for (unsigned i = 0; i < bench->queue_count; i++)
		load_stop(&bench->queues[i].load);
}

static void print_result(const struct bench *bench)
{
	struct io_stats sum = {0};

	for (unsigned i = 0; i < bench->queue_count; i++)
		io_stats_merge(&sum, &bench->queues[i].load.stats);

	const struct bench_result result = {
		.pattern = patterns[bench->settings.pattern].name,
		.block_bytes = bench->settings.block_bytes,
		.depth = bench->settings.depth,
		.queue_count = bench->queue_count,
		.duration = bench->drained_at - bench->started_at,
		.request_count = count_requests(bench),
		.latency = &sum.total_time,
	};

	if (bench->settings.is_json)
		bench_print_json(&result);
	else
		bench_print_text(&result);
}

static int check_settings(const struct bench_settings *settings,
			  const struct client_settings *client, struct error *error)
{
	bool is_write = command_of(settings) == DISK_WRITE;

	if (settings->block_bytes == 0 || settings->block_bytes > CLIENT_POOL_BYTES_DEFAULT)
		return error_set(error, -EINVAL, "--block-size is out of range; give 1 to %s",
				 size_text(CLIENT_POOL_BYTES_DEFAULT).text);
	if (settings->duration == 0)
		return error_set(error, -EINVAL, "--duration is zero; give a time such as 10s");
	if (client->service.run != NULL)
		return error_set(error, -EINVAL, "bench serves nothing to a command; drop --run");
	if (is_write && client->is_read_only)
		return error_set(error, -EINVAL,
				 "a --read-only client cannot write; choose a read --pattern");
	if (is_write && !settings->may_overwrite)
		return error_set(error, -EINVAL,
				 "--pattern %s destroys the export's data; add --overwrite if you "
				 "can spare it",
				 patterns[settings->pattern].name);
	return 0;
}

static int parse(const struct command *command, int argc, char **argv, struct bench *bench,
		 struct error *error)
{
	struct client_settings *settings = &bench->client.settings;
	const struct option_group groups[] = {
		{bench_options, &bench->settings}, CLIENT_OPTION_GROUPS(settings), {0}};

	client_settings_init(settings);
	bench->settings = (struct bench_settings){
		.block_bytes = 4 * KIB, .depth = 32, .duration = 10 * SECOND};

	struct operands targets = command_parse(command, argc, argv, groups, 1, WIRE_PATHS_MAX);
	int err = check_settings(&bench->settings, settings, error);

	settings->is_read_only = command_of(&bench->settings) == DISK_READ;
	return err < 0 ? err : client_settings_finish(settings, targets, error);
}

static int run_bench(const struct command *command, int argc, char **argv)
{
	static const struct front_end front_end = {
		.pool_bytes = CLIENT_POOL_BYTES_DEFAULT,
		.start = start_load,
		.stop = stop_load,
	};
	struct bench bench = {.client = {.front_end = &front_end, .handlers = client_handlers}};
	struct error error;

	if (parse(command, argc, argv, &bench, &error) < 0)
		return command_misused(command, &error);

	int status = client_run(&bench.client);

	if (status == EXIT_OK && bench.queue_count > 0)
		print_result(&bench);
	for (unsigned i = 0; i < bench.queue_count; i++)
		load_destroy(&bench.queues[i].load);
	return status;
}

const struct command bench_command = {
	.name = "bench",
	.operands = "TARGET...",
	.summary = "Measure the transport, with no block device before it",
	.examples = "rdma-nbd-client bench storage1\n"
		    "rdma-nbd-client bench storage1 --pattern read --block-size 1M --depth 4\n"
		    "rdma-nbd-client bench storage1/scratch --pattern randwrite --overwrite\n",
	.run = run_bench,
};
