#include "server/settings.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/base/thread.h"
#include "common/cli/placement.h"
#include "common/loop/workers.h"

enum {
	CLIENTS_MAX = 4096,
	IOPS_MAX = 100000000,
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

static int parse_allow(const struct option_spec *spec, const char *text, void *field,
		       struct error *error)
{
	return access_add_rule(field, text, error);
}

/* A number this small is nearly always one whose unit was left out. */
static int parse_bandwidth(const struct option_spec *spec, const char *text, void *field,
			   struct error *error)
{
	uint64_t bytes = 0;
	int err = size_parse(text, &bytes, error);

	if (err == 0 && bytes > 0 && bytes < 64 * KIB)
		return error_set(
			error, -EINVAL,
			"'%s' is under 64K a second; give a size such as 100M, or 0 for no limit",
			text);
	if (err == 0)
		*(uint64_t *)field = bytes;
	return err;
}

#define DAEMON_FIELD(name) .offset = offsetof(struct daemon_settings, name)
#define EXPORT_FIELD(name) .offset = offsetof(struct export_settings, name)

const struct option_spec daemon_options[] = {
	{"listen", "ADDRESS", "repeatable (default: RDMA on every address)", parse_listen,
	 DAEMON_FIELD(listen)},
	{"workers", "N", "threads for an export's I/O (default: one a CPU)", option_number,
	 DAEMON_FIELD(worker_count), 1, WORKERS_MAX},
	{"max-clients", "N", "refuse clients past this many (default: 256)", option_number,
	 DAEMON_FIELD(max_clients), 1, CLIENTS_MAX},
	{"max-buffers", "SIZE", "memory for all clients' buffers (default: a quarter of RAM)",
	 option_size, DAEMON_FIELD(max_buffers)},
	{"pin-budget", "SIZE", "page cache to pin for one-sided reads (default: an eighth of RAM)",
	 option_size, DAEMON_FIELD(pin_budget)},
	{"poll", NULL, POLL_HELP, option_toggle, DAEMON_FIELD(poll)},
	{"cpus", "LIST", CPUS_HELP, option_cpus, DAEMON_FIELD(cpus)},
	{0},
};

const struct option_spec export_options[] = {
	{"read-only", NULL, "refuse all writes", option_switch, EXPORT_FIELD(backend.is_read_only)},
	{"writers", "N", "clients that may write at once (default: 1)", option_number,
	 EXPORT_FIELD(writers), 1, WRITERS_MAX},
	{"size", "SIZE", "create the file if it is missing; in a config file, only once",
	 option_size, EXPORT_FIELD(backend.size)},
	{"id", "TEXT", "any text, or an id from 'status', in place of the source's identity",
	 option_text, EXPORT_FIELD(backend.id)},
	{"data-path", "auto|one-sided|staged", "how data travels (default: auto)", option_choice,
	 EXPORT_FIELD(backend.data_path)},
	{"cache", "writeback|none", "none is O_DIRECT (default: for a staged block device)",
	 option_choice, EXPORT_FIELD(backend.cache)},
	{"allow", "CIDR|IDENTITY[,ro]", "repeatable (default: every key holder)", parse_allow,
	 EXPORT_FIELD(access)},
	{"max-iops", "N", "requests a second, of all clients together (default: 0, no limit)",
	 option_number, EXPORT_FIELD(limits.export.iops), 0, IOPS_MAX},
	{"max-bandwidth", "SIZE", "bytes a second, of all clients together (default: 0, no limit)",
	 parse_bandwidth, EXPORT_FIELD(limits.export.bytes)},
	{"max-client-iops", "N", "as --max-iops, for each client", option_number,
	 EXPORT_FIELD(limits.client.iops), 0, IOPS_MAX},
	{"max-client-bandwidth", "SIZE", "as --max-bandwidth, for each client", parse_bandwidth,
	 EXPORT_FIELD(limits.client.bytes)},
	{"burst", "TIME", "how long unused allowance is saved up (default: 100ms)", option_duration,
	 EXPORT_FIELD(limits.burst), 10 * MILLISECOND, 3600 * SECOND},
	{0},
};

void export_settings_init(struct export_settings *settings)
{
	*settings = (struct export_settings){.writers = 1,
					     .backend.cache = BACKEND_CACHE_DEFAULT,
					     .limits.burst = RATE_BURST_DEFAULT};
}

bool export_option_is_live(const char *name)
{
	static const char *const names[] = {
		"writers",       "allow",           "max-iops",
		"max-bandwidth", "max-client-iops", "max-client-bandwidth",
		"burst"};

	for (size_t i = 0; i < ARRAY_LENGTH(names); i++)
		if (strcmp(names[i], name) == 0)
			return true;
	return false;
}

int export_name_check(const char *name, struct error *error)
{
	char escaped[EXPORT_NAME_BYTES];

	text_escape(escaped, sizeof(escaped), name);
	if (name[0] != '\0' && strcmp(escaped, name) == 0)
		return 0;
	return error_set(
		error, -EINVAL,
		"'%s' cannot name an export; give NAME=SOURCE, with a name of 1 to %d bytes "
		"of printable UTF-8",
		name, EXPORT_NAME_BYTES - 1);
}

static const char *default_name(char *source)
{
	if (source_is_memory(source))
		return "memory";
	for (size_t length = strlen(source); length > 1 && source[length - 1] == '/'; length--)
		source[length - 1] = '\0';
	return basename(source);
}

int export_settings_take_operand(struct export_settings *settings, char *operand,
				 struct error *error)
{
	/* After a slash, an equals sign is part of a path. */
	char *mark = operand + strcspn(operand, "=/");

	if (*mark == '=') {
		*mark = '\0';
		settings->name = operand;
		settings->backend.source = mark + 1;
	} else {
		settings->name = default_name(operand);
		settings->backend.source = operand;
	}
	if (settings->backend.source[0] == '\0')
		return error_set(error, -EINVAL,
				 "an export has no source; give a path or memory:SIZE");

	const char *size = source_memory_size(settings->backend.source);
	uint64_t bytes;

	if (size != NULL && size_parse(size, &bytes, error) < 0)
		return error_prefix(error, -EINVAL, "%s", settings->backend.source);
	return export_name_check(settings->name, error);
}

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

int settings_check_export(const struct daemon_settings *daemon,
			  const struct export_settings *export, struct error *error)
{
	if (daemon->security.encrypt == TOGGLE_ON &&
	    export->backend.data_path == DATA_PATH_ONE_SIDED)
		return error_set(error, -EINVAL,
				 "--encrypt rules out the one-sided path; drop it, or "
				 "--data-path one-sided");
	return export_check_limits(export->backend.data_path, &export->limits, error);
}

/* The names and ids of the exports that have been checked so far. */
struct seen_exports {
	struct name_index names, ids;
	struct seen_export {
		struct name_entry by_name, by_id;
	} exports[];
};

static int check_unique(struct seen_exports *seen, const struct export_settings *export,
			unsigned index, struct error *error)
{
	const char *id = export->backend.id;
	struct name_entry *twin = id != NULL ? name_index_find(&seen->ids, id) : NULL;

	if (name_index_find(&seen->names, export->name) != NULL)
		return error_set(error, -EINVAL,
				 "two exports are named '%s'; name each one, as NAME=SOURCE",
				 export->name);
	if (twin != NULL)
		return error_set(error, -EINVAL,
				 "'%s' and '%s' have the same --id; use it for one export only",
				 container_of(twin, struct seen_export, by_id)->by_name.name,
				 export->name);
	name_index_add(&seen->names, &seen->exports[index].by_name, export->name);
	if (id != NULL)
		name_index_add(&seen->ids, &seen->exports[index].by_id, id);
	return 0;
}

int settings_check_exports(const struct daemon_settings *daemon,
			   const struct export_settings *exports, unsigned count, unsigned *culprit,
			   struct error *error)
{
	struct seen_exports *seen = allocate(sizeof(*seen) + count * sizeof(seen->exports[0]));
	int err = 0;

	for (unsigned i = 0; i < count && err == 0; i++) {
		*culprit = i;
		err = settings_check_export(daemon, &exports[i], error);
		if (err == 0)
			err = check_unique(seen, &exports[i], i, error);
	}
	free(seen);
	return err;
}

int settings_check(const struct daemon_settings *daemon, const struct export_settings *exports,
		   unsigned export_count, struct error *error)
{
	unsigned culprit;
	int err = security_check(&daemon->security, error);

	return err < 0 ? err
		       : settings_check_exports(daemon, exports, export_count, &culprit, error);
}
