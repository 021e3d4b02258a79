#include "client/lib/io_queue.h"

#include <stdlib.h>

enum {
	/* The held transfer, the new one, and a read-back after each. */
	DIRECT_ROOM = 4,
	BATCH_BYTES = 128 * 1024,
};

static_assert((int)DIRECT_ROOM <= (int)LINK_ROOM_MIN, "an idle link must take a piece");

static uint8_t *piece_data(const struct piece *piece)
{
	return (uint8_t *)piece->op->data + piece->start;
}

static uint64_t piece_offset(const struct piece *piece)
{
	return piece->op->command == DISK_FLUSH ? 0 : piece->op->offset + piece->start;
}

static void take_piece(struct lane *lane, struct piece *piece, enum piece_state state)
{
	assert(piece->state == PIECE_UNSENT);
	piece->state = state;
	piece->lane = lane;
	piece->sent = loop_now(lane->setup.queue->loop);
	list_remove(&piece->node);
	list_append(state == PIECE_DIRECT ? &lane->direct : &lane->staged, &piece->node);
	lane->piece_count++;
}

static void break_lane(void *context, int code, const struct error *error)
{
	struct lane *lane = context;

	if (lane->failure != 0)
		return;
	lane->failure = code;
	lane->error = *error;
	lane->setup.queue->lanes[lane->setup.path] = NULL;
	queue_schedule(lane->setup.queue);
	loop_post(lane->setup.queue->home, &lane->broken);
}

/* The one-sided path. */

static bool can_go_direct(const struct lane *lane, const struct piece *piece)
{
	const struct lane_window *window = &lane->setup.window;
	const struct disk_op *op = piece->op;
	bool is_plain_write = op->command == DISK_WRITE && !(op->flags & DISK_FUA);

	return (op->command == DISK_READ || (is_plain_write && window->is_writable)) &&
	       range_fits(piece_offset(piece), piece->length, window->bytes);
}

static bool proves_itself(const struct lane *lane, const struct piece *piece)
{
	const struct link_facts *facts = &lane->setup.link->facts;

	return piece->op->command == DISK_READ &&
	       (!facts->has_unsure_reads || piece->length <= facts->mtu);
}

static void read_back(struct lane *lane, struct link_transfer transfer)
{
	transfer.data = lane->setup.queue->pool + lane->setup.queue->pool_bytes;
	transfer.peer_address += transfer.length - 1;
	transfer.length = 1;
	transfer.notify = true;
	link_read(lane->setup.link, &transfer);
}

/* A batch ends in a read, whose completion proves that all before it is in place. */
static void post_held(struct lane *lane, bool ends_batch)
{
	const struct lane_setup *setup = &lane->setup;
	struct piece *piece = lane->held;
	struct link_transfer transfer = {
		.region = setup->pool_region,
		.data = piece_data(piece),
		.length = piece->length,
		.peer_key = setup->window.key,
		.peer_address = setup->window.address + piece_offset(piece),
	};

	lane->held = NULL;
	lane->batch_bytes = ends_batch ? 0 : lane->batch_bytes;
	piece->ends_batch = ends_batch;
	transfer.notify = ends_batch && proves_itself(lane, piece);
	if (piece->op->command == DISK_WRITE)
		link_write(setup->link, &transfer);
	else
		link_read(setup->link, &transfer);
	if (ends_batch && !transfer.notify)
		read_back(lane, transfer);
}

static bool send_direct(struct lane *lane, struct piece *piece)
{
	if (link_room(lane->setup.link) < DIRECT_ROOM)
		return false;
	if (lane->held != NULL)
		post_held(lane, lane->batch_bytes >= BATCH_BYTES);
	take_piece(lane, piece, PIECE_DIRECT);
	lane->held = piece;
	lane->batch_bytes += piece->length;
	return true;
}

static void on_transferred(void *context)
{
	struct lane *lane = context;

	for (bool is_done = lane->failure != 0; !is_done;) {
		struct piece *piece = list_first(&lane->direct, struct piece, node);

		assert(piece != NULL && piece != lane->held);
		is_done = piece->ends_batch;
		lane->piece_count--;
		queue_complete(lane->setup.queue, piece, 0, 0);
	}
}

/* The staged path. */

static size_t staging_need(const struct piece *piece)
{
	const struct disk_op *op = piece->op;

	if (op->command == DISK_EXTENTS)
		return op->extent_count * sizeof(struct disk_extent);
	return disk_op_has_payload(op) ? piece->length : 0;
}

static bool is_inline(const struct piece *piece)
{
	return staging_need(piece) > 0 && staging_need(piece) <= WIRE_INLINE_BYTES;
}

/* On a sealed link the pool is not registered, and has the address 0. */
static void name_buffer(const struct lane *lane, const uint8_t *data, struct wire_request *request)
{
	const struct link_region *region = lane->setup.pool_region;

	request->buffer_key = to_le32(region != NULL ? region->key : 0);
	request->buffer_address =
		to_le64(region != NULL ? link_address_of(region, data)
				       : (uint64_t)(data - lane->setup.queue->pool));
}

static struct wire_request encode_request(const struct lane *lane, const struct piece *piece)
{
	const struct queue *queue = lane->setup.queue;
	const struct disk_op *op = piece->op;
	struct wire_request request = {
		.command = (uint8_t)op->command,
		.flags = is_inline(piece) ? WIRE_REQUEST_INLINE : 0,
		.tag = to_le16((uint16_t)(piece - queue->pieces)),
		.length = to_le32(piece->length),
		.offset = to_le64(piece_offset(piece)),
		.staging_offset = to_le32((uint32_t)piece->staging_offset),
	};

	if (disk_command_modifies(op->command))
		request.flags |=
			(uint8_t)(op->command == DISK_ZERO ? op->flags : op->flags & DISK_FUA);
	if (op->command == DISK_EXTENTS)
		request.extent_count = to_le32(op->extent_count);
	if (op->command == DISK_READ && !is_inline(piece))
		name_buffer(lane, piece_data(piece), &request);
	return request;
}

static bool pack_request(struct lane *lane, const struct piece *piece)
{
	bool is_write = piece->op->command == DISK_WRITE;
	size_t inline_bytes = is_write && is_inline(piece) ? piece->length : 0;
	bool needs_transfer = is_write && !is_inline(piece);

	if (needs_transfer && link_room(lane->setup.link) < DIRECT_ROOM)
		return false;

	struct wire_request *record = packer_add(&lane->packer, sizeof(*record) + inline_bytes);

	if (record == NULL)
		return false;
	*record = encode_request(lane, piece);
	if (needs_transfer)
		packer_write(&lane->packer, &(struct link_transfer){
						    .region = lane->setup.pool_region,
						    .data = piece_data(piece),
						    .length = piece->length,
						    .peer_key = lane->setup.staging_key,
						    .peer_address = lane->setup.staging_address +
								    piece->staging_offset,
					    });
	else if (inline_bytes > 0)
		memcpy(record + 1, piece_data(piece), inline_bytes);
	return true;
}

static void return_staging(struct lane *lane, const struct piece *piece)
{
	if (staging_need(piece) > 0)
		arena_give_back(&lane->staging, piece->staging_offset, staging_need(piece));
}

static bool send_staged(struct lane *lane, struct piece *piece)
{
	size_t need = staging_need(piece);

	piece->staging_offset = 0;
	if (need > 0 && !arena_take(&lane->staging, need, &piece->staging_offset))
		return false;
	if (!pack_request(lane, piece)) {
		return_staging(lane, piece);
		return false;
	}
	take_piece(lane, piece, PIECE_STAGED);
	return true;
}

bool lane_send(struct lane *lane, struct piece *piece)
{
	return can_go_direct(lane, piece) ? send_direct(lane, piece) : send_staged(lane, piece);
}

void lane_flush(struct lane *lane)
{
	if (lane->held != NULL)
		post_held(lane, true);
	packer_flush(&lane->packer);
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
static bool take_payload(struct lane *lane, struct piece *piece, int result, const void *payload,
			 size_t bytes)
{
	struct disk_op *op = piece->op;

	return_staging(lane, piece);
	if (result == 0 && op->command == DISK_EXTENTS) {
		uint32_t count = decode_extents(op, payload, bytes);

		op->extent_count = count > 0 ? count : op->extent_count;
		return count > 0;
	}
	if (bytes !=
	    (result == 0 && op->command == DISK_READ && is_inline(piece) ? piece->length : 0))
		return false;
	if (bytes > 0)
		memcpy(piece_data(piece), payload, bytes);
	return true;
}

static int take_reply(struct lane *lane, struct unpacker *message, struct error *error)
{
	struct queue *queue = lane->setup.queue;
	const struct wire_reply *reply = unpacker_take(message, sizeof(*reply));
	size_t bytes = reply != NULL ? from_le32(reply->inline_bytes) : 0;
	const void *payload = unpacker_take(message, bytes);

	if (reply == NULL || payload == NULL)
		return wire_violation(error, "a reply that is cut short");

	unsigned tag = from_le16(reply->tag), status = from_le16(reply->status);
	struct piece *piece = tag < queue->depth ? &queue->pieces[tag] : NULL;

	if (piece == NULL || piece->state != PIECE_STAGED || piece->lane != lane)
		return wire_violation(error, "a reply to no request");
	if (status == WIRE_SYNC_FAILED || status == WIRE_SHRUNK)
		return error_set(error, -ESTALE,
				 "%s, so acknowledged writes may be gone; check the server's disk, "
				 "then attach afresh and check the file system",
				 status == WIRE_SHRUNK ? "the export has shrunk"
						       : "a sync of the export failed");
	if (!take_payload(lane, piece, wire_status_code(status), payload, bytes))
		return wire_violation(error, "a reply whose payload does not fit its request");
	lane->piece_count--;
	queue_complete(queue, piece, wire_status_code(status),
		       from_le32(reply->disk_us) * MICROSECOND);
	return 0;
}

static void on_received(void *context, void *bytes, size_t size)
{
	struct lane *lane = context;
	struct unpacker message = {bytes, size};
	struct error error;

	while (message.left > 0 && lane->failure == 0) {
		int err = take_reply(lane, &message, &error);

		if (err < 0)
			break_lane(lane, err, &error);
	}
}

static void on_writable(void *context)
{
	struct lane *lane = context;

	queue_schedule(lane->setup.queue);
}

/* Orders from home, and reports to it. */

static void on_attach(struct task *task)
{
	static const struct link_user user = {on_received, on_transferred, on_writable, break_lane};
	struct lane *lane = container_of(task, struct lane, attach);
	struct queue *queue = lane->setup.queue;

	queue->lanes[lane->setup.path] = lane;
	link_start(lane->setup.link, queue->loop, &user, lane);
	queue_schedule(queue);
}

static void on_detach(struct task *task)
{
	struct lane *lane = container_of(task, struct lane, detach);
	struct queue *queue = lane->setup.queue;

	link_stop(lane->setup.link);
	queue->lanes[lane->setup.path] = NULL;
	queue_schedule(queue);
	loop_post(queue->home, &lane->detached);
}

static void on_release(struct task *task)
{
	struct lane *lane = container_of(task, struct lane, release);

	queue_replay(lane->setup.queue, &lane->staged);
	queue_replay(lane->setup.queue, &lane->direct);
	arena_destroy(&lane->staging);
	free(lane);
}

static void report_broken(struct task *task)
{
	struct lane *lane = container_of(task, struct lane, broken);

	lane->setup.events->broken(lane->setup.context, lane->failure, &lane->error);
}

static void report_detached(struct task *task)
{
	struct lane *lane = container_of(task, struct lane, detached);

	lane->setup.events->detached(lane->setup.context);
}

struct lane *lane_attach(const struct lane_setup *setup)
{
	struct lane *lane = allocate(sizeof(*lane));

	lane->setup = *setup;
	lane->packer.link = setup->link;
	lane->backlog.best = FOREVER;
	lane->attach.run = on_attach;
	lane->detach.run = on_detach;
	lane->release.run = on_release;
	lane->broken.run = report_broken;
	lane->detached.run = report_detached;
	arena_init(&lane->staging, setup->staging_bytes);
	list_init(&lane->staged);
	list_init(&lane->direct);
	loop_post(setup->queue->loop, &lane->attach);
	return lane;
}

void lane_detach(struct lane *lane)
{
	loop_post(lane->setup.queue->loop, &lane->detach);
}

void lane_release(struct lane *lane)
{
	loop_post(lane->setup.queue->loop, &lane->release);
}
