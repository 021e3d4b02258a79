/* `bench`: load straight on the session's queues, with no NBD and no kernel device before it. */
#include "client/bench/bench.h"
#include "client/cmd/commands.h"
#include "common/base/quantity.h"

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

static int check_settings(const struct bench_settings *settings,
			  const struct client_settings *client, struct error *error)
{
	bool is_write = command_of(settings) == DISK_WRITE;

	if (settings->block_bytes == 0 || settings->block_bytes > BENCH_QUEUE_BYTES_MAX)
		return error_set(error, -EINVAL, "--block-size is out of range; give 1 to %s",
				 size_text(BENCH_QUEUE_BYTES_MAX).text);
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

static int measure(struct bench *bench, const struct bench_settings *settings)
{
	bench->plan = (struct bench_plan){
		.command = command_of(settings),
		.is_random = patterns[settings->pattern].is_random,
		.block_bytes = (uint32_t)settings->block_bytes,
		.depth = settings->depth,
		.duration = settings->duration,
	};
	bench->result.pattern = patterns[settings->pattern].name;
	bench->result.block_bytes = settings->block_bytes;
	bench->result.depth = settings->depth;

	int status = client_run(&bench->client);

	if (status != EXIT_OK || bench->result.queue_count == 0)
		return status;
	if (settings->is_json)
		bench_print_json(&bench->result);
	else
		bench_print_text(&bench->result);
	return EXIT_OK;
}

static int run_bench(const struct command *command, int argc, char **argv)
{
	static struct bench bench;
	struct bench_settings settings = {
		.block_bytes = 4 * KIB, .depth = 32, .duration = 10 * SECOND};
	struct client_settings *client = &bench.client.settings;
	const struct option_group groups[] = {
		{bench_options, &settings}, CLIENT_OPTION_GROUPS(client), {0}};
	struct error error;

	bench.client.front_end = &bench_front_end;
	bench.client.pool_bytes = BENCH_QUEUE_BYTES_MAX;
	client_settings_init(client);

	struct operands targets = command_parse(command, argc, argv, groups, 1, WIRE_PATHS_MAX);
	int err = check_settings(&settings, client, &error);

	client->is_read_only = command_of(&settings) == DISK_READ;
	client->is_shared = true;
	if (err == 0)
		err = client_settings_finish(client, targets, &error);
	return err < 0 ? command_misused(command, &error) : measure(&bench, &settings);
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
