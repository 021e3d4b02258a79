#include "client/lib/options.h"

#include <unistd.h>

#include "client/session/volume.h"

static_assert(RDMA_NBD_TARGETS_MAX == WIRE_PATHS_MAX && RDMA_NBD_QUEUES_MAX == VOLUME_QUEUES_MAX &&
		      RDMA_NBD_QUEUE_DEPTH_MAX == WIRE_DEPTH_MAX,
	      "the header states the true limits");

enum {
	KNOWN_FLAGS = 2 * RDMA_NBD_SHARED - 1,
	/* Only data in no registered buffer passes through it. Two queues fit a limit of 8 MiB. */
	POOL_BYTES = 2 << 20,
};

static const struct {
	uint32_t flags;
	const char *names;
} contradictions[] = {
	{RDMA_NBD_READ_ONLY | RDMA_NBD_TAKEOVER, "RDMA_NBD_READ_ONLY and RDMA_NBD_TAKEOVER"},
	{RDMA_NBD_ENCRYPT | RDMA_NBD_NO_ENCRYPT, "RDMA_NBD_ENCRYPT and RDMA_NBD_NO_ENCRYPT"},
	{RDMA_NBD_ENCRYPT | RDMA_NBD_NO_AUTH, "RDMA_NBD_ENCRYPT and RDMA_NBD_NO_AUTH"},
};

static int check_flags(const struct rdma_nbd_options *options, struct error *error)
{
	if ((options->flags & ~(uint32_t)KNOWN_FLAGS) || options->reserved != 0)
		return error_set(error, -EINVAL,
				 "the options set a flag or field that librdma-nbd " VERSION
				 " lacks; zero the struct, or upgrade the library");
	for (size_t i = 0; i < ARRAY_LENGTH(contradictions); i++)
		if ((options->flags & contradictions[i].flags) == contradictions[i].flags)
			return error_set(error, -EINVAL, "%s contradict; drop one of them",
					 contradictions[i].names);
	if ((options->flags & RDMA_NBD_NO_AUTH) && options->key_file != NULL)
		return error_set(error, -EINVAL,
				 "key_file and RDMA_NBD_NO_AUTH contradict; drop one of them");
	if (options->tos != 0 && !(options->flags & RDMA_NBD_USE_TOS))
		return error_set(error, -EINVAL, "tos would be ignored; add RDMA_NBD_USE_TOS");
	return 0;
}

static int check_limit(const char *name, uint32_t value, uint32_t limit, struct error *error)
{
	return value <= limit
		       ? 0
		       : error_set(error, -EINVAL, "%s is %u; give at most %u", name, value, limit);
}

static int check_options(const struct rdma_nbd_options *options, struct error *error)
{
	int err = check_flags(options, error);

	if (err == 0)
		err = check_limit("queues", options->queues, RDMA_NBD_QUEUES_MAX, error);
	if (err == 0)
		err = check_limit("queue_depth", options->queue_depth, RDMA_NBD_QUEUE_DEPTH_MAX,
				  error);
	return err < 0 ? err : check_limit("tos", options->tos, UINT8_MAX, error);
}

static void apply_options(struct client_session_settings *settings,
			  const struct rdma_nbd_options *options)
{
	uint32_t flags = options->flags;

	client_session_settings_init(settings);
	settings->policy = flags & RDMA_NBD_FAILOVER ? PATH_FAILOVER : PATH_LEAST_BUSY;
	settings->is_read_only = flags & RDMA_NBD_READ_ONLY;
	settings->is_shared = flags & RDMA_NBD_SHARED;
	settings->is_takeover = flags & RDMA_NBD_TAKEOVER;
	settings->wait = wire_ms_duration(options->wait_ms);
	if (options->reconnect_timeout_ms != 0)
		settings->reconnect_timeout = wire_ms_duration(options->reconnect_timeout_ms);
	if (flags & (RDMA_NBD_ENCRYPT | RDMA_NBD_NO_ENCRYPT))
		settings->encrypt = flags & RDMA_NBD_ENCRYPT ? TOGGLE_ON : TOGGLE_OFF;
	settings->queue_count = options->queues ?: settings->queue_count;
	settings->needs_all_queues = !(flags & RDMA_NBD_FEWER_QUEUES);
	settings->queue_depth = options->queue_depth ?: settings->queue_depth;
	settings->pool_bytes = POOL_BYTES;
}

/* librdmacm keeps its devices open for the whole process, and they are of no use after a fork. */
static int claim_rdma(struct error *error)
{
	static _Atomic pid_t user;
	pid_t found = 0;

	if (atomic_compare_exchange_strong(&user, &found, getpid()) || found == getpid())
		return 0;
	return error_set(error, -EPERM,
			 "this process was forked from one that had used RDMA, which then does not "
			 "work; fork before the first open, or exec");
}

int open_plan_parse_target(const char *text, struct target *target, struct error *error)
{
	int err = target_parse(text, target, error);

	return err == 0 && target->address.kind == LINK_RDMA ? claim_rdma(error) : err;
}

static int add_target(struct open_plan *plan, const char *text,
		      const struct rdma_nbd_options *options, struct error *error)
{
	struct client_session_settings *settings = &plan->settings;
	int tos = options->flags & RDMA_NBD_USE_TOS ? (int)options->tos : -1;
	struct target target;

	if (settings->path_count == WIRE_PATHS_MAX)
		return error_set(error, -EINVAL,
				 "there are more than %d targets; give fewer, and end more_targets "
				 "with NULL",
				 WIRE_PATHS_MAX);

	int err = open_plan_parse_target(text, &target, error);

	if (err < 0)
		return err;
	/* Over TCP each look for a reply is a system call, which makes a spin too costly. */
	if (target.address.kind == LINK_TCP)
		plan->wait_spin = SPIN_NEVER;
	text_copy(settings->export_names[settings->path_count], EXPORT_NAME_BYTES,
		  target.export_name);
	err = destination_init(&settings->destinations[settings->path_count++], &target.address,
			       options->source, tos, NULL, error);
	return err < 0 ? error_prefix(error, err, "source") : 0;
}

static int add_targets(struct open_plan *plan, const char *first,
		       const struct rdma_nbd_options *options, struct error *error)
{
	const char *const *more = options->more_targets;
	int err = check_pointer(first, "target", error);

	if (err == 0)
		err = add_target(plan, first, options, error);
	while (err == 0 && more != NULL && *more != NULL)
		err = add_target(plan, *more++, options, error);
	return err;
}

int open_plan_make(struct open_plan *plan, const char *target,
		   const struct rdma_nbd_options *options, struct error *error)
{
	struct client_session_settings *settings = &plan->settings;
	int err = check_options(options, error);

	if (err < 0)
		return err;
	apply_options(settings, options);
	plan->wait_spin = options->flags & RDMA_NBD_NO_SPIN ? SPIN_NEVER : SPIN_BRIEFLY;
	err = add_targets(plan, target, options, error);
	if (err == 0 && !settings->is_read_only)
		err = state_directory_init(&plan->state_directory, options->state_dir, error);
	if (err == 0)
		err = client_session_settings_fit_memlock(settings, error);
	if (err == 0 && !(options->flags & RDMA_NBD_NO_AUTH))
		err = keyring_load(options->key_file, &plan->keyring, error);
	for (unsigned i = 0; i < settings->path_count; i++)
		settings->destinations[i].keyring = plan->keyring;
	return err;
}

void open_plan_destroy(struct open_plan *plan)
{
	keyring_destroy(plan->keyring);
}
