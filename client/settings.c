#include "client/settings.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "client/slips.h"
#include "common/base/log.h"
#include "common/base/quantity.h"

enum {
	QUEUES_DEFAULT_MAX = 4,
	QUEUE_DEPTH_DEFAULT = 128,
	/* Below this, a queue fewer costs less speed than a smaller pool. */
	POOL_BYTES_AMPLE = 4 << 20,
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
	{"takeover", NULL, "take the export from its present writer", option_switch,
	 FIELD(is_takeover)},
	{"reconnect-timeout", "TIME", "how long I/O waits in an outage (default: 10m)",
	 option_duration, FIELD(reconnect_timeout)},
	{"queues", "N", "queues, each with a thread (default: one a CPU, at most 4)", option_number,
	 FIELD(queue_count), 1, VOLUME_QUEUES_MAX},
	{"queue-depth", "N", "requests in flight on each queue (default: 128)", option_number,
	 FIELD(queue_depth), 1, UINT_MAX},
	{"path-policy", "least-busy|failover", "how several targets share the work", option_choice,
	 FIELD(policy)},
	{"poll", NULL, POLL_HELP, option_toggle, FIELD(poll)},
	{0},
};

void client_settings_init(struct client_settings *settings)
{
	*settings = (struct client_settings){
		.route = ROUTE_SETTINGS_DEFAULT,
		.reconnect_timeout = 600 * SECOND,
		.queue_depth = QUEUE_DEPTH_DEFAULT,
	};
}

int client_settings_finish(struct client_settings *settings, struct operands targets,
			   struct error *error)
{
	assert(targets.count <= WIRE_PATHS_MAX);
	for (unsigned i = 0; i < targets.count; i++) {
		const struct address *server = i > 0 ? &settings->targets[0].address : NULL;
		int err =
			slips_parse_target(targets.values[i], server, &settings->targets[i], error);

		if (err < 0)
			return err;
	}
	settings->target_count = targets.count;
	if (settings->is_read_only && settings->is_takeover)
		return error_set(error, -EINVAL,
				 "a --read-only client takes no lease; drop --takeover");
	return security_check(&settings->route.security, error);
}

static int resolve_source(const char *text, struct sockaddr_storage *socket, struct error *error)
{
	struct address address = {0};
	size_t length = strlen(text);
	int bracket = text[0] == '[' && text[length - 1] == ']';

	text_format(address.host, sizeof(address.host), "%.*s", (int)length - 2 * bracket,
		    text + bracket);

	int err = address_resolve(&address, socket, error);

	return err < 0 ? error_prefix(error, err, "--source") : 0;
}

int destination_init(struct destination *destination, const struct address *address,
		     const struct route_settings *route, const struct keyring *keyring,
		     struct error *error)
{
	*destination = (struct destination){
		.address = *address,
		.transport = transport_of(address->kind),
		.keyring = keyring,
		.route.tos = route->tos == TOS_DEFAULT ? -1 : (int)route->tos,
	};
	return route->source != NULL
		       ? resolve_source(route->source, &destination->route.source, error)
		       : 0;
}

/* Each RDMA path pins its own messages, and every pool once more. */
static uint64_t pinned_bytes(const struct client_session_settings *session)
{
	uint64_t queue_bytes = session->pool_bytes + QUEUE_SCRATCH_BYTES +
			       queue_params_pinned_bytes(&session->queue_params);
	uint64_t total = 0;

	for (unsigned i = 0; i < session->path_count; i++)
		if (session->destinations[i].transport->pins_memory)
			total += queue_params_pinned_bytes(&wire_control_params) +
				 session->queue_count * queue_bytes;
	return total;
}

static bool shrink_buffers(struct client_session_settings *session)
{
	bool is_lean = session->pool_bytes <= POOL_BYTES_AMPLE;

	if (is_lean && session->queue_count > 1)
		session->queue_count--;
	else if (is_lean &&
		 session->queue_params.message_bytes > wire_io_queue_params_min.message_bytes)
		session->queue_params = wire_io_queue_params_min;
	else if (session->pool_bytes / 2 >= VOLUME_POOL_BYTES_MIN)
		session->pool_bytes /= 2;
	else
		return false;
	return true;
}

static int fit_memlock(struct client_session_settings *session, struct error *error)
{
	uint64_t limit = host_pinnable_bytes();
	uint64_t wished_bytes = pinned_bytes(session);

	if (wished_bytes <= limit)
		return 0;
	while (pinned_bytes(session) > limit)
		if (!shrink_buffers(session))
			return error_set(
				error, -ENOMEM,
				"RDMA needs %s of locked memory and the memlock limit is "
				"%s; " MEMLOCK_ADVICE,
				size_text(pinned_bytes(session) + MEMLOCK_RESERVE_BYTES).text,
				size_text(host_memlock_limit()).text);
	log_warning(
		"using smaller buffers, %u x %s, since full speed needs %s and the memlock limit "
		"is %s; " MEMLOCK_ADVICE,
		session->queue_count, size_text(session->pool_bytes).text,
		size_text(wished_bytes + MEMLOCK_RESERVE_BYTES).text,
		size_text(host_memlock_limit()).text);
	return 0;
}

static unsigned clamp_depth(unsigned depth)
{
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
	char host[HOST_NAME_MAX + 1] = "";
	unsigned default_queues = (unsigned)min_u64(host_cpu_count(), QUEUES_DEFAULT_MAX);

	*session = (struct client_session_settings){
		.path_count = settings->target_count,
		.policy = settings->policy,
		.is_read_only = settings->is_read_only,
		.is_takeover = settings->is_takeover,
		.wait = settings->service.wait,
		.reconnect_timeout = settings->reconnect_timeout,
		.encrypt = settings->route.security.encrypt,
		.queue_count = settings->queue_count > 0 ? settings->queue_count : default_queues,
		.queue_depth = clamp_depth(settings->queue_depth),
		.pool_bytes = pool_bytes,
		.queue_params = wire_io_queue_params,
	};
	gethostname(host, sizeof(host) - 1);
	text_format(session->holder, sizeof(session->holder), "%s (pid %d)", host, getpid());
	for (unsigned i = 0; i < settings->target_count; i++) {
		const struct target *target = &settings->targets[i];
		int err = destination_init(&session->destinations[i], &target->address,
					   &settings->route, keyring, error);

		if (err < 0)
			return err;
		text_copy(session->export_names[i], EXPORT_NAME_BYTES, target->export_name);
	}
	return fit_memlock(session, error);
}
