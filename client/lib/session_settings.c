#include "client/lib/session_settings.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "client/lib/volume.h"
#include "common/base/log.h"
#include "common/base/quantity.h"

enum {
	/* Below this, a queue fewer costs less speed than a smaller pool. */
	POOL_BYTES_AMPLE = 4 << 20,
};

void client_session_settings_init(struct client_session_settings *settings)
{
	char host[HOST_NAME_MAX + 1] = "";

	*settings = (struct client_session_settings){
		.reconnect_timeout = RECONNECT_TIMEOUT_DEFAULT,
		.is_shared = true,
		.queue_count = 1,
		.queue_depth = QUEUE_DEPTH_DEFAULT,
		.queue_params = wire_io_queue_params,
	};
	gethostname(host, sizeof(host) - 1);
	text_format(settings->holder, sizeof(settings->holder), "%s (pid %d)", host, getpid());
}

static int resolve_source(const char *text, struct sockaddr_storage *socket, struct error *error)
{
	struct address address = {0};
	size_t length = strlen(text);
	int bracket = text[0] == '[' && text[length - 1] == ']';

	text_format(address.host, sizeof(address.host), "%.*s", (int)length - 2 * bracket,
		    text + bracket);
	return address_resolve(&address, socket, error);
}

int destination_init(struct destination *destination, const struct address *address,
		     const char *source, int tos, const struct keyring *keyring,
		     struct error *error)
{
	*destination = (struct destination){
		.address = *address,
		.transport = transport_of(address->kind),
		.keyring = keyring,
		.route.tos = tos,
	};
	return source != NULL ? resolve_source(source, &destination->route.source, error) : 0;
}

/* Each RDMA path pins its own messages, and every pool once more. */
static uint64_t pinned_bytes(const struct client_session_settings *settings)
{
	uint64_t queue_bytes = settings->pool_bytes + QUEUE_SCRATCH_BYTES +
			       queue_params_pinned_bytes(&settings->queue_params);
	uint64_t total = 0;

	for (unsigned i = 0; i < settings->path_count; i++)
		if (settings->destinations[i].transport->pins_memory)
			total += queue_params_pinned_bytes(&wire_control_params) +
				 settings->queue_count * queue_bytes;
	return total;
}

static bool shrink_buffers(struct client_session_settings *settings)
{
	bool is_lean = settings->pool_bytes <= POOL_BYTES_AMPLE;

	if (is_lean && settings->queue_count > 1 && !settings->needs_all_queues)
		settings->queue_count--;
	else if (is_lean &&
		 settings->queue_params.message_bytes > wire_io_queue_params_min.message_bytes)
		settings->queue_params = wire_io_queue_params_min;
	else if (settings->pool_bytes / 2 >= VOLUME_POOL_BYTES_MIN)
		settings->pool_bytes /= 2;
	else
		return false;
	return true;
}

int client_session_settings_fit_memlock(struct client_session_settings *settings,
					struct error *error)
{
	uint64_t others_bytes = host_pinned_bytes();
	uint64_t limit = host_pinnable_bytes() - min_u64(host_pinnable_bytes(), others_bytes);
	uint64_t extra_bytes = others_bytes + MEMLOCK_RESERVE_BYTES;
	uint64_t wished_bytes = pinned_bytes(settings);

	if (wished_bytes <= limit)
		return 0;
	while (pinned_bytes(settings) > limit)
		if (!shrink_buffers(settings))
			return error_set(error, -ENOMEM,
					 "RDMA needs %s of locked memory and the memlock limit is "
					 "%s; " MEMLOCK_ADVICE,
					 size_text(pinned_bytes(settings) + extra_bytes).text,
					 size_text(host_memlock_limit()).text);
	log_warning(
		"using smaller buffers, %u x %s, since full speed needs %s and the memlock limit "
		"is %s; " MEMLOCK_ADVICE,
		settings->queue_count, size_text(settings->pool_bytes).text,
		size_text(wished_bytes + extra_bytes).text, size_text(host_memlock_limit()).text);
	return 0;
}

int client_session_settings_keep_record(struct client_session_settings *settings, const char *path,
					struct error *error)
{
	return resume_record_map(path, settings->queue_count * settings->queue_depth,
				 &settings->record, error);
}
