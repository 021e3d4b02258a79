#include "server/session/io_queue.h"

#include <stdlib.h>

#include "common/base/arena.h"
#include "common/wire/records.h"

enum request_state {      /* who may touch the request's part of the staging area */
	REQUEST_IDLE,     /* the client */
	REQUEST_ON_DISK,  /* the store, until done(), even after the link has gone */
	REQUEST_ANSWERED, /* the lane, which waits for room to reply */
};

struct request {
	struct disk_op op;
	struct server_lane *lane;
	struct list node;
	enum request_state state;
	enum wire_status status;
	bool is_inline;
	uint32_t buffer_key;
	uint64_t buffer_address;
	uint64_t arrived;
	uint64_t disk_time;
};

enum lane_state {
	LANE_RUNNING,
	LANE_FINISHING, /* ignores new requests, which the client will send again */
	LANE_BROKEN,    /* waits to be stopped */
	LANE_STOPPING,  /* waits for the disk */
};

struct server_lane {
	struct server_lane_setup setup;
	enum lane_state state;
	struct disk *disk;
	struct packer packer;
	struct list on_disk; /* oldest first */
	struct list answered;
	struct task pump;
	counter oldest_request;
	atomic_bool is_quiet;

	struct task start, finish, stop;      /* posted to the worker */
	struct task broken, changed, stopped; /* posted home */
	bool is_told_to_stop;                 /* the home loop's */
	int failure;
	struct error error;

	struct request requests[]; /* by tag */
};

static void break_lane(void *context, int code, const struct error *error)
{
	struct server_lane *lane = context;

	if (lane->state >= LANE_BROKEN)
		return;
	lane->state = LANE_BROKEN;
	lane->failure = code;
	lane->error = *error;
	loop_post(lane->setup.home, &lane->broken);
}

static void schedule_pump(void *context)
{
	struct server_lane *lane = context;

	loop_defer(lane->setup.worker, &lane->pump);
}

/* Replies. */

static void answer(struct request *request, enum wire_status status)
{
	request->state = REQUEST_ANSWERED;
	request->status = status;
	list_remove(&request->node);
	list_append(&request->lane->answered, &request->node);
	schedule_pump(request->lane);
}

static enum wire_status status_of(struct server_lane *lane, int result)
{
	enum store_damage damage = result < 0 ? lane->setup.store->damage : STORE_INTACT;

	if (damage == STORE_INTACT)
		return wire_status_of(result);
	loop_post(lane->setup.home, &lane->changed);
	return damage == STORE_SHRUNK ? WIRE_SHRUNK : WIRE_SYNC_FAILED;
}

static void on_disk_done(struct disk_op *op, int result)
{
	struct request *request = container_of(op, struct request, op);
	struct server_lane *lane = request->lane;

	assert(request->state == REQUEST_ON_DISK);
	request->disk_time = loop_now(lane->setup.worker) - request->arrived;
	loop_note_load(lane->setup.worker, disk_op_load(op));
	io_stats_count(lane->setup.stats, op, result);
	histogram_add(&lane->setup.stats->disk_time, request->disk_time);
	answer(request, status_of(lane, result));
}

static uint32_t reply_inline_bytes(const struct request *request)
{
	if (request->status != WIRE_OK)
		return 0;
	if (request->op.command == DISK_EXTENTS)
		return request->op.extent_count * (uint32_t)sizeof(struct wire_extent);
	return request->op.command == DISK_READ && request->is_inline ? request->op.length : 0;
}

static void encode_extents(struct wire_extent *to, const struct disk_op *op)
{
	const struct disk_extent *from = op->data;

	for (uint32_t i = 0; i < op->extent_count; i++)
		to[i] = (struct wire_extent){to_le32(from[i].length), to_le32(from[i].flags)};
}

static bool send_reply(struct server_lane *lane, const struct request *request)
{
	const struct disk_op *op = &request->op;
	uint32_t inline_bytes = reply_inline_bytes(request);
	bool writes_data =
		request->status == WIRE_OK && op->command == DISK_READ && !request->is_inline;

	if (writes_data && link_room(lane->setup.link) == 0)
		return false;

	struct wire_reply *reply = packer_add(&lane->packer, sizeof(*reply) + inline_bytes);

	if (reply == NULL)
		return false;
	*reply = (struct wire_reply){
		.tag = to_le16((uint16_t)(request - lane->requests)),
		.status = to_le16(request->status),
		.inline_bytes = to_le32(inline_bytes),
		.disk_us = to_le32((uint32_t)min_u64(request->disk_time / MICROSECOND, UINT32_MAX)),
	};
	if (writes_data)
		packer_write(&lane->packer, &(struct link_transfer){
						    .region = lane->setup.staging_region,
						    .data = op->data,
						    .length = op->length,
						    .peer_key = request->buffer_key,
						    .peer_address = request->buffer_address,
					    });
	else if (inline_bytes > 0 && op->command == DISK_EXTENTS)
		encode_extents((struct wire_extent *)(reply + 1), op);
	else if (inline_bytes > 0)
		memcpy(reply + 1, op->data, inline_bytes);
	return true;
}

static void send_replies(struct server_lane *lane)
{
	list_for_each(request, &lane->answered, struct request, node) {
		if (!send_reply(lane, request))
			break;
		list_remove(&request->node);
		request->state = REQUEST_IDLE;
	}
	packer_flush(&lane->packer);
}

static void pump(struct task *task)
{
	struct server_lane *lane = container_of(task, struct server_lane, pump);
	const struct request *oldest = list_first(&lane->on_disk, struct request, node);

	counter_set(&lane->oldest_request, oldest != NULL ? oldest->arrived : FOREVER);
	if (lane->state < LANE_BROKEN)
		send_replies(lane);
	if (oldest != NULL)
		return;
	if (lane->state == LANE_FINISHING && !atomic_exchange(&lane->is_quiet, true))
		loop_post(lane->setup.home, &lane->changed);
	if (lane->state == LANE_STOPPING) {
		lane->setup.store->ops->close_disk(lane->disk);
		loop_post(lane->setup.home, &lane->stopped);
	}
}

/* Requests. */

static enum wire_status check_command(const struct server_lane *lane, const struct disk_op *op)
{
	static const unsigned allowed_flags[DISK_COMMAND_COUNT] = {
		[DISK_WRITE] = DISK_FUA,
		[DISK_TRIM] = DISK_FUA,
		[DISK_ZERO] = DISK_FUA | DISK_NO_HOLE | DISK_FAST_ZERO,
	};

	if (op->command >= DISK_COMMAND_COUNT || (op->flags & ~allowed_flags[op->command]) != 0)
		return WIRE_INVALID;
	if (disk_command_modifies(op->command) && !lane->setup.may_write)
		return WIRE_READ_ONLY;
	if (op->command == DISK_FLUSH)
		return op->offset == 0 && op->length == 0 ? WIRE_OK : WIRE_INVALID;
	if (op->length == 0)
		return WIRE_INVALID;
	if (!range_fits(op->offset, op->length, lane->setup.store->size))
		return op->command == DISK_WRITE || op->command == DISK_ZERO ? WIRE_NO_SPACE
									     : WIRE_INVALID;
	return WIRE_OK;
}

/* Points the operation at the part of the staging area that the client has set aside for it. */
static enum wire_status place_data(struct request *request, uint32_t staging_offset)
{
	const struct server_lane_setup *setup = &request->lane->setup;
	struct disk_op *op = &request->op;
	uint64_t bytes = op->length;

	if (op->command == DISK_EXTENTS) {
		if (op->extent_count == 0 || op->extent_count > DISK_EXTENTS_MAX)
			return WIRE_INVALID;
		bytes = op->extent_count * sizeof(struct disk_extent);
	} else if (!disk_op_has_payload(op)) {
		return WIRE_OK;
	}
	if (bytes > (request->is_inline ? WIRE_INLINE_BYTES : WIRE_PIECE_BYTES) ||
	    staging_offset % ARENA_PAGE_BYTES != 0 ||
	    !range_fits(staging_offset, bytes, setup->staging_bytes))
		return WIRE_INVALID;
	op->data = setup->staging + staging_offset;
	return WIRE_OK;
}

static void decode_request(struct request *request, const struct wire_request *record)
{
	request->op.command = record->command;
	request->op.flags = record->flags & ~WIRE_REQUEST_INLINE;
	request->op.offset = from_le64(record->offset);
	request->op.length = from_le32(record->length);
	request->op.extent_count = from_le32(record->extent_count);
	request->op.data = NULL;
	request->is_inline = record->flags & WIRE_REQUEST_INLINE;
	request->buffer_key = from_le32(record->buffer_key);
	request->buffer_address = from_le64(record->buffer_address);
	if (!(request->lane->setup.features & WIRE_FEATURE_ADDRESSES))
		request->buffer_address &= UINT32_MAX;
	request->arrived = loop_now(request->lane->setup.worker);
	request->disk_time = 0;
}

static void start_request(struct request *request, const struct wire_request *record,
			  const void *payload)
{
	struct server_lane *lane = request->lane;

	decode_request(request, record);

	enum wire_status status = check_command(lane, &request->op);

	if (status == WIRE_OK)
		status = place_data(request, from_le32(record->staging_offset));
	if (status != WIRE_OK) {
		answer(request, status);
		return;
	}
	if (payload != NULL)
		memcpy(request->op.data, payload, request->op.length);
	request->state = REQUEST_ON_DISK;
	list_append(&lane->on_disk, &request->node);
	disk_submit(lane->disk, &request->op);
}

static int take_request(struct server_lane *lane, struct unpacker *message, struct error *error)
{
	const struct wire_request *record = unpacker_take(message, sizeof(*record));
	const void *payload = NULL;

	if (record == NULL)
		return wire_violation(error, "a request that is cut short");
	if (record->command == DISK_WRITE && (record->flags & WIRE_REQUEST_INLINE)) {
		payload = unpacker_take(message, from_le32(record->length));
		if (payload == NULL)
			return wire_violation(error, "a payload that is cut short");
	}

	unsigned tag = from_le16(record->tag);

	if (tag >= lane->setup.depth || lane->requests[tag].state != REQUEST_IDLE)
		return wire_violation(error, "more requests than its queue depth allows");
	start_request(&lane->requests[tag], record, payload);
	return 0;
}

static void on_received(void *context, void *bytes, size_t size)
{
	struct server_lane *lane = context;
	struct unpacker message = {bytes, size};
	struct error error;

	while (message.left > 0 && lane->state == LANE_RUNNING) {
		int err = take_request(lane, &message, &error);

		if (err < 0)
			break_lane(lane, err, &error);
	}
	schedule_pump(lane);
}

/* Orders from home, carried out on the worker. */

static void on_start(struct task *task)
{
	static const struct link_user user = {
		.received = on_received,
		.writable = schedule_pump,
		.broken = break_lane,
	};
	struct server_lane *lane = container_of(task, struct server_lane, start);

	lane->disk = lane->setup.store->ops->open_disk(lane->setup.store, lane->setup.worker);
	link_start(lane->setup.link, lane->setup.worker, &user, lane);
}

static void on_finish(struct task *task)
{
	struct server_lane *lane = container_of(task, struct server_lane, finish);

	if (lane->state == LANE_RUNNING)
		lane->state = LANE_FINISHING;
	schedule_pump(lane);
}

static void on_stop(struct task *task)
{
	struct server_lane *lane = container_of(task, struct server_lane, stop);

	lane->state = LANE_STOPPING;
	link_stop(lane->setup.link);
	schedule_pump(lane);
}

/* The home loop's side. */

static void report_broken(struct task *task)
{
	struct server_lane *lane = container_of(task, struct server_lane, broken);

	if (!lane->is_told_to_stop)
		lane->setup.events->broken(lane->setup.context, lane->failure, &lane->error);
}

static void report_changed(struct task *task)
{
	struct server_lane *lane = container_of(task, struct server_lane, changed);

	lane->setup.events->changed(lane->setup.context);
}

static void report_stopped(struct task *task)
{
	struct server_lane *lane = container_of(task, struct server_lane, stopped);

	lane->setup.events->stopped(lane->setup.context, lane);
	free(lane);
}

struct server_lane *server_lane_start(const struct server_lane_setup *setup)
{
	struct server_lane *lane = allocate(sizeof(*lane) + setup->depth * sizeof(struct request));

	lane->setup = *setup;
	lane->packer.link = setup->link;
	lane->oldest_request = FOREVER;
	lane->pump.run = pump;
	lane->start.run = on_start;
	lane->finish.run = on_finish;
	lane->stop.run = on_stop;
	lane->broken.run = report_broken;
	lane->changed.run = report_changed;
	lane->stopped.run = report_stopped;
	list_init(&lane->on_disk);
	list_init(&lane->answered);
	for (unsigned tag = 0; tag < setup->depth; tag++)
		lane->requests[tag] = (struct request){.op.done = on_disk_done, .lane = lane};
	loop_post(setup->worker, &lane->start);
	return lane;
}

void server_lane_finish(struct server_lane *lane)
{
	loop_post(lane->setup.worker, &lane->finish);
}

bool server_lane_is_quiet(const struct server_lane *lane)
{
	return atomic_load(&lane->is_quiet);
}

void server_lane_stop(struct server_lane *lane)
{
	if (!lane->is_told_to_stop)
		loop_post(lane->setup.worker, &lane->stop);
	lane->is_told_to_stop = true;
}

uint64_t server_lane_oldest_request(const struct server_lane *lane)
{
	return counter_get(&lane->oldest_request);
}
