/* `bench`: load straight on the library, with no NBD and no kernel device before it. */
#include "client/bench/run.h"
#include "client/cmd/commands.h"
#include "client/settings.h"
#include "common/base/quantity.h"

enum pattern {
	PATTERN_RANDREAD,
	PATTERN_RANDWRITE,
	PATTERN_READ,
	PATTERN_WRITE,
};

static const struct {
	const char *name;
	enum rdma_nbd_command command;
	bool is_random;
} patterns[] = {
	[PATTERN_RANDREAD] = {"randread", RDMA_NBD_CMD_READ, true},
	[PATTERN_RANDWRITE] = {"randwrite", RDMA_NBD_CMD_WRITE, true},
	[PATTERN_READ] = {"read", RDMA_NBD_CMD_READ, false},
	[PATTERN_WRITE] = {"write", RDMA_NBD_CMD_WRITE, false},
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

static enum rdma_nbd_command command_of(const struct bench_settings *settings)
{
	return patterns[settings->pattern].command;
}

static int check_settings(const struct bench_settings *settings,
			  const struct client_settings *client, struct error *error)
{
	bool is_write = command_of(settings) == RDMA_NBD_CMD_WRITE;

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

static uint32_t open_flags(const struct client_settings *client)
{
	const struct security_settings *security = &client->route.security;

	return RDMA_NBD_FEWER_QUEUES | (client->is_read_only ? RDMA_NBD_READ_ONLY : 0) |
	       (client->is_takeover ? RDMA_NBD_TAKEOVER : 0) |
	       (client->policy == PATH_FAILOVER ? RDMA_NBD_FAILOVER : 0) |
	       (client->poll == TOGGLE_OFF ? RDMA_NBD_NO_SPIN : 0) |
	       (client->route.tos != TOS_DEFAULT ? RDMA_NBD_USE_TOS : 0) |
	       (security->no_auth ? RDMA_NBD_NO_AUTH : 0) |
	       (security->encrypt == TOGGLE_ON ? RDMA_NBD_ENCRYPT : 0) |
	       (security->encrypt == TOGGLE_OFF ? RDMA_NBD_NO_ENCRYPT : 0);
}

static struct rdma_nbd_options open_options(const struct client_settings *client)
{
	uint64_t wait = client->service.wait;

	return (struct rdma_nbd_options){
		.struct_size = sizeof(struct rdma_nbd_options),
		.flags = open_flags(client),
		.key_file = client->route.security.key,
		.state_dir = client->service.state_dir,
		.source = client->route.source,
		.tos = client->route.tos != TOS_DEFAULT ? client->route.tos : 0,
		.wait_ms = wait == FOREVER ? RDMA_NBD_FOREVER : wait / MILLISECOND,
		.queues = client_settings_queue_count(client),
		.queue_depth = client_settings_queue_depth(client),
	};
}

static int measure(const struct bench_settings *settings, const struct client_settings *client,
		   struct operands targets)
{
	struct bench_plan plan = {
		.options = open_options(client),
		.reconnect_timeout = client->reconnect_timeout,
		.service = client->service,
		.load.command = command_of(settings),
		.load.is_random = patterns[settings->pattern].is_random,
		.load.always_spins = client->poll == TOGGLE_ON,
		.load.block_bytes = (uint32_t)settings->block_bytes,
		.load.depth = settings->depth,
		.duration = settings->duration,
	};
	struct bench_result result = {.pattern = patterns[settings->pattern].name,
				      .block_bytes = settings->block_bytes,
				      .depth = settings->depth};

	for (unsigned i = 0; i < targets.count; i++)
		plan.targets[i] = targets.values[i];

	int status = bench_run(&plan, &result);

	if (status != EXIT_OK || result.queue_count == 0)
		return status;
	if (settings->is_json)
		bench_print_json(&result);
	else
		bench_print_text(&result);
	return EXIT_OK;
}

static int run_bench(const struct command *command, int argc, char **argv)
{
	struct bench_settings settings = {
		.block_bytes = 4 * KIB, .depth = 32, .duration = 10 * SECOND};
	struct client_settings client;
	const struct option_group groups[] = {
		{bench_options, &settings}, CLIENT_OPTION_GROUPS(&client), {0}};
	struct error error;

	client_settings_init(&client);

	struct operands targets =
		command_parse(command, argc, argv, groups, 1, RDMA_NBD_TARGETS_MAX);
	int err = check_settings(&settings, &client, &error);

	client.is_read_only = command_of(&settings) == RDMA_NBD_CMD_READ;
	if (err == 0)
		err = client_settings_finish(&client, targets, &error);
	if (err < 0)
		return command_misused(command, &error);
	client_settings_place(&client);
	return measure(&settings, &client, targets);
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
