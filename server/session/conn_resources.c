#include "server/session/conn_resources.h"

#include "common/base/pages.h"
#include "common/base/quantity.h"
#include "server/session/violation.h"

/* An explicit setting on either side beats the default, which is to encrypt on TCP. */
static int negotiate_encryption(struct conn_params *params, const struct wire_open *open,
				const struct server_settings *settings, enum link_kind link_kind,
				struct error *error)
{
	bool client_says_on = wire_has_flag(&open->header, WIRE_OPEN_ENCRYPT);
	bool is_on = client_says_on || settings->encrypt == TOGGLE_ON;
	bool is_off = wire_has_flag(&open->header, WIRE_OPEN_PLAIN) ||
		      settings->encrypt == TOGGLE_OFF || settings->keyring == NULL;

	if (is_on && is_off)
		return error_set_reason(
			error, REASON_ENCRYPT_MISMATCH,
			"the %s requires encryption and the other side has it off; give both "
			"the same --encrypt",
			client_says_on ? "client" : "server");
	params->is_encrypted = is_on || (!is_off && link_kind == LINK_TCP);
	return 0;
}

int conn_params_negotiate(struct conn_params *params, const struct wire_open *open,
			  const struct server_settings *settings, enum link_kind link_kind,
			  struct error *error)
{
	bool has_more = from_le64(open->features) & WIRE_FEATURE_MORE_QUEUES;
	uint64_t io_queue_count = (uint64_t)from_le32(open->queue_count) +
				  (has_more ? from_le32(open->more_queue_count) : 0);
	uint32_t depth = from_le32(open->queue_depth);
	uint32_t message_bytes = from_le32(open->message_bytes);
	uint32_t message_count = from_le32(open->message_count);
	struct queue_params queue = wire_io_queue_params;

	if (io_queue_count == 0 ||
	    io_queue_count > (has_more ? WIRE_QUEUES_MAX : WIRE_BASE_QUEUES) || depth == 0 ||
	    message_bytes < wire_io_queue_params_min.message_bytes ||
	    message_count < wire_io_queue_params_min.message_count)
		return client_violation(error, "an OPEN for queues that could not work");
	queue.message_bytes =
		(uint32_t)min_u64(round_down(message_bytes, KIB), queue.message_bytes);
	queue.message_count = (uint32_t)min_u64(round_down(message_count, 2), queue.message_count);
	*params = (struct conn_params){
		.features = wire_common_features(open->features),
		.plan = {.count = (unsigned)io_queue_count, .queue_params = queue},
		.depth = (unsigned)min_u64(depth, WIRE_DEPTH_MAX),
		.needs_all_io_queues = wire_has_flag(&open->header, WIRE_OPEN_ALL_QUEUES),
		.may_write = wire_has_flag(&open->header, WIRE_OPEN_WRITE),
	};
	return negotiate_encryption(params, open, settings, link_kind, error);
}

/* Reserving. */

static void add_notice(struct conn_resources *resources, const char *text)
{
	struct error *notice = &resources->notice;

	text_append(notice->text, sizeof(notice->text), "%s%s",
		    notice->text[0] != '\0' ? ". Also, " : "", text);
}

void conn_resources_notify_staged(struct conn_resources *resources, const char *why)
{
	add_notice(resources, "the data path is staged: ");
	text_append(resources->notice.text, sizeof(resources->notice.text), "%s", why);
}

const char *conn_params_why_staged(const struct conn_params *params)
{
	if (params->is_encrypted)
		return "encryption rules out the one-sided path; --encrypt=off allows it";
	return params->features & WIRE_FEATURE_GRANTS ? NULL
						      : "the client takes no grants; upgrade it";
}

int conn_resources_reserve(struct conn_resources *resources, struct error *error)
{
	struct conn_params *params = &resources->params;
	struct io_queue_plan *plan = &params->plan;

	if (resources->export->demands_one_sided && params->is_encrypted) {
		error_set(error, -EACCES, "the export has --data-path one-sided: %s",
			  conn_params_why_staged(params));
		error->verdict = VERDICT_DENIED;
		return -EACCES;
	}

	int err = mem_quota_take_io_queues(resources->account, plan,
					   params->needs_all_io_queues ? plan->count : 1, error);

	if (err == 0 && plan->is_reduced) {
		text_format(
			error->text, sizeof(error->text),
			"the server grants smaller buffers, %u x %s; raise its memlock limit or "
			"--max-buffers for full speed",
			plan->count, size_text(plan->staging_bytes).text);
		add_notice(resources, error->text);
	}
	return err;
}

/* Registering. */

/* The pages are fresh, so that no other session's data is in them. */
static int register_staging(struct conn_resources *resources, struct staging_area *area,
			    struct error *error)
{
	const struct conn_params *params = &resources->params;
	uint32_t bytes = params->plan.staging_bytes;
	unsigned uses = LINK_USE_SOURCE;

	if (params->may_write)
		uses |= LINK_USE_PEER_WRITES;
	area->base = pages_map_at_random(bytes, HUGE_PAGE_BYTES);
	if (area->base == NULL)
		return error_set(error, -ENOMEM, "the server is out of memory; free some there");
	if (params->is_encrypted)
		return 0;
	return resources->pd->reg_mr(resources->pd, area->base, bytes, uses, &area->mr, error);
}

int conn_resources_register(struct conn_resources *resources, struct error *error)
{
	int err = 0;

	for (unsigned i = 0; i < resources->params.plan.count && err == 0; i++)
		err = register_staging(resources, &resources->staging[i], error);
	return err;
}

void conn_resources_release(struct conn_resources *resources)
{
	const struct io_queue_plan *plan = &resources->params.plan;
	struct link_pd *pd = resources->pd;

	for (unsigned i = 0; i < plan->count; i++) {
		if (resources->staging[i].mr != NULL)
			pd->dereg_mr(pd, resources->staging[i].mr);
		pages_unmap(resources->staging[i].base, plan->staging_bytes);
	}
}

/* Describing. */

static le32 key_of(const struct link_mr *mr)
{
	return to_le32(mr != NULL ? mr->key : 0);
}

static le64 address_of(const struct link_mr *mr)
{
	return to_le64(mr != NULL ? mr->address : 0);
}

static struct wire_opened describe_opened(const struct conn_resources *resources)
{
	const struct conn_params *params = &resources->params;

	return (struct wire_opened){
		.header =
			wire_header(WIRE_OPENED, params->is_encrypted ? WIRE_OPENED_ENCRYPTED : 0),
		.features = to_le64(params->features),
		.instance = resources->export->instance,
		.cache = resources->export->cache,
		.size = to_le64(atomic_load(&resources->export->disks.backend->size)),
		.staging_bytes = to_le32(params->plan.staging_bytes),
		.queue_count = to_le32(params->plan.count),
		.queue_depth = to_le32(params->depth),
		.message_bytes = to_le32(params->plan.queue_params.message_bytes),
		.message_count = to_le32(params->plan.queue_params.message_count),
		.checkpoint = checkpoint_to_wire(&resources->export->checkpoint),
	};
}

struct wire_opened conn_resources_describe(const struct conn_resources *resources)
{
	struct wire_opened message = describe_opened(resources);

	for (unsigned i = 0; i < resources->params.plan.count; i++) {
		WIRE_QUEUE_ENTRY(&message, io_queues, i)->staging_key =
			key_of(resources->staging[i].mr);
		*WIRE_QUEUE_ENTRY(&message, staging_addresses, i) =
			address_of(resources->staging[i].mr);
	}
	text_copy(message.notice, sizeof(message.notice), resources->notice.text);
	return message;
}
