#include "server/daemon/settings.h"

#include "common/base/thread.h"
#include "common/cli/service.h"
#include "common/loop/workers.h"

enum {
	CLIENTS_MAX = 4096,
	POLLING_WORKERS_DEFAULT_MAX = 8, /* each takes a whole CPU, even when idle */
};

static int parse_listen(const struct option_spec *spec, const char *text, void *field,
			struct error *error)
{
	struct listen_addresses *listen = field;

	if (listen->count == SERVER_LISTENERS_MAX)
		return error_set(
			error, -E2BIG,
			"there are more than %d addresses; listen on every address instead",
			SERVER_LISTENERS_MAX);
	return address_parse_listen(text, &listen->addresses[listen->count++], error);
}

#define DAEMON_FIELD(name) .offset = offsetof(struct daemon_settings, name)

const struct option_spec daemon_options[] = {
	{"listen", "ADDRESS", "repeatable (default: RDMA on every address)", parse_listen,
	 DAEMON_FIELD(listen)},
	{"workers", "N", "threads for an export's I/O (default: one a CPU; at most 8 with --poll)",
	 option_number, DAEMON_FIELD(worker_count), 1, WORKERS_MAX},
	{"max-clients", "N", "refuse clients past this many (default: 256)", option_number,
	 DAEMON_FIELD(max_clients), 1, CLIENTS_MAX},
	{"max-buffers", "SIZE", "memory for all clients' buffers (default: a quarter of RAM)",
	 option_size, DAEMON_FIELD(max_buffers)},
	{"pin-budget", "SIZE", "page cache to pin for one-sided reads (default: an eighth of RAM)",
	 option_size, DAEMON_FIELD(pin_budget)},
	{"poll", NULL, POLL_HELP, option_toggle, DAEMON_FIELD(poll)},
	{"cpus", "LIST", CPUS_HELP, option_cpus, DAEMON_FIELD(cpus)},
	{"json", NULL, "print the status once ready, or the failure, as JSON", option_switch,
	 DAEMON_FIELD(prints_json)},
	{0},
};

void daemon_settings_fill_in(struct daemon_settings *settings)
{
	if (settings->listen.count == 0)
		settings->listen.addresses[settings->listen.count++] =
			(struct address){.kind = LINK_RDMA, .port = DEFAULT_PORT};
	if (settings->worker_count == 0)
		settings->worker_count = (unsigned)min_u64(
			thread_cpu_count(),
			settings->poll == TOGGLE_ON ? POLLING_WORKERS_DEFAULT_MAX : WORKERS_MAX);
}

bool daemon_settings_use_rdma(const struct daemon_settings *settings)
{
	for (unsigned i = 0; i < settings->listen.count; i++)
		if (settings->listen.addresses[i].kind == LINK_RDMA)
			return true;
	return settings->listen.count == 0;
}

int daemon_settings_check_export(const struct daemon_settings *daemon,
				 const struct export_settings *export, struct error *error)
{
	if (daemon->security.encrypt == TOGGLE_ON && export->data_path == DATA_PATH_ONE_SIDED)
		return error_set(error, -EINVAL,
				 "--encrypt rules out the one-sided path; drop it, or "
				 "--data-path one-sided");
	return export_check_limits(export->data_path, &export->limits, error);
}
