/* Gives an admitted peer its memory and its I/O queues, and takes them back. */
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "server/session/peer.h"

/* An explicit setting on either side beats the default, which is to encrypt on TCP. */
static int agree_on_encryption(struct peer *peer, const struct wire_open *open, struct error *error)
{
	const struct server_settings *settings = &peer->server->settings;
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
	peer->grant.is_encrypted = is_on || (!is_off && peer->info.kind == LINK_TCP);
	return 0;
}

int grant_negotiate(struct peer *peer, const struct wire_open *open, struct error *error)
{
	struct grant *grant = &peer->grant;
	uint32_t io_queue_count = from_le32(open->queue_count);
	uint32_t depth = from_le32(open->queue_depth);
	uint32_t message_bytes = from_le32(open->message_bytes);
	uint32_t message_count = from_le32(open->message_count);

	if (io_queue_count == 0 || io_queue_count > WIRE_QUEUES_MAX || depth == 0 ||
	    message_bytes < wire_io_queue_params_min.message_bytes ||
	    message_count < wire_io_queue_params_min.message_count)
		return wire_violation(error, "an OPEN for queues that could not work");
	grant->features = wire_common_features(open->features);
	grant->depth = (unsigned)min_u64(depth, WIRE_DEPTH_MAX);
	grant->plan =
		(struct io_queue_plan){io_queue_count, wire_io_queue_params, STAGING_BYTES_DEFAULT};
	grant->plan.queue_params.message_bytes = (uint32_t)min_u64(
		round_down(message_bytes, KIB), wire_io_queue_params.message_bytes);
	grant->plan.queue_params.message_count =
		(uint32_t)min_u64(round_down(message_count, 2), wire_io_queue_params.message_count);
	peer->needs_all_io_queues = wire_has_flag(&open->header, WIRE_OPEN_ALL_QUEUES);
	return agree_on_encryption(peer, open, error);
}

static void add_notice(struct grant *grant, const char *text)
{
	text_append(grant->notice.text, sizeof(grant->notice.text), "%s%s",
		    grant->notice.text[0] != '\0' ? ". Also, " : "", text);
}

/* With `auto` the peer goes on staged, and is told why. */
static int do_without_window(struct peer *peer, int code, struct error *error)
{
	peer->grant.window_bytes = 0;
	if (peer->export->data_path == DATA_PATH_ONE_SIDED)
		return error_prefix(error, code, "the export has --data-path one-sided");
	error_prefix(error, code, "the data path is staged");
	add_notice(&peer->grant, error->text);
	return 0;
}

static int plan_window(struct peer *peer, struct error *error)
{
	const struct store *store = peer->export->store;
	struct grant *grant = &peer->grant;
	int err;

	if (store->window.base == NULL)
		return 0;
	grant->window_bytes = atomic_load(&store->size);
	grant->may_write_window = peer->is_writer && store->window.is_writable;
	if (grant->is_encrypted)
		err = error_set(error, -EACCES,
				"encryption rules out the one-sided path; --encrypt=off allows it");
	else
		err = budget_take_window(&peer->account, grant->window_bytes, error);
	return err < 0 ? do_without_window(peer, err, error) : 0;
}

static int take_io_queues(struct peer *peer, struct error *error)
{
	struct io_queue_plan plan = peer->grant.plan;
	int err = budget_take_io_queues(&peer->account, &plan,
					peer->needs_all_io_queues ? plan.count : 1, error);

	if (err == 0)
		peer->grant.plan = plan;
	return err;
}

static int plan_io_queues(struct peer *peer, struct error *error)
{
	const struct io_queue_plan *plan = &peer->grant.plan;
	int err = take_io_queues(peer, error);

	/* The window may be what leaves them no room. */
	if (err < 0 && peer->account.charge.window_bytes > 0) {
		budget_return_window(&peer->account);
		err = do_without_window(peer, err, error);
		if (err == 0)
			err = take_io_queues(peer, error);
	}
	if (err == 0 && plan->staging_bytes < STAGING_BYTES_DEFAULT) {
		text_format(
			error->text, sizeof(error->text),
			"the server grants smaller buffers, %u x %s; raise its memlock limit or "
			"--max-buffers for full speed",
			plan->count, size_text(plan->staging_bytes).text);
		add_notice(&peer->grant, error->text);
	}
	return err;
}

/* Registration, in the blocking pool. Fresh pages, so that no other session's data is in them. */

static int register_mr(struct peer *peer, void *base, uint64_t size, unsigned uses,
		       struct link_mr **mr, struct error *error)
{
	struct link_pd *pd = peer->msgs.link->pd;
	int err = pd->reg_mr(pd, base, size, uses, mr, error);

	if (err != -EACCES)
		return err;
	return error_set(error, err,
			 "the client is an older release, and the server's %s; upgrade the client",
			 error->text);
}

static int register_staging(struct peer *peer, struct io_queue_slot *slot, struct error *error)
{
	uint32_t bytes = peer->grant.plan.staging_bytes;
	unsigned uses = LINK_USE_SOURCE;

	if (peer->is_writer)
		uses |= LINK_USE_PEER_WRITES | wire_mr_uses(peer->grant.features);
	slot->staging = pages_map_at_random(
		bytes, uses & LINK_USE_ZERO_BASED ? LINK_ZERO_BASED_ALIGNMENT : HUGE_PAGE_BYTES);
	if (slot->staging == NULL)
		return error_set(error, -ENOMEM, "the server is out of memory; free some there");
	if (peer->grant.is_encrypted)
		return 0;
	return register_mr(peer, slot->staging, bytes, uses, &slot->staging_mr, error);
}

static int register_window(struct peer *peer, struct error *error)
{
	struct grant *grant = &peer->grant;
	unsigned uses = LINK_USE_PEER_READS | (grant->may_write_window ? LINK_USE_PEER_WRITES : 0) |
			wire_mr_uses(grant->features);
	int err = register_mr(peer, peer->export->store->window.base, grant->window_bytes, uses,
			      &grant->window_mr, error);

	return err < 0 ? do_without_window(peer, err, error) : 0;
}

static void register_work(struct job *job)
{
	struct peer *peer = container_of(job, struct peer, grant.job);
	struct grant *grant = &peer->grant;
	int err = 0;

	for (unsigned i = 0; i < grant->plan.count && err == 0; i++)
		err = register_staging(peer, &grant->slots[i], &grant->job_error);
	if (err == 0 && grant->window_bytes > 0)
		err = register_window(peer, &grant->job_error);
	grant->job_result = err;
}

static uint32_t key_of(const struct link_mr *mr)
{
	return mr != NULL ? mr->key : 0;
}

static uint64_t address_of(const struct link_mr *mr)
{
	return mr != NULL ? mr->address : 0;
}

static struct wire_addresses describe_addresses(const struct grant *grant)
{
	struct wire_addresses addresses = {.window = to_le64(address_of(grant->window_mr))};

	for (unsigned i = 0; i < grant->plan.count; i++)
		addresses.staging[i] = to_le64(address_of(grant->slots[i].staging_mr));
	return addresses;
}

static struct wire_opened describe_grant(const struct peer *peer)
{
	const struct grant *grant = &peer->grant;
	bool has_window = grant->window_mr != NULL;
	uint32_t flags = (grant->is_encrypted ? WIRE_OPENED_ENCRYPTED : 0) |
			 (has_window ? WIRE_OPENED_WINDOW_READS : 0) |
			 (has_window && grant->may_write_window ? WIRE_OPENED_WINDOW_WRITES : 0);
	struct wire_opened opened = {
		.header = wire_header(WIRE_OPENED, flags),
		.features = to_le64(grant->features),
		.instance = peer->export->instance,
		.cache = peer->export->history.cache,
		.epoch = to_le64(peer->is_writer ? peer->claim.epoch : 0),
		.size = to_le64(atomic_load(&peer->export->store->size)),
		.window_bytes = to_le64(grant->window_bytes),
		.window_key = to_le32(key_of(grant->window_mr)),
		.staging_bytes = to_le32(grant->plan.staging_bytes),
		.queue_count = to_le32(grant->plan.count),
		.queue_depth = to_le32(grant->depth),
		.message_bytes = to_le32(grant->plan.queue_params.message_bytes),
		.message_count = to_le32(grant->plan.queue_params.message_count),
	};

	for (unsigned i = 0; i < grant->plan.count; i++) {
		opened.io_queues[i].token = grant->slots[i].token;
		opened.io_queues[i].staging_key = to_le32(key_of(grant->slots[i].staging_mr));
	}
	text_copy(opened.notice, sizeof(opened.notice), grant->notice.text);
	return opened;
}

static void send_opened(struct peer *peer)
{
	struct grant *grant = &peer->grant;
	size_t size = sizeof(struct wire_opened);

	for (unsigned i = 0; i < grant->plan.count; i++)
		grant->slots[i].token = id_random();

	struct {
		struct wire_opened opened;
		struct wire_addresses addresses;
		struct wire_checkpoint checkpoint;
	} message = {describe_grant(peer), describe_addresses(grant),
		     checkpoint_to_wire(&peer->export->saved_checkpoint)};

	if (grant->features & WIRE_FEATURE_CHECKPOINTS)
		size = sizeof(message);
	else if (grant->features & WIRE_FEATURE_ADDRESSES)
		size += sizeof(message.addresses);
	ctrl_msg_send(&peer->msgs, &message, size);
}

static void register_done(struct job *job)
{
	struct peer *peer = container_of(job, struct peer, grant.job);

	peer->grant.is_job_running = false;
	if (peer->grant.window_mr == NULL)
		budget_return_window(&peer->account);
	if (peer->state != PEER_REGISTERING) {
		peer_advance(peer);
	} else if (peer->grant.job_result < 0) {
		peer_dismiss(peer, peer->grant.job_result, &peer->grant.job_error);
	} else if (!session_confirm(peer)) {
		peer_close(peer);
	} else {
		peer_enter(peer, PEER_OPEN);
		send_opened(peer);
	}
}

static void run_job(struct peer *peer, void (*work)(struct job *), void (*done)(struct job *))
{
	peer->grant.is_job_running = true;
	peer->grant.job.work = work;
	peer->grant.job.done = done;
	loop_offload(peer->server->world.main_loop, &peer->grant.job);
}

void grant_issue(struct peer *peer)
{
	struct error error;
	int err = plan_window(peer, &error);

	if (err == 0)
		err = plan_io_queues(peer, &error);
	if (err < 0) {
		peer_dismiss(peer, err, &error);
		return;
	}
	peer_enter(peer, PEER_REGISTERING);
	run_job(peer, register_work, register_done);
}

/* I/O queues. */

static void on_io_queue_changed(void *context)
{
	struct peer *peer = context;

	export_review(peer->export);
}

static void destroy_link(struct io_queue_slot *slot)
{
	link_destroy(slot->link, &slot->peer->destroying);
	slot->link = NULL;
}

static void on_io_queue_stopped(void *context, struct io_queue *io_queue)
{
	struct peer *peer = context;
	struct io_queue_slot *slot = peer->grant.slots;

	while (slot->io_queue != io_queue)
		slot++;
	destroy_link(slot);
	slot->io_queue = NULL;
	peer_advance(peer);
}

static void start_io_queue(struct peer *peer, struct io_queue_slot *slot)
{
	static const struct io_queue_events events = {peer_lose, on_io_queue_changed,
						      on_io_queue_stopped};
	struct server *server = peer->server;
	unsigned worker = server->next_worker++ % server->world.worker_count;

	slot->io_queue = io_queue_start(&(struct io_queue_setup){
		.main_loop = server->world.main_loop,
		.worker = server->world.workers[worker],
		.link = slot->link,
		.store = peer->export->store,
		.staging = slot->staging,
		.staging_bytes = peer->grant.plan.staging_bytes,
		.staging_mr = slot->staging_mr,
		.depth = peer->grant.depth,
		.may_write = peer->is_writer,
		.features = peer->grant.features,
		.stats = &peer->export->stats[worker],
		.events = &events,
		.context = peer,
	});
}

static void on_all_started(struct peer *peer)
{
	const struct grant *grant = &peer->grant;
	bool has_window = grant->window_mr != NULL;

	timer_stop(&peer->deadline);
	log_limited(LOG_LEVEL_INFO, "%s: %s has connected: %s, %s%s%s%s", peer->export->name,
		    peer_name(peer), peer->is_writer ? "read-write" : "read-only",
		    wire_data_path_name(has_window, has_window && (grant->may_write_window ||
								   !peer->is_writer)),
		    grant->is_encrypted ? ", encrypted" : "",
		    grant->notice.text[0] != '\0' ? "; " : "", grant->notice.text);
}

static void on_link_failed(void *context, int code, const struct error *error)
{
	struct io_queue_slot *slot = context;

	if (slot->io_queue != NULL) {
		peer_lose(slot->peer, code, error);
		return;
	}
	destroy_link(slot);
	peer_dismiss(slot->peer, code, error);
}

static void on_link_accepted(void *context)
{
	struct io_queue_slot *slot = context;
	struct peer *peer = slot->peer;
	struct grant *grant = &peer->grant;
	struct error error;
	int err = 0;

	if (peer->state != PEER_OPEN)
		return;
	if (grant->is_encrypted)
		err = ctrl_msg_encrypt_io_queue(
			&peer->msgs, (unsigned)(slot - grant->slots), &slot->link, slot->staging,
			peer->is_writer ? grant->plan.staging_bytes : 0, &error);
	if (err < 0) {
		on_link_failed(slot, err, &error);
		return;
	}
	start_io_queue(peer, slot);
	if (++grant->started_count == grant->plan.count)
		on_all_started(peer);
}

/* The client may write through the window before we hear that its last link is accepted. */
static void count_lease_as_used(struct peer *peer)
{
	struct lease *lease =
		peer->is_writer ? lease_find(&peer->export->history.writers, &peer->claim) : NULL;

	if (lease != NULL)
		lease->is_used = true;
}

static void join_slot(struct peer *peer, struct io_queue_slot *slot, struct link *link)
{
	static const struct link_owner owner = {on_link_accepted, on_link_failed};
	struct link_setup setup = {
		.queue_params = peer->grant.plan.queue_params,
		.pd = peer->msgs.link->pd,
		.owner = &owner,
		.context = slot,
	};
	struct error error;

	slot->peer = peer;
	slot->token = (struct id){0};
	slot->link = link;

	int err = link_accept(link, &setup, &error);

	if (err < 0 && err != -EINPROGRESS) {
		on_link_failed(slot, err, &error);
		return;
	}
	if (++peer->grant.joined_count == peer->grant.plan.count)
		count_lease_as_used(peer);
	if (err == 0)
		on_link_accepted(slot);
}

void grant_cut_io_queues(struct peer *peer)
{
	for (unsigned i = 0; i < peer->grant.plan.count; i++) {
		struct io_queue_slot *slot = &peer->grant.slots[i];

		if (slot->io_queue != NULL) {
			io_queue_stop(slot->io_queue);
			link_disconnect(slot->link);
		} else if (slot->link != NULL) {
			destroy_link(slot);
		}
	}
}

bool grant_join(struct peer *peer, struct link *link, const struct id *token)
{
	if (peer->state != PEER_OPEN || link->info.kind != peer->info.kind)
		return false;
	for (unsigned i = 0; i < peer->grant.plan.count; i++) {
		if (id_equal(&peer->grant.slots[i].token, token)) {
			join_slot(peer, &peer->grant.slots[i], link);
			return true;
		}
	}
	return false;
}

/* Release, in the blocking pool: unpinning a large export takes a while. */

static void release_work(struct job *job)
{
	struct peer *peer = container_of(job, struct peer, grant.job);
	struct link_pd *pd = peer->msgs.link->pd;
	struct grant *grant = &peer->grant;

	if (grant->window_mr != NULL)
		pd->dereg_mr(pd, grant->window_mr);
	for (unsigned i = 0; i < grant->plan.count; i++) {
		if (grant->slots[i].staging_mr != NULL)
			pd->dereg_mr(pd, grant->slots[i].staging_mr);
		pages_unmap(grant->slots[i].staging, grant->plan.staging_bytes);
	}
}

static void release_done(struct job *job)
{
	struct peer *peer = container_of(job, struct peer, grant.job);

	peer->grant.is_job_running = false;
	peer_advance(peer);
}

void grant_release(struct peer *peer)
{
	run_job(peer, release_work, release_done);
}
