#include "client/session/io_queue.h"

#include <stdlib.h>

/* Grants. */

struct usage_message {
	struct wire_usage head;
	le16 weights[WIRE_SLOT_COUNT];
};

static bool take_offer(struct client_grants *grants, const struct wire_grants *message)
{
	uint32_t shift = from_le32(message->offer.part_shift);
	bool is_writable = wire_has_flag(&message->header, WIRE_GRANTS_WRITABLE);

	if (shift < WIRE_PART_SHIFT_MIN || shift > WIRE_PART_SHIFT_MAX)
		return false;
	if (grants->slots == NULL) {
		grants->slots = allocate(WIRE_SLOT_COUNT * sizeof(*grants->slots));
		grants->reported_weights = allocate(WIRE_SLOT_COUNT * sizeof(uint32_t));
		grants->is_writable = is_writable;
		atomic_store(&grants->part_shift, shift);
	}
	text_copy(grants->why_staged, sizeof(grants->why_staged), message->offer.why_staged);
	return shift == grants->part_shift && is_writable == grants->is_writable;
}

/* A grant needs a slot that is empty, and a recall must name the part that is in its slot. */
static bool take_change(struct client_grants *grants, const struct wire_grant *change)
{
	uint64_t offset = from_le64(change->offset), number = offset >> grants->part_shift;
	uint32_t bytes = from_le32(change->bytes);
	struct grant *grant = &grants->slots[wire_slot_of(number)];

	if (offset != number << grants->part_shift || bytes > BIT(grants->part_shift) ||
	    atomic_load(&grant->tag) != (bytes > 0 ? 0 : number + 1))
		return false;
	if (bytes > 0) {
		grant->address = from_le64(change->address);
		grant->bytes = bytes;
		grant->key = from_le32(change->key);
		grants->slot_count =
			(unsigned)max_u64(grants->slot_count, wire_slot_of(number) + 1);
	}
	atomic_store(&grant->tag, bytes > 0 ? number + 1 : 0);
	return true;
}

int client_grants_update(struct client_grants *grants, const struct wire_grants *message,
			 size_t size, bool *recalls, struct error *error)
{
	const struct wire_grant *changes = (const struct wire_grant *)(message + 1);
	uint32_t count = from_le32(message->count);
	bool is_sane = !grants->owes_answer && count <= WIRE_GRANTS_MAX &&
		       size >= sizeof(*message) + count * sizeof(*changes) &&
		       take_offer(grants, message);

	/* Recalls go last, so that no slot is filled again while a worker may still read it. */
	for (uint32_t i = 0; is_sane && i < count; i++)
		if (from_le32(changes[i].bytes) > 0)
			is_sane = take_change(grants, &changes[i]);
	*recalls = false;
	for (uint32_t i = 0; is_sane && i < count; i++) {
		if (from_le32(changes[i].bytes) == 0) {
			is_sane = take_change(grants, &changes[i]);
			*recalls = true;
		}
	}
	grants->owes_answer = true;
	return is_sane ? 0
		       : wire_violation(error, "grants that are out of turn, or could not work");
}

static uint64_t add_up_totals(const struct client_grants *grants, struct wire_totals *totals)
{
	uint64_t total_count = 0;

	for (unsigned command = DISK_READ; command <= DISK_WRITE; command++) {
		uint64_t count = 0, bytes = 0;

		for (unsigned i = 0; i < grants->usage_count; i++) {
			count += counter_get(&grants->usages[i]->counts[command]);
			bytes += counter_get(&grants->usages[i]->bytes[command]);
		}
		totals->counts[command] = to_le64(count);
		totals->bytes[command] = to_le64(bytes);
		total_count += count;
	}
	return total_count;
}

static le16 take_new_weight(struct client_grants *grants, unsigned slot)
{
	uint32_t earlier = grants->reported_weights[slot], sum = 0;

	for (unsigned i = 0; i < grants->usage_count; i++)
		sum += atomic_load_explicit(&grants->usages[i]->weights[slot],
					    memory_order_relaxed);
	grants->reported_weights[slot] = sum;
	return to_le16((uint16_t)min_u64(sum - earlier, UINT16_MAX));
}

void client_grants_report(struct client_grants *grants, bool is_answer)
{
	struct usage_message message;

	message.head = (struct wire_usage){
		.header = wire_header(WIRE_USAGE, is_answer ? WIRE_USAGE_ANSWER : 0)};

	uint64_t count = add_up_totals(grants, &message.head.totals);
	unsigned slot_count = count != grants->reported_count ? grants->slot_count : 0;

	if (slot_count == 0 && !is_answer)
		return;
	for (unsigned slot = 0; slot < slot_count; slot++)
		message.weights[slot] = take_new_weight(grants, slot);
	message.head.slot_count = to_le32(slot_count);
	grants->reported_count = count;
	grants->owes_answer &= !is_answer;
	ctrl_msg_send(grants->msgs, &message, sizeof(message.head) + slot_count * sizeof(le16));
}

void client_grants_destroy(struct client_grants *grants)
{
	free(grants->slots);
	free(grants->reported_weights);
}

/* Placing a request. */

enum {
	/* The held transfer, the new one, and a read-back after each. */
	DIRECT_ROOM = 4,
	BATCH_BYTES = 128 * 1024,
};

static_assert((int)DIRECT_ROOM <= (int)LINK_ROOM_MIN, "an idle link must take a request");

/* Where the link finds the request's data. */
static uint8_t *link_data(const struct io_request *req)
{
	return req->bounce ?: io_request_data(req);
}

static uint64_t request_offset(const struct io_request *req)
{
	return req->op->command == DISK_FLUSH ? 0 : req->op->offset + req->start;
}

/* Such a link reads and writes any memory, so it needs no region. */
static bool is_encrypted(const struct client_io_queue *io_queue)
{
	return io_queue->setup.pool_mr == NULL;
}

static size_t staging_need(const struct io_request *req)
{
	const struct disk_op *op = req->op;

	if (op->command == DISK_EXTENTS)
		return op->extent_count * sizeof(struct disk_extent);
	return disk_op_has_payload(op) ? req->length : 0;
}

/*
 * A card moves a page for less than the two copies into and out of a message. A lone request
 * travels in its message all the same, since one packet arrives sooner than two.
 */
static bool is_worth_a_transfer(const struct client_io_queue *io_queue,
				const struct io_request *req)
{
	return io_queue->setup.link->info.kind == LINK_RDMA && !is_encrypted(io_queue) &&
	       req->length >= ARENA_PAGE_BYTES && io_queue->setup.queue->active_count > 1;
}

/* Chooses how the data reaches the link. False means wait for room in the pool. */
static bool place_data(struct client_io_queue *io_queue, struct io_request *req, bool is_staged)
{
	const struct client_io_queue_setup *setup = &io_queue->setup;
	struct queue *queue = setup->queue;
	bool has_payload = disk_op_has_payload(req->op);
	const uint8_t *data = has_payload ? io_request_data(req) : NULL;
	const struct link_mr *buffer = buffer_mrs_find(&setup->buffers, data, req->length);
	bool is_in_pool = has_payload && range_fits((uintptr_t)data - (uintptr_t)queue->pool,
						    req->length, queue->pool_bytes);
	size_t need = staging_need(req);

	req->is_inline = is_staged && buffer == NULL && need > 0 && need <= WIRE_INLINE_BYTES &&
			 !(is_in_pool && is_worth_a_transfer(io_queue, req));
	req->mr = buffer ?: setup->pool_mr;
	if (!has_payload || req->is_inline || buffer != NULL || is_in_pool ||
	    is_encrypted(io_queue))
		return true;
	return queue_take_bounce(queue, req);
}

static void take_request(struct client_io_queue *io_queue, struct io_request *req,
			 enum io_request_state state)
{
	bool is_copied = req->is_inline || req->bounce != NULL || is_encrypted(io_queue);

	if (req->bounce != NULL && req->op->command == DISK_WRITE)
		memcpy(req->bounce, io_request_data(req), req->length);
	if (is_copied && disk_op_has_payload(req->op))
		counter_add(&io_queue->setup.queue->copied_bytes, req->length);
	io_request_enter(req, state);
	req->io_queue = io_queue;
	req->sent = loop_now(io_queue->setup.queue->loop);
	sampler_note_send(&io_queue->setup.queue->sampler, &req->sampled, req->op->command,
			  request_offset(req), req->length, req->sent);
	list_remove(&req->node);
	list_append(state == REQUEST_DIRECT ? &io_queue->direct : &io_queue->staged, &req->node);
	io_queue->request_count++;
}

static void break_io_queue(void *context, int code, const struct error *error)
{
	struct client_io_queue *io_queue = context;

	if (io_queue->failure != 0)
		return;
	io_queue->failure = code;
	io_queue->error = *error;
	io_queue->setup.queue->io_queues[io_queue->setup.path] = NULL;
	queue_schedule(io_queue->setup.queue);
	loop_post(io_queue->setup.queue->main_loop, &io_queue->broken);
}

/* The one-sided path. */

static bool find_grant(const struct client_io_queue *io_queue, struct io_request *req)
{
	const struct disk_op *op = req->op;
	bool is_plain_write = op->command == DISK_WRITE && !(op->flags & DISK_FUA);

	return (op->command == DISK_READ || is_plain_write) &&
	       client_grants_find(io_queue->setup.grants, request_offset(req), req->length,
				  is_plain_write, &req->place);
}

static bool proves_itself(const struct client_io_queue *io_queue, const struct io_request *req)
{
	const struct link_info *info = &io_queue->setup.link->info;

	return req->op->command == DISK_READ &&
	       (!info->has_unsure_reads || req->length <= info->mtu);
}

static void read_back(struct client_io_queue *io_queue, struct link_transfer transfer)
{
	transfer.mr = io_queue->setup.pool_mr;
	transfer.data = io_queue->setup.queue->pool + io_queue->setup.queue->pool_bytes;
	transfer.peer_address += transfer.length - 1;
	transfer.length = 1;
	transfer.notify = true;
	link_read(io_queue->setup.link, &transfer);
}

/* A batch ends in a read, whose completion proves that all before it is in place. */
static void post_held(struct client_io_queue *io_queue, bool ends_batch)
{
	const struct client_io_queue_setup *setup = &io_queue->setup;
	struct io_request *req = io_queue->held;
	struct link_transfer transfer = {
		.mr = req->mr,
		.data = link_data(req),
		.length = req->length,
		.peer_key = req->place.key,
		.peer_address = req->place.address,
	};

	io_queue->held = NULL;
	io_queue->batch_bytes = ends_batch ? 0 : io_queue->batch_bytes;
	req->ends_batch = ends_batch;
	transfer.notify = ends_batch && proves_itself(io_queue, req);
	if (req->op->command == DISK_WRITE)
		link_write(setup->link, &transfer);
	else
		link_read(setup->link, &transfer);
	if (ends_batch && !transfer.notify)
		read_back(io_queue, transfer);
}

static bool send_direct(struct client_io_queue *io_queue, struct io_request *req)
{
	if (link_room(io_queue->setup.link) < DIRECT_ROOM || !place_data(io_queue, req, false))
		return false;
	if (io_queue->held != NULL)
		post_held(io_queue, io_queue->batch_bytes >= BATCH_BYTES);
	take_request(io_queue, req, REQUEST_DIRECT);
	io_queue->held = req;
	io_queue->batch_bytes += req->length;
	return true;
}

static void on_transferred(void *context)
{
	struct client_io_queue *io_queue = context;

	for (bool is_done = io_queue->failure != 0; !is_done;) {
		struct io_request *req = list_first(&io_queue->direct, struct io_request, node);

		assert(req != NULL && req != io_queue->held);
		is_done = req->ends_batch;
		io_queue->request_count--;
		grant_usage_add(&io_queue->usage, req->op->command, req->place.slot, req->length);
		if (io_queue->draining_count > 0 && --io_queue->draining_count == 0)
			loop_post(io_queue->setup.queue->main_loop, &io_queue->drained);
		queue_complete(io_queue->setup.queue, req, 0, 0, 0);
	}
}

/* The staged path. */

/* On an encrypted link, each tag has a range of addresses. */
static void name_buffer(const struct client_io_queue *io_queue, const struct io_request *req,
			struct wire_request *request)
{
	if (is_encrypted(io_queue)) {
		request->buffer_address =
			to_le64((uint64_t)from_le16(request->tag) * WIRE_IO_BYTES_MAX);
		return;
	}
	request->buffer_key = to_le32(req->mr->key);
	request->buffer_address = to_le64(link_address_of(req->mr, link_data(req)));
}

/* The staged request with this tag, or NULL. */
static struct io_request *find_staged(const struct client_io_queue *io_queue, uint64_t tag)
{
	const struct queue *queue = io_queue->setup.queue;
	struct io_request *req = tag < queue->depth ? &queue->requests[tag] : NULL;

	return req != NULL && req->state == REQUEST_STAGED && req->io_queue == io_queue ? req
											: NULL;
}

static void *locate(void *context, uint64_t address, uint32_t length)
{
	const struct io_request *req = find_staged(context, address / WIRE_IO_BYTES_MAX);
	uint64_t offset = address % WIRE_IO_BYTES_MAX;

	if (req == NULL || req->op->command != DISK_READ ||
	    !range_fits(offset, length, req->length))
		return NULL;
	return io_request_data(req) + offset;
}

static struct wire_request encode_request(const struct client_io_queue *io_queue,
					  const struct io_request *req)
{
	const struct queue *queue = io_queue->setup.queue;
	const struct disk_op *op = req->op;
	struct wire_request request = {
		.command = (uint8_t)op->command,
		.flags = req->is_inline ? WIRE_REQUEST_INLINE : 0,
		.tag = to_le16((uint16_t)(req - queue->requests)),
		.length = to_le32(req->length),
		.offset = to_le64(request_offset(req)),
		.staging_offset = to_le32((uint32_t)req->staging_offset),
	};

	if (disk_command_modifies(op->command))
		request.flags |=
			(uint8_t)(op->command == DISK_ZERO ? op->flags : op->flags & DISK_FUA);
	if (op->command == DISK_EXTENTS)
		request.extent_count = to_le32(op->extent_count);
	if (op->command == DISK_READ && !req->is_inline)
		name_buffer(io_queue, req, &request);
	return request;
}

/* Room in the open message for the request and any inline data, or NULL. */
static struct wire_request *add_record(struct client_io_queue *io_queue,
				       const struct io_request *req)
{
	bool is_write = req->op->command == DISK_WRITE;

	if (is_write && !req->is_inline && link_room(io_queue->setup.link) < DIRECT_ROOM)
		return NULL;
	return packer_add(&io_queue->packer,
			  sizeof(struct wire_request) +
				  (is_write && req->is_inline ? req->length : 0));
}

static void send_payload(struct client_io_queue *io_queue, struct io_request *req,
			 struct wire_request *record)
{
	const struct remote_region *staging = &io_queue->setup.staging;

	req->write_number = req->is_inline ? 0 : ++io_queue->write_count;
	if (req->is_inline)
		memcpy(record + 1, io_request_data(req), req->length);
	else
		packer_write(&io_queue->packer,
			     &(struct link_transfer){
				     .mr = req->mr,
				     .data = link_data(req),
				     .length = req->length,
				     .peer_key = staging->key,
				     .peer_address = staging->address + req->staging_offset,
			     });
}

static void return_staging(struct client_io_queue *io_queue, const struct io_request *req)
{
	if (staging_need(req) > 0)
		arena_give_back(&io_queue->staging, req->staging_offset, staging_need(req));
}

static bool send_staged(struct client_io_queue *io_queue, struct io_request *req)
{
	size_t need = staging_need(req);

	req->staging_offset = 0;
	if (need > 0 && !arena_take(&io_queue->staging, need, &req->staging_offset))
		return false;

	struct wire_request *record =
		place_data(io_queue, req, true) ? add_record(io_queue, req) : NULL;

	if (record == NULL) {
		queue_return_bounce(io_queue->setup.queue, req);
		return_staging(io_queue, req);
		return false;
	}
	take_request(io_queue, req, REQUEST_STAGED);
	*record = encode_request(io_queue, req);
	if (req->op->command == DISK_WRITE)
		send_payload(io_queue, req, record);
	return true;
}

bool client_io_queue_send(struct client_io_queue *io_queue, struct io_request *req)
{
	return find_grant(io_queue, req) ? send_direct(io_queue, req) : send_staged(io_queue, req);
}

static bool use_withdrawn_buffer(const struct client_io_queue_setup *setup, struct list *requests)
{
	list_for_each(req, requests, struct io_request, node)
		if (req->mr != setup->pool_mr &&
		    req->mr != buffer_mrs_find(&setup->buffers, io_request_data(req), req->length))
			return true;
	return false;
}

static void send_answer(struct client_io_queue *io_queue)
{
	io_queue->owes_answer = false;
	loop_post(io_queue->setup.queue->main_loop, &io_queue->answer);
}

void client_io_queue_flush(struct client_io_queue *io_queue)
{
	if (io_queue->owes_answer && !use_withdrawn_buffer(&io_queue->setup, &io_queue->staged) &&
	    !use_withdrawn_buffer(&io_queue->setup, &io_queue->direct) &&
	    link_drain(io_queue->setup.link))
		send_answer(io_queue);
	if (io_queue->held != NULL)
		post_held(io_queue, true);
	packer_flush(&io_queue->packer);
}

bool client_io_queue_let_go(struct client_io_queue *io_queue, const struct io_request *req)
{
	struct error error;

	if (io_queue->is_link_gone || !disk_op_has_payload(req->op) || req->is_inline ||
	    req->bounce != NULL)
		return true;
	if (io_queue->setup.queue->io_queues[io_queue->setup.path] == io_queue)
		break_io_queue(io_queue,
			       error_set(&error, -ECANCELED,
					 "a call was given up while the connection had its buffer"),
			       &error);
	return false;
}

/* Gives the number of extents, or 0 if they are not a valid answer to the operation. */
static uint32_t decode_extents(struct disk_op *op, const struct wire_extent *from, size_t bytes)
{
	struct disk_extent *to = op->data;
	size_t count = bytes / sizeof(*from);
	uint64_t covered = 0;

	if (bytes % sizeof(*from) != 0 || count > op->extent_count)
		return 0;
	for (size_t i = 0; i < count; i++) {
		to[i].length = from_le32(from[i].length);
		to[i].flags = from_le32(from[i].flags) & (DISK_EXTENT_HOLE | DISK_EXTENT_ZERO);
		covered += to[i].length;
		if (to[i].length == 0 || covered > op->length)
			return 0;
	}
	return (uint32_t)count;
}

/* Finishes with the staging area, and delivers what came inline. False if that is wrong. */
static bool take_payload(struct client_io_queue *io_queue, struct io_request *req, int result,
			 const void *payload, size_t bytes)
{
	struct disk_op *op = req->op;

	return_staging(io_queue, req);
	if (req->is_abandoned)
		return true;
	if (result == 0 && op->command == DISK_EXTENTS) {
		uint32_t count = decode_extents(op, payload, bytes);

		op->extent_count = count > 0 ? count : op->extent_count;
		return count > 0;
	}
	if (bytes != (result == 0 && op->command == DISK_READ && req->is_inline ? req->length : 0))
		return false;
	if (bytes > 0)
		memcpy(io_request_data(req), payload, bytes);
	return true;
}

/* If such a write were ended, the link would go on to read memory that is the caller's again. */
static bool is_still_to_be_encrypted(const struct client_io_queue *io_queue,
				     const struct io_request *req)
{
	if (!is_encrypted(io_queue) || req->op->command != DISK_WRITE)
		return false;

	unsigned waiting_count = io_queue->idle_room - link_room(io_queue->setup.link);

	return req->write_number > io_queue->write_count - waiting_count;
}

static int take_reply(struct client_io_queue *io_queue, struct unpacker *message,
		      struct error *error)
{
	struct queue *queue = io_queue->setup.queue;
	const struct wire_reply *reply = unpacker_take(message, sizeof(*reply));
	size_t bytes = reply != NULL ? from_le32(reply->inline_bytes) : 0;
	const void *payload = unpacker_take(message, bytes);

	if (reply == NULL || payload == NULL)
		return wire_violation(error, "a reply that is cut short");
	if (io_queue->setup.check != NULL)
		return sample_check_take_reply(io_queue->setup.check, reply, payload, error);

	unsigned status = from_le16(reply->status);
	struct io_request *req = find_staged(io_queue, from_le16(reply->tag));

	if (req == NULL || is_still_to_be_encrypted(io_queue, req))
		return wire_violation(error, "a reply to no request");
	if (status == WIRE_SYNC_FAILED || status == WIRE_SHRUNK)
		return error_set_reason(
			error, status == WIRE_SHRUNK ? REASON_EXPORT_SHRUNK : REASON_WRITES_LOST,
			"%s, so acknowledged writes may be gone; check the server's disk, "
			"then attach afresh and check the file system",
			status == WIRE_SHRUNK ? "the export has shrunk"
					      : "a sync of the export failed");
	if (!take_payload(io_queue, req, wire_status_code(status), payload, bytes))
		return wire_violation(error, "a reply whose payload does not fit its request");
	io_queue->request_count--;
	queue_complete(queue, req, wire_status_code(status),
		       from_le32(reply->disk_us) * MICROSECOND,
		       from_le32(reply->limit_us) * MICROSECOND);
	return 0;
}

static void advance_check(struct client_io_queue *io_queue)
{
	struct sample_check *check = io_queue->setup.check;

	if (check == NULL || io_queue->failure != 0)
		return;
	sample_check_send(check, &io_queue->packer);
	if (sample_check_is_done(check)) {
		io_queue->setup.check = NULL;
		loop_post(io_queue->setup.queue->main_loop, &io_queue->checked);
	}
}

static void on_received(void *context, void *bytes, size_t size)
{
	struct client_io_queue *io_queue = context;
	struct unpacker message = {bytes, size};
	struct error error;

	while (message.left > 0 && io_queue->failure == 0) {
		int err = take_reply(io_queue, &message, &error);

		if (err < 0)
			break_io_queue(io_queue, err, &error);
	}
	advance_check(io_queue);
}

static void on_writable(void *context)
{
	struct client_io_queue *io_queue = context;

	advance_check(io_queue);
	queue_schedule(io_queue->setup.queue);
}

/* Orders from the main loop, and reports to it. */

static void on_attach(struct task *task)
{
	static const struct link_user user = {.received = on_received,
					      .transferred = on_transferred,
					      .writable = on_writable,
					      .broken = break_io_queue,
					      .locate = locate};
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, attach);

	link_start(io_queue->setup.link, io_queue->setup.queue->loop, &user, io_queue);
	io_queue->idle_room = link_room(io_queue->setup.link);
	advance_check(io_queue);
}

static void on_join(struct task *task)
{
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, join);
	struct queue *queue = io_queue->setup.queue;

	if (io_queue->failure != 0)
		return;
	queue->io_queues[io_queue->setup.path] = io_queue;
	queue->path_count = (unsigned)max_u64(queue->path_count, io_queue->setup.path + 1);
	queue_schedule(queue);
}

static void on_set_buffers(struct task *task)
{
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, set_buffers);

	io_queue->setup.buffers = *io_queue->new_buffers;
	io_queue->owes_answer = true;
	queue_schedule(io_queue->setup.queue);
}

static void on_drain(struct task *task)
{
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, drain);

	list_for_each(req, &io_queue->direct, struct io_request, node)
		io_queue->draining_count++;
	if (io_queue->draining_count == 0)
		loop_post(io_queue->setup.queue->main_loop, &io_queue->drained);
}

static void on_detach(struct task *task)
{
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, detach);
	struct queue *queue = io_queue->setup.queue;

	link_stop(io_queue->setup.link);
	queue->io_queues[io_queue->setup.path] = NULL;
	queue_schedule(queue);
	if (io_queue->owes_answer)
		send_answer(io_queue);
	loop_post(queue->main_loop, &io_queue->detached);
}

static void on_forget_link(struct task *task)
{
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, forget_link);

	io_queue->is_link_gone = true;
	queue_review_abandoned(io_queue->setup.queue);
}

static void on_release(struct task *task)
{
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, release);

	queue_replay(io_queue->setup.queue, &io_queue->staged);
	queue_replay(io_queue->setup.queue, &io_queue->direct);
	arena_destroy(&io_queue->staging);
	free(io_queue);
}

static void report_broken(struct task *task)
{
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, broken);

	io_queue->setup.events->broken(io_queue->setup.context, io_queue->failure,
				       &io_queue->error);
}

static void report_checked(struct task *task)
{
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, checked);

	io_queue->setup.events->checked(io_queue->setup.context);
}

static void report_answer(struct task *task)
{
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, answer);

	wait_group_done(io_queue->answers, io_queue->setup.queue->main_loop);
}

static void report_drained(struct task *task)
{
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, drained);

	io_queue->setup.events->drained(io_queue->setup.context);
}

static void report_detached(struct task *task)
{
	struct client_io_queue *io_queue = container_of(task, struct client_io_queue, detached);

	io_queue->setup.events->detached(io_queue->setup.context);
}

struct client_io_queue *client_io_queue_attach(const struct client_io_queue_setup *setup)
{
	struct client_io_queue *io_queue = allocate(sizeof(*io_queue));

	io_queue->setup = *setup;
	io_queue->packer.link = setup->link;
	io_queue->attach.run = on_attach;
	io_queue->join.run = on_join;
	io_queue->checked.run = report_checked;
	io_queue->set_buffers.run = on_set_buffers;
	io_queue->answer.run = report_answer;
	io_queue->drain.run = on_drain;
	io_queue->drained.run = report_drained;
	io_queue->detach.run = on_detach;
	io_queue->forget_link.run = on_forget_link;
	io_queue->release.run = on_release;
	io_queue->broken.run = report_broken;
	io_queue->detached.run = report_detached;
	arena_init(&io_queue->staging, setup->staging.bytes);
	list_init(&io_queue->staged);
	list_init(&io_queue->direct);
	loop_post(setup->queue->loop, &io_queue->attach);
	return io_queue;
}

void client_io_queue_join(struct client_io_queue *io_queue)
{
	loop_post(io_queue->setup.queue->loop, &io_queue->join);
}

void client_io_queue_set_buffers(struct client_io_queue *io_queue, const struct buffer_mrs *buffers,
				 struct wait_group *answers)
{
	io_queue->new_buffers = buffers;
	io_queue->answers = answers;
	wait_group_add(answers);
	loop_post(io_queue->setup.queue->loop, &io_queue->set_buffers);
}

void client_io_queue_drain_direct(struct client_io_queue *io_queue)
{
	loop_post(io_queue->setup.queue->loop, &io_queue->drain);
}

void client_io_queue_detach(struct client_io_queue *io_queue)
{
	loop_post(io_queue->setup.queue->loop, &io_queue->detach);
}

void client_io_queue_forget_link(struct client_io_queue *io_queue)
{
	loop_post(io_queue->setup.queue->loop, &io_queue->forget_link);
}

void client_io_queue_release(struct client_io_queue *io_queue)
{
	loop_post(io_queue->setup.queue->loop, &io_queue->release);
}
