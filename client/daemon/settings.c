#include "client/daemon/settings.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "client/daemon/sectors.h"
#include "client/daemon/targets.h"
#include "client/session/discovery.h"
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/base/thread.h"
#include "common/cli/service.h"

enum {
	FEW_QUEUES = 4,
	QUEUES_DEFAULT_MAX = 32,
	QUEUE_BYTES = 10 << 20, /* about what one of many queues pins on each path */
	RAM_PARTS = 128,        /* further queues may take this fraction of RAM */
};

#define ROUTE_FIELD(name) .offset = offsetof(struct route_settings, name)
#define FIELD(name) .offset = offsetof(struct client_settings, name)

const struct option_spec route_options[] = {
	{"source", "ADDRESS", "the local IP address to connect from", option_text,
	 ROUTE_FIELD(source)},
	{"tos", "N", "the type of service, which picks the traffic class", option_number,
	 ROUTE_FIELD(tos), .highest = 255},
	{0},
};

const struct option_spec session_options[] = {
	{"read-only", NULL, "take no lease, and refuse writes", option_switch, FIELD(is_read_only)},
	{"shared", NULL, "as a reader, accept that another client writes", option_switch,
	 FIELD(is_shared)},
	{"takeover", NULL, "take the export from its present writer", option_switch,
	 FIELD(is_takeover)},
	{"reconnect-timeout", "TIME", "how long I/O waits in an outage (default: 10m)",
	 option_duration, FIELD(reconnect_timeout)},
	{"queues", "N",
	 "queues, each with a thread (default: by CPUs and RAM; an attached NBD device has one for "
	 "each connection)",
	 option_number, FIELD(queue_count), 1, VOLUME_QUEUES_MAX},
	{"queue-depth", "N", "requests in flight on each queue (default: 128)", option_number,
	 FIELD(queue_depth), 1, UINT_MAX},
	{"path-policy", "least-busy|failover", "how several targets share the work", option_choice,
	 FIELD(policy)},
	{"poll", NULL, POLL_HELP, option_toggle, FIELD(poll)},
	{"cpus", "LIST", CPUS_HELP, option_cpus, FIELD(cpus)},
	{0},
};

static int parse_sector_size(const struct option_spec *spec, const char *text, void *field,
			     struct error *error)
{
	uint64_t bytes;

	if (size_parse(text, &bytes, error) < 0 || !sector_size_is_valid(bytes))
		return error_set(error, -EINVAL,
				 "'%s' is not a sector size; give 512, 1024, 2048 or 4096", text);
	*(uint32_t *)field = (uint32_t)bytes;
	return 0;
}

const struct option_spec sector_size_options[] = {
	{"sector-size", "BYTES", "the device's logical block size (default: the server's)",
	 parse_sector_size, FIELD(sector_bytes)},
	{0},
};

void client_settings_init(struct client_settings *settings)
{
	*settings = (struct client_settings){
		.route = ROUTE_SETTINGS_DEFAULT,
		.reconnect_timeout = RECONNECT_TIMEOUT_DEFAULT,
		.queue_depth = QUEUE_DEPTH_DEFAULT,
	};
	config_files_init(&settings->texts);
}

int client_settings_finish(struct client_settings *settings, struct operands targets,
			   struct error *error)
{
	assert(targets.count <= WIRE_PATHS_MAX);
	for (unsigned i = 0; i < targets.count; i++) {
		const struct address *server = i > 0 ? &settings->targets[0].address : NULL;
		int err = target_parse_with_hints(targets.values[i], server, &settings->targets[i],
						  error);

		if (err < 0)
			return err;
	}
	settings->target_words = targets;
	settings->target_count = targets.count;
	if (settings->is_read_only && settings->is_takeover)
		return error_set(error, -EINVAL,
				 "a --read-only client takes no lease; drop --takeover");
	return security_check(&settings->route.security, error);
}

size_t words_count(char *const *words)
{
	size_t count = 0;

	while (words[count] != NULL)
		count++;
	return count;
}

/* Gives the command line room for `count` words, and returns what it had. */
static char **renew_arguments(struct client_settings *settings, size_t count)
{
	char **old = settings->arguments;

	settings->arguments =
		(char **)config_files_allocate(&settings->texts, (count + 1) * sizeof(char *));
	return old;
}

void client_settings_keep_arguments(struct client_settings *settings, int argc, char **argv)
{
	if (readlink(OWN_BINARY, settings->binary, sizeof(settings->binary) - 1) < 0)
		text_copy(settings->binary, sizeof(settings->binary), program_invocation_name);
	renew_arguments(settings, (size_t)argc + 1);
	settings->arguments[0] = program_invocation_name;
	memcpy(settings->arguments + 1, argv, (size_t)argc * sizeof(char *));
}

/* The last of two flags wins anyway. Earlier ones are dropped so that the line does not grow. */
void client_settings_rewrite_option(struct client_settings *settings, const char *name,
				    const char *value)
{
	char *flag = config_files_format(&settings->texts, "--%s=%s", name, value);
	size_t prefix_length = strlen("--=") + strlen(name);
	size_t count = words_count(settings->arguments), kept = 0, i = 0;
	char **old = renew_arguments(settings, count + 1);

	for (; i < count && strcmp(old[i], "--") != 0; i++)
		if (strncmp(old[i], flag, prefix_length) != 0)
			settings->arguments[kept++] = old[i];
	settings->arguments[kept++] = flag;
	memcpy(settings->arguments + kept, old + i, (count - i) * sizeof(char *));
}

/* By address, since an option's value may have the same text. */
static bool is_target_word(const struct client_settings *settings, const char *word)
{
	for (unsigned i = 0; i < settings->target_words.count; i++)
		if (settings->target_words.values[i] == word)
			return true;
	return false;
}

void client_settings_rewrite_targets(struct client_settings *settings, struct operands targets)
{
	char **old = renew_arguments(settings, words_count(settings->arguments) + targets.count);
	size_t kept = 0;

	for (size_t i = 0; old[i] != NULL; i++)
		if (!is_target_word(settings, old[i]))
			settings->arguments[kept++] = old[i];
	memcpy(settings->arguments + kept, targets.values, targets.count * sizeof(char *));
	settings->target_words = (struct operands){settings->arguments + kept, targets.count};
}

int route_destination(struct destination *destination, const struct address *address,
		      const struct route_settings *route, const struct keyring *keyring,
		      struct error *error)
{
	int tos = route->tos == TOS_DEFAULT ? -1 : (int)route->tos;
	int err = destination_init(destination, address, route->source, tos, keyring, error);

	return err < 0 ? error_prefix(error, err, "--source") : 0;
}

int route_list(const struct route_settings *route, const struct address *address, uint64_t wait,
	       void (*each)(void *context, const struct wire_export *export), void *context,
	       struct error *error)
{
	struct destination destination;
	struct keyring *keyring;
	struct loop *loop = NULL;
	int err = security_load(&route->security, &keyring, error);

	if (err == 0)
		err = route_destination(&destination, address, route, keyring, error);
	if (err == 0)
		err = loop_create(&loop, error);
	if (err == 0)
		err = discovery_list(loop, &destination, wait, each, context, error);
	loop_destroy(loop);
	keyring_destroy(keyring);
	return err;
}

static unsigned count_rdma_targets(const struct client_settings *settings)
{
	unsigned count = 0;

	for (unsigned i = 0; i < settings->target_count; i++)
		count += settings->targets[i].address.kind == LINK_RDMA;
	return count;
}

void client_settings_place(const struct client_settings *settings)
{
	placement_apply(settings->cpus, count_rdma_targets(settings) > 0);
}

/* On a large host, the other half of the CPUs is for the programs that make the requests. */
unsigned default_queue_count(unsigned cpu_count, uint64_t spare_bytes)
{
	uint64_t many =
		min_u64(min_u64(cpu_count / 2, spare_bytes / QUEUE_BYTES), QUEUES_DEFAULT_MAX);

	return (unsigned)max_u64(min_u64(cpu_count, FEW_QUEUES), many);
}

unsigned client_settings_queue_count(const struct client_settings *settings)
{
	unsigned rdma_count = count_rdma_targets(settings);
	uint64_t spare_bytes = host_ram_bytes() / RAM_PARTS;

	if (rdma_count > 0)
		spare_bytes = min_u64(spare_bytes, host_pinnable_bytes() / 2 / rdma_count);
	/* Each would take a whole CPU, even when idle. */
	if (settings->poll == TOGGLE_ON)
		spare_bytes = 0;
	return settings->queue_count ?: default_queue_count(thread_cpu_count(), spare_bytes);
}

static unsigned client_settings_queue_depth(const struct client_settings *settings)
{
	unsigned depth = settings->queue_depth;

	if (depth <= WIRE_DEPTH_MAX)
		return depth;
	log_warning("--queue-depth %u is more than both ends can do; using %d", depth,
		    WIRE_DEPTH_MAX);
	return WIRE_DEPTH_MAX;
}

int client_settings_plan(const struct client_settings *settings, const struct keyring *keyring,
			 size_t pool_bytes, struct client_session_settings *session,
			 struct error *error)
{
	client_session_settings_init(session);
	session->path_count = settings->target_count;
	session->policy = settings->policy;
	session->is_read_only = settings->is_read_only;
	session->is_shared = settings->is_shared;
	session->is_takeover = settings->is_takeover;
	session->wait = settings->service.wait;
	session->reconnect_timeout = settings->reconnect_timeout;
	session->encrypt = settings->route.security.encrypt;
	session->queue_count = client_settings_queue_count(settings);
	session->queue_depth = client_settings_queue_depth(settings);
	session->pool_bytes = pool_bytes;
	for (unsigned i = 0; i < settings->target_count; i++) {
		const struct target *target = &settings->targets[i];
		int err = route_destination(&session->destinations[i], &target->address,
					    &settings->route, keyring, error);

		if (err < 0)
			return err;
		text_copy(session->export_names[i], EXPORT_NAME_BYTES, target->export_name);
	}
	return client_session_settings_fit_memlock(session, error);
}
