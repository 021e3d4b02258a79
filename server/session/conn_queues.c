#include "server/session/conn_queues.h"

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
