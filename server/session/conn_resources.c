/* Gives an admitted conn its memory and its I/O queues, and takes them back. */
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "server/session/conn.h"

/* An explicit setting on either side beats the default, which is to encrypt on TCP. */
static int agree_on_encryption(struct conn *conn, const struct wire_open *open, struct error *error)
{
	const struct server_settings *settings = &conn->server->settings;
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
	conn->resources.is_encrypted = is_on || (!is_off && conn->info.kind == LINK_TCP);
	return 0;
}

int conn_resources_negotiate(struct conn *conn, const struct wire_open *open, struct error *error)
{
	struct conn_resources *resources = &conn->resources;
	uint32_t io_queue_count = from_le32(open->queue_count);
	uint32_t depth = from_le32(open->queue_depth);
	uint32_t message_bytes = from_le32(open->message_bytes);
	uint32_t message_count = from_le32(open->message_count);

	if (io_queue_count == 0 || io_queue_count > WIRE_QUEUES_MAX || depth == 0 ||
	    message_bytes < wire_io_queue_params_min.message_bytes ||
	    message_count < wire_io_queue_params_min.message_count)
		return wire_violation(error, "an OPEN for queues that could not work");
	resources->features = wire_common_features(open->features);
	resources->depth = (unsigned)min_u64(depth, WIRE_DEPTH_MAX);
	resources->plan =
		(struct io_queue_plan){io_queue_count, wire_io_queue_params, STAGING_BYTES_DEFAULT};
	resources->plan.queue_params.message_bytes = (uint32_t)min_u64(
		round_down(message_bytes, KIB), wire_io_queue_params.message_bytes);
	resources->plan.queue_params.message_count =
		(uint32_t)min_u64(round_down(message_count, 2), wire_io_queue_params.message_count);
	conn->needs_all_io_queues = wire_has_flag(&open->header, WIRE_OPEN_ALL_QUEUES);
	return agree_on_encryption(conn, open, error);
}

static void add_notice(struct conn_resources *resources, const char *text)
{
	text_append(resources->notice.text, sizeof(resources->notice.text), "%s%s",
		    resources->notice.text[0] != '\0' ? ". Also, " : "", text);
}

/* With `auto` the conn goes on staged, and is told why. */
static int do_without_window(struct conn *conn, int code, struct error *error)
{
	conn->resources.window_bytes = 0;
	if (conn->export->data_path == DATA_PATH_ONE_SIDED)
		return error_prefix(error, code, "the export has --data-path one-sided");
	error_prefix(error, code, "the data path is staged");
	add_notice(&conn->resources, error->text);
	return 0;
}

static int plan_window(struct conn *conn, struct error *error)
{
	const struct backend *backend = conn->export->backend;
	struct conn_resources *resources = &conn->resources;
	int err;

	if (backend->window.base == NULL)
		return 0;
	resources->window_bytes = atomic_load(&backend->size);
	resources->may_write_window = conn->is_writer && backend->window.is_writable;
	if (resources->is_encrypted)
		err = error_set(error, -EACCES,
				"encryption rules out the one-sided path; --encrypt=off allows it");
	else
		err = mem_quota_take_window(&conn->account, resources->window_bytes, error);
	return err < 0 ? do_without_window(conn, err, error) : 0;
}

static int take_io_queues(struct conn *conn, struct error *error)
{
	struct io_queue_plan plan = conn->resources.plan;
	int err = mem_quota_take_io_queues(&conn->account, &plan,
					   conn->needs_all_io_queues ? plan.count : 1, error);

	if (err == 0)
		conn->resources.plan = plan;
	return err;
}

static int plan_io_queues(struct conn *conn, struct error *error)
{
	const struct io_queue_plan *plan = &conn->resources.plan;
	int err = take_io_queues(conn, error);

	/* The window may be what leaves them no room. */
	if (err < 0 && conn->account.charge.window_bytes > 0) {
		mem_quota_return_window(&conn->account);
		err = do_without_window(conn, err, error);
		if (err == 0)
			err = take_io_queues(conn, error);
	}
	if (err == 0 && plan->staging_bytes < STAGING_BYTES_DEFAULT) {
		text_format(
			error->text, sizeof(error->text),
			"the server grants smaller buffers, %u x %s; raise its memlock limit or "
			"--max-buffers for full speed",
			plan->count, size_text(plan->staging_bytes).text);
		add_notice(&conn->resources, error->text);
	}
	return err;
}

/* Registration, in the blocking pool. Fresh pages, so that no other session's data is in them. */

static int register_mr(struct conn *conn, void *base, uint64_t size, unsigned uses,
		       struct link_mr **mr, struct error *error)
{
	struct link_pd *pd = conn->msgs.link->pd;
	int err = pd->reg_mr(pd, base, size, uses, mr, error);

	if (err != -EACCES)
		return err;
	return error_set(error, err,
			 "the client is an older release, and the server's %s; upgrade the client",
			 error->text);
}

static int register_staging(struct conn *conn, struct io_queue_slot *slot, struct error *error)
{
	uint32_t bytes = conn->resources.plan.staging_bytes;
	unsigned uses = LINK_USE_SOURCE;

	if (conn->is_writer)
		uses |= LINK_USE_PEER_WRITES | wire_mr_uses(conn->resources.features);
	slot->staging = pages_map_at_random(
		bytes, uses & LINK_USE_ZERO_BASED ? LINK_ZERO_BASED_ALIGNMENT : HUGE_PAGE_BYTES);
	if (slot->staging == NULL)
		return error_set(error, -ENOMEM, "the server is out of memory; free some there");
	if (conn->resources.is_encrypted)
		return 0;
	return register_mr(conn, slot->staging, bytes, uses, &slot->staging_mr, error);
}

static int register_window(struct conn *conn, struct error *error)
{
	struct conn_resources *resources = &conn->resources;
	unsigned uses = LINK_USE_PEER_READS |
			(resources->may_write_window ? LINK_USE_PEER_WRITES : 0) |
			wire_mr_uses(resources->features);
	int err = register_mr(conn, conn->export->backend->window.base, resources->window_bytes,
			      uses, &resources->window_mr, error);

	return err < 0 ? do_without_window(conn, err, error) : 0;
}

static void register_work(struct job *job)
{
	struct conn *conn = container_of(job, struct conn, resources.job);
	struct conn_resources *resources = &conn->resources;
	int err = 0;

	for (unsigned i = 0; i < resources->plan.count && err == 0; i++)
		err = register_staging(conn, &resources->slots[i], &resources->job_error);
	if (err == 0 && resources->window_bytes > 0)
		err = register_window(conn, &resources->job_error);
	resources->job_result = err;
}

static uint32_t key_of(const struct link_mr *mr)
{
	return mr != NULL ? mr->key : 0;
}

static uint64_t address_of(const struct link_mr *mr)
{
	return mr != NULL ? mr->address : 0;
}

static struct wire_addresses describe_addresses(const struct conn_resources *resources)
{
	struct wire_addresses addresses = {.window = to_le64(address_of(resources->window_mr))};

	for (unsigned i = 0; i < resources->plan.count; i++)
		addresses.staging[i] = to_le64(address_of(resources->slots[i].staging_mr));
	return addresses;
}

static struct wire_opened describe_resources(const struct conn *conn)
{
	const struct conn_resources *resources = &conn->resources;
	bool has_window = resources->window_mr != NULL;
	uint32_t flags =
		(resources->is_encrypted ? WIRE_OPENED_ENCRYPTED : 0) |
		(has_window ? WIRE_OPENED_WINDOW_READS : 0) |
		(has_window && resources->may_write_window ? WIRE_OPENED_WINDOW_WRITES : 0);
	struct wire_opened opened = {
		.header = wire_header(WIRE_OPENED, flags),
		.features = to_le64(resources->features),
		.instance = conn->export->instance,
		.cache = conn->export->export_state.cache,
		.epoch = to_le64(conn->is_writer ? conn->claim.epoch : 0),
		.size = to_le64(atomic_load(&conn->export->backend->size)),
		.window_bytes = to_le64(resources->window_bytes),
		.window_key = to_le32(key_of(resources->window_mr)),
		.staging_bytes = to_le32(resources->plan.staging_bytes),
		.queue_count = to_le32(resources->plan.count),
		.queue_depth = to_le32(resources->depth),
		.message_bytes = to_le32(resources->plan.queue_params.message_bytes),
		.message_count = to_le32(resources->plan.queue_params.message_count),
	};

	for (unsigned i = 0; i < resources->plan.count; i++) {
		opened.io_queues[i].token = resources->slots[i].token;
		opened.io_queues[i].staging_key = to_le32(key_of(resources->slots[i].staging_mr));
	}
	text_copy(opened.notice, sizeof(opened.notice), resources->notice.text);
	return opened;
}

static void send_opened(struct conn *conn)
{
	struct conn_resources *resources = &conn->resources;
	size_t size = sizeof(struct wire_opened);

	for (unsigned i = 0; i < resources->plan.count; i++)
		resources->slots[i].token = id_random();

	struct {
		struct wire_opened opened;
		struct wire_addresses addresses;
		struct wire_checkpoint checkpoint;
	} message = {describe_resources(conn), describe_addresses(resources),
		     checkpoint_to_wire(&conn->export->saved_checkpoint)};

	if (resources->features & WIRE_FEATURE_CHECKPOINTS)
		size = sizeof(message);
	else if (resources->features & WIRE_FEATURE_ADDRESSES)
		size += sizeof(message.addresses);
	ctrl_msg_send(&conn->msgs, &message, size);
}

static void register_done(struct job *job)
{
	struct conn *conn = container_of(job, struct conn, resources.job);

	conn->resources.is_job_running = false;
	if (conn->resources.window_mr == NULL)
		mem_quota_return_window(&conn->account);
	if (conn->state != CONN_REGISTERING) {
		conn_advance(conn);
	} else if (conn->resources.job_result < 0) {
		conn_dismiss(conn, conn->resources.job_result, &conn->resources.job_error);
	} else if (!session_confirm(conn)) {
		conn_close(conn);
	} else {
		conn_enter(conn, CONN_OPEN);
		send_opened(conn);
	}
}

static void run_job(struct conn *conn, void (*work)(struct job *), void (*done)(struct job *))
{
	conn->resources.is_job_running = true;
	conn->resources.job.work = work;
	conn->resources.job.done = done;
	loop_offload(conn->server->world.main_loop, &conn->resources.job);
}

void conn_resources_issue(struct conn *conn)
{
	struct error error;
	int err = plan_window(conn, &error);

	if (err == 0)
		err = plan_io_queues(conn, &error);
	if (err < 0) {
		conn_dismiss(conn, err, &error);
		return;
	}
	conn_enter(conn, CONN_REGISTERING);
	run_job(conn, register_work, register_done);
}

/* I/O queues. */

static void on_io_queue_changed(void *context)
{
	struct conn *conn = context;

	export_review(conn->export);
}

static void destroy_link(struct io_queue_slot *slot)
{
	link_destroy(slot->link, &slot->conn->destroying);
	slot->link = NULL;
}

static void on_io_queue_stopped(void *context, struct io_queue *io_queue)
{
	struct conn *conn = context;
	struct io_queue_slot *slot = conn->resources.slots;

	while (slot->io_queue != io_queue)
		slot++;
	destroy_link(slot);
	slot->io_queue = NULL;
	conn_advance(conn);
}

static void start_io_queue(struct conn *conn, struct io_queue_slot *slot)
{
	static const struct io_queue_events events = {conn_lose, on_io_queue_changed,
						      on_io_queue_stopped};
	struct server *server = conn->server;
	unsigned worker = server->next_worker++ % server->world.worker_count;

	slot->io_queue = io_queue_start(&(struct io_queue_setup){
		.main_loop = server->world.main_loop,
		.worker = server->world.workers[worker],
		.link = slot->link,
		.backend = conn->export->backend,
		.staging = slot->staging,
		.staging_bytes = conn->resources.plan.staging_bytes,
		.staging_mr = slot->staging_mr,
		.depth = conn->resources.depth,
		.may_write = conn->is_writer,
		.features = conn->resources.features,
		.stats = &conn->export->stats[worker],
		.events = &events,
		.context = conn,
	});
}

static void on_all_started(struct conn *conn)
{
	const struct conn_resources *resources = &conn->resources;
	bool has_window = resources->window_mr != NULL;

	timer_stop(&conn->deadline);
	log_limited(LOG_LEVEL_INFO, "%s: %s has connected: %s, %s%s%s%s", conn->export->name,
		    conn_name(conn), conn->is_writer ? "read-write" : "read-only",
		    wire_data_path_name(has_window, has_window && (resources->may_write_window ||
								   !conn->is_writer)),
		    resources->is_encrypted ? ", encrypted" : "",
		    resources->notice.text[0] != '\0' ? "; " : "", resources->notice.text);
}

static void on_link_failed(void *context, int code, const struct error *error)
{
	struct io_queue_slot *slot = context;

	if (slot->io_queue != NULL) {
		conn_lose(slot->conn, code, error);
		return;
	}
	destroy_link(slot);
	conn_dismiss(slot->conn, code, error);
}

static void on_link_accepted(void *context)
{
	struct io_queue_slot *slot = context;
	struct conn *conn = slot->conn;
	struct conn_resources *resources = &conn->resources;
	struct error error;
	int err = 0;

	if (conn->state != CONN_OPEN)
		return;
	if (resources->is_encrypted)
		err = ctrl_msg_encrypt_io_queue(
			&conn->msgs, (unsigned)(slot - resources->slots), &slot->link,
			slot->staging, conn->is_writer ? resources->plan.staging_bytes : 0, &error);
	if (err < 0) {
		on_link_failed(slot, err, &error);
		return;
	}
	start_io_queue(conn, slot);
	if (++resources->started_count == resources->plan.count)
		on_all_started(conn);
}

/* The client may write through the window before we hear that its last link is accepted. */
static void count_lease_as_used(struct conn *conn)
{
	struct lease *lease =
		conn->is_writer ? lease_find(&conn->export->export_state.writers, &conn->claim)
				: NULL;

	if (lease != NULL)
		lease->is_used = true;
}

static void join_slot(struct conn *conn, struct io_queue_slot *slot, struct link *link)
{
	static const struct link_owner owner = {on_link_accepted, on_link_failed};
	struct link_setup setup = {
		.queue_params = conn->resources.plan.queue_params,
		.pd = conn->msgs.link->pd,
		.owner = &owner,
		.context = slot,
	};
	struct error error;

	slot->conn = conn;
	slot->token = (struct id){0};
	slot->link = link;

	int err = link_accept(link, &setup, &error);

	if (err < 0 && err != -EINPROGRESS) {
		on_link_failed(slot, err, &error);
		return;
	}
	if (++conn->resources.joined_count == conn->resources.plan.count)
		count_lease_as_used(conn);
	if (err == 0)
		on_link_accepted(slot);
}

void conn_resources_cut_io_queues(struct conn *conn)
{
	for (unsigned i = 0; i < conn->resources.plan.count; i++) {
		struct io_queue_slot *slot = &conn->resources.slots[i];

		if (slot->io_queue != NULL) {
			io_queue_stop(slot->io_queue);
			link_disconnect(slot->link);
		} else if (slot->link != NULL) {
			destroy_link(slot);
		}
	}
}

bool conn_resources_join(struct conn *conn, struct link *link, const struct id *token)
{
	if (conn->state != CONN_OPEN || link->info.kind != conn->info.kind)
		return false;
	for (unsigned i = 0; i < conn->resources.plan.count; i++) {
		if (id_equal(&conn->resources.slots[i].token, token)) {
			join_slot(conn, &conn->resources.slots[i], link);
			return true;
		}
	}
	return false;
}

/* Release, in the blocking pool: unpinning a large export takes a while. */

static void release_work(struct job *job)
{
	struct conn *conn = container_of(job, struct conn, resources.job);
	struct link_pd *pd = conn->msgs.link->pd;
	struct conn_resources *resources = &conn->resources;

	if (resources->window_mr != NULL)
		pd->dereg_mr(pd, resources->window_mr);
	for (unsigned i = 0; i < resources->plan.count; i++) {
		if (resources->slots[i].staging_mr != NULL)
			pd->dereg_mr(pd, resources->slots[i].staging_mr);
		pages_unmap(resources->slots[i].staging, resources->plan.staging_bytes);
	}
}

static void release_done(struct job *job)
{
	struct conn *conn = container_of(job, struct conn, resources.job);

	conn->resources.is_job_running = false;
	conn_advance(conn);
}

void conn_resources_release(struct conn *conn)
{
	run_job(conn, release_work, release_done);
}
