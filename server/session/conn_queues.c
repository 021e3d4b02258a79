#include "server/session/conn_queues.h"

#include "common/base/pages.h"
#include "common/base/quantity.h"
#include "server/session/env.h"

/* A connection's share of the server's memory: a staging area for each I/O queue. */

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
		error->class = ERROR_DENIED;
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

static void destroy_link(struct io_queue_slot *slot)
{
	link_destroy(slot->link, slot->queues->destroying);
	slot->link = NULL;
}

static void on_io_queue_broken(void *context, const struct error *error)
{
	struct io_queue_slot *slot = context;

	slot->queues->events->broken(slot->queues, error);
}

static void on_io_queue_changed(void *context)
{
	struct io_queue_slot *slot = context;

	slot->queues->events->changed(slot->queues);
}

static void on_io_queue_stopped(void *context)
{
	struct io_queue_slot *slot = context;

	io_stats_merge(slot->queues->totals, io_queue_stats(slot->io_queue));
	destroy_link(slot);
	slot->io_queue = NULL;
	worker_table_give_back(&slot->queues->env->workers, slot->worker);
	on_io_queue_changed(slot);
}

static int take_worker(struct io_queue_slot *slot, struct error *error)
{
	struct conn_queues *queues = slot->queues;
	struct worker *siblings[WIRE_QUEUES_MAX];
	unsigned count = 0;

	for (unsigned i = 0; i < queues->count; i++)
		if (queues->slots[i].io_queue != NULL)
			siblings[count++] = queues->slots[i].worker;
	return worker_table_take(&queues->env->workers, queues->resources->export->disks.backend,
				 siblings, count, loop_now(queues->env->world.main_loop),
				 &slot->worker, error);
}

static void start_io_queue(struct io_queue_slot *slot, const struct staging_area *staging)
{
	static const struct io_queue_events events = {on_io_queue_broken, on_io_queue_changed,
						      on_io_queue_stopped};
	const struct conn_resources *resources = slot->queues->resources;
	struct server_env *env = slot->queues->env;

	slot->io_queue = io_queue_start(&(struct io_queue_setup){
		.main_loop = env->world.main_loop,
		.worker = slot->worker->loop,
		.link = slot->link,
		.disks = &resources->export->disks,
		.pins = resources->export->pins,
		.grants =
			slot->queues->grants->state != GRANTS_UNUSED ? slot->queues->grants : NULL,
		.session = slot->queues->session,
		.staging = staging->base,
		.staging_bytes = resources->params.plan.staging_bytes,
		.staging_mr = staging->mr,
		.depth = resources->params.depth,
		.may_write = resources->params.may_write,
		.events = &events,
		.context = slot,
	});
}

static void on_link_failed(void *context, int code, const struct error *error)
{
	struct io_queue_slot *slot = context;

	if (slot->io_queue != NULL) {
		on_io_queue_broken(slot, error);
		return;
	}
	destroy_link(slot);
	slot->queues->events->failed(slot->queues, error);
}

static void on_link_accepted(void *context)
{
	struct io_queue_slot *slot = context;
	struct conn_queues *queues = slot->queues;
	const struct conn_params *params = &queues->resources->params;
	unsigned index = (unsigned)(slot - queues->slots);
	const struct staging_area *staging = &queues->resources->staging[index];
	struct error error;
	int err = 0;

	if (!list_is_linked(&queues->node))
		return;
	if (params->is_encrypted)
		err = ctrl_msg_encrypt_io_queue(queues->msgs, index, &slot->link, staging->base,
						params->may_write ? params->plan.staging_bytes : 0,
						&error);
	if (err == 0)
		err = take_worker(slot, &error);
	if (err < 0) {
		on_link_failed(slot, err, &error);
		return;
	}
	start_io_queue(slot, staging);
	if (++queues->started_count == queues->count)
		queues->events->started(queues);
}

static void join_slot(struct io_queue_slot *slot, struct link *link)
{
	static const struct link_owner owner = {on_link_accepted, on_link_failed};
	struct conn_queues *queues = slot->queues;
	struct link_setup setup = {
		.queue_params = queues->resources->params.plan.queue_params,
		.pd = queues->resources->pd,
		.owner = &owner,
		.context = slot,
	};
	struct error error;

	slot->token = (struct id){0};
	slot->link = link;

	int err = link_accept(link, &setup, &error);

	if (err < 0 && err != -EINPROGRESS) {
		on_link_failed(slot, err, &error);
		return;
	}
	if (++queues->joined_count == queues->count)
		queues->events->joined(queues);
	if (err == 0)
		on_link_accepted(slot);
}

void conn_queues_invite(struct conn_queues *queues, struct wire_opened *opened)
{
	queues->count = queues->resources->params.plan.count;
	for (unsigned i = 0; i < queues->count; i++) {
		queues->slots[i] = (struct io_queue_slot){.queues = queues, .token = id_random()};
		WIRE_QUEUE_ENTRY(opened, io_queues, i)->token = queues->slots[i].token;
	}
	list_append(&queues->env->joinable, &queues->node);
}

bool conn_queues_join(struct server_env *env, struct link *link, const struct id *token)
{
	list_for_each(queues, &env->joinable, struct conn_queues, node) {
		if (queues->msgs->link->info.kind != link->info.kind)
			continue;
		for (unsigned i = 0; i < queues->count; i++) {
			if (id_equal(&queues->slots[i].token, token)) {
				join_slot(&queues->slots[i], link);
				return true;
			}
		}
	}
	return false;
}

void conn_queues_finish(struct conn_queues *queues)
{
	list_remove(&queues->node);
	for (unsigned i = 0; i < queues->count; i++)
		if (queues->slots[i].io_queue != NULL)
			io_queue_finish(queues->slots[i].io_queue);
}

void conn_queues_cut(struct conn_queues *queues)
{
	list_remove(&queues->node);
	for (unsigned i = 0; i < queues->count; i++) {
		struct io_queue_slot *slot = &queues->slots[i];

		if (slot->io_queue != NULL) {
			io_queue_stop(slot->io_queue);
			link_disconnect(slot->link);
		} else if (slot->link != NULL) {
			destroy_link(slot);
		}
	}
}

bool conn_queues_are_idle(const struct conn_queues *queues)
{
	for (unsigned i = 0; i < queues->count; i++)
		if (queues->slots[i].io_queue != NULL &&
		    !io_queue_is_idle(queues->slots[i].io_queue))
			return false;
	return true;
}

bool conn_queues_are_stopped(const struct conn_queues *queues)
{
	for (unsigned i = 0; i < queues->count; i++)
		if (queues->slots[i].io_queue != NULL)
			return false;
	return true;
}

uint64_t conn_queues_oldest_request(const struct conn_queues *queues)
{
	uint64_t oldest = FOREVER;

	for (unsigned i = 0; i < queues->count; i++)
		if (queues->slots[i].io_queue != NULL)
			oldest =
				min_u64(oldest, io_queue_oldest_request(queues->slots[i].io_queue));
	return oldest;
}

void conn_queues_add_stats(const struct conn_queues *queues, struct io_stats *sum,
			   io_stats_adder *add)
{
	for (unsigned i = 0; i < queues->count; i++)
		if (queues->slots[i].io_queue != NULL)
			add(sum, io_queue_stats(queues->slots[i].io_queue));
}
