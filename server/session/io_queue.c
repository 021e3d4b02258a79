#include "server/session/io_queue.h"

#include <stdlib.h>

#include "common/base/arena.h"
#include "common/wire/records.h"

enum request_state {       /* who may touch the request's part of the staging area */
	REQUEST_IDLE,      /* the client */
	REQUEST_FILTERED,  /* a filter, which holds it back */
	REQUEST_RECALLING, /* nobody; a trim or zero waits for pins to end */
	REQUEST_ON_DISK,   /* the backend, until done(), even after the link has gone */
	REQUEST_ANSWERED,  /* the I/O queue, which waits for room to reply */
};

struct served_request {
	struct disk_op op;
	struct io_queue *io_queue;
	struct list node;
	enum request_state state;
	enum wire_status status;
	bool is_inline;
	uint32_t buffer_key;
	uint64_t buffer_address;
	uint64_t arrived; /* at the filters, and then at the backend */
	uint64_t limit_time, disk_time;
	struct pin_wait drop;
};

enum io_queue_state {
	IO_QUEUE_RUNNING,
	IO_QUEUE_FINISHING, /* ignores new requests, which the client will send again */
	IO_QUEUE_BROKEN,    /* waits to be stopped */
	IO_QUEUE_STOPPING,  /* waits for the disk */
};

struct io_queue {
	struct io_queue_setup setup;
	enum io_queue_state state;
	struct backend *backend; /* the stack's, but for a moment after a move */
	struct disk *backend_disk, *top_filter;
	struct disk_hints hints;
	struct filter_disks filters;
	struct disk below_filters; /* where they hand a request back to us */
	struct packer packer;
	struct list held;    /* by a filter, or for a recall */
	struct list on_disk; /* oldest first */
	struct list answered;
	bool has_unchecked_changes; /* among those: a flush, or a change to the data */
	bool awaits_recall;         /* it sends no reply meanwhile */
	struct pin_wait recall;
	struct task pump;
	counter oldest_request;
	atomic_bool is_idle;
	struct io_stats stats;

	struct task start, finish, stop;      /* posted to the worker */
	struct task broken, changed, stopped; /* posted to the main loop */
	bool is_told_to_stop;                 /* the main loop's */
	struct error error;

	struct served_request requests[]; /* by tag */
};

static void break_io_queue(void *context, int code, const struct error *error)
{
	struct io_queue *io_queue = context;

	if (io_queue->state >= IO_QUEUE_BROKEN)
		return;
	io_queue->state = IO_QUEUE_BROKEN;
	io_queue->error = *error;
	loop_post(io_queue->setup.main_loop, &io_queue->broken);
}

static void schedule_pump(void *context)
{
	struct io_queue *io_queue = context;

	loop_defer(io_queue->setup.worker, &io_queue->pump);
}

/* Replies. */

static void answer(struct served_request *request, enum wire_status status)
{
	request->state = REQUEST_ANSWERED;
	request->status = status;
	list_remove(&request->node);
	list_append(&request->io_queue->answered, &request->node);
	schedule_pump(request->io_queue);
}

static enum wire_status status_of(struct io_queue *io_queue, int result)
{
	enum backend_fatal_error fatal_error =
		result < 0 ? io_queue->backend->fatal_error : BACKEND_OK;

	if (fatal_error == BACKEND_OK)
		return wire_status_of(result);
	loop_post(io_queue->setup.main_loop, &io_queue->changed);
	return fatal_error == BACKEND_SHRUNK ? WIRE_SHRUNK : WIRE_SYNC_FAILED;
}

static bool may_drop_pages(const struct disk_op *op)
{
	return op->command == DISK_TRIM || op->command == DISK_ZERO;
}

static void on_disk_done(struct disk_op *op, int result)
{
	struct served_request *request = container_of(op, struct served_request, op);
	struct io_queue *io_queue = request->io_queue;

	assert(request->state == REQUEST_ON_DISK || request->state == REQUEST_FILTERED);
	if (request->state == REQUEST_ON_DISK) {
		request->disk_time = loop_now(io_queue->setup.worker) - request->arrived;
		loop_note_load(io_queue->setup.worker, disk_op_load(op));
		io_stats_count(&io_queue->stats, op, result);
		histogram_add(&io_queue->stats.disk_time, request->disk_time);
		filter_disks_note_done(&io_queue->filters, op);
	}
	if (op->command != DISK_READ)
		io_queue->has_unchecked_changes = true;
	else if (io_queue->setup.grants != NULL)
		grants_note_read(io_queue->setup.grants, op);
	if (may_drop_pages(op))
		pins_end_drop(io_queue->setup.pins, &request->drop);
	answer(request, status_of(io_queue, result));
}

static uint32_t reply_inline_bytes(const struct served_request *request)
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

static bool send_reply(struct io_queue *io_queue, const struct served_request *request)
{
	const struct disk_op *op = &request->op;
	uint32_t inline_bytes = reply_inline_bytes(request);
	bool writes_data =
		request->status == WIRE_OK && op->command == DISK_READ && !request->is_inline;

	if (writes_data && link_room(io_queue->setup.link) == 0)
		return false;

	struct wire_reply *reply = packer_add(&io_queue->packer, sizeof(*reply) + inline_bytes);

	if (reply == NULL)
		return false;
	*reply = (struct wire_reply){
		.tag = to_le16((uint16_t)(request - io_queue->requests)),
		.status = to_le16(request->status),
		.inline_bytes = to_le32(inline_bytes),
		.disk_us = to_le32((uint32_t)min_u64(request->disk_time / MICROSECOND, UINT32_MAX)),
		.limit_us =
			to_le32((uint32_t)min_u64(request->limit_time / MICROSECOND, UINT32_MAX)),
	};
	if (writes_data)
		packer_write(&io_queue->packer, &(struct link_transfer){
							.mr = io_queue->setup.staging_mr,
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

/* If another program has dropped pinned pages, a client would not see a write that it was told of.
 */
static bool may_reply(struct io_queue *io_queue)
{
	if (io_queue->has_unchecked_changes && !io_queue->awaits_recall) {
		io_queue->awaits_recall =
			!pins_may_acknowledge(io_queue->setup.pins, &io_queue->recall);
		io_queue->has_unchecked_changes = io_queue->awaits_recall;
	}
	return !io_queue->awaits_recall;
}

static void on_recalled(struct task *task)
{
	struct io_queue *io_queue = container_of(task, struct io_queue, recall.resume);

	io_queue->awaits_recall = false;
	schedule_pump(io_queue);
}

static void send_replies(struct io_queue *io_queue)
{
	list_for_each(request, &io_queue->answered, struct served_request, node) {
		/* The end of a recall may have shown that writes were lost. */
		if (io_queue->backend->fatal_error == BACKEND_PAGES_DROPPED)
			request->status = status_of(io_queue, -EIO);
		if (!send_reply(io_queue, request))
			break;
		list_remove(&request->node);
		request->state = REQUEST_IDLE;
	}
	packer_flush(&io_queue->packer);
}

static void pump(struct task *task)
{
	struct io_queue *io_queue = container_of(task, struct io_queue, pump);
	const struct served_request *oldest =
		list_first(&io_queue->on_disk, struct served_request, node);

	counter_set(&io_queue->oldest_request, oldest != NULL ? oldest->arrived : FOREVER);
	if (io_queue->state < IO_QUEUE_BROKEN && may_reply(io_queue))
		send_replies(io_queue);
	if (oldest != NULL || !list_is_empty(&io_queue->held) || io_queue->awaits_recall)
		return;
	if (io_queue->state == IO_QUEUE_FINISHING && !atomic_exchange(&io_queue->is_idle, true))
		loop_post(io_queue->setup.main_loop, &io_queue->changed);
	if (io_queue->state == IO_QUEUE_STOPPING) {
		/* The backend's first: a move closes its old one once the filters know no user. */
		io_queue->backend->ops->close_disk(io_queue->backend_disk);
		filter_disks_close(&io_queue->filters);
		loop_post(io_queue->setup.main_loop, &io_queue->stopped);
	}
}

/* Requests. */

static enum wire_status check_command(const struct io_queue *io_queue, const struct disk_op *op)
{
	static const unsigned allowed_flags[DISK_COMMAND_COUNT] = {
		[DISK_WRITE] = DISK_FUA,
		[DISK_TRIM] = DISK_FUA,
		[DISK_ZERO] = DISK_FUA | DISK_NO_HOLE | DISK_FAST_ZERO,
	};

	if (op->command >= DISK_COMMAND_COUNT || (op->flags & ~allowed_flags[op->command]) != 0)
		return WIRE_INVALID;
	if (disk_command_modifies(op->command) && !io_queue->setup.may_write)
		return WIRE_READ_ONLY;
	if (op->command == DISK_FLUSH)
		return op->offset == 0 && op->length == 0 ? WIRE_OK : WIRE_INVALID;
	if (op->length == 0)
		return WIRE_INVALID;
	if (!range_fits(op->offset, op->length, io_queue->backend->size))
		return op->command == DISK_WRITE || op->command == DISK_ZERO ? WIRE_NO_SPACE
									     : WIRE_INVALID;
	return WIRE_OK;
}

/* Points the operation at the part of the staging area that the client has set aside for it. */
static enum wire_status place_data(struct served_request *request, uint32_t staging_offset)
{
	const struct io_queue_setup *setup = &request->io_queue->setup;
	struct disk_op *op = &request->op;
	uint64_t bytes = op->length;

	if (op->command == DISK_EXTENTS) {
		if (op->extent_count == 0 || op->extent_count > DISK_EXTENTS_MAX)
			return WIRE_INVALID;
		bytes = op->extent_count * sizeof(struct disk_extent);
	} else if (!disk_op_has_payload(op)) {
		return WIRE_OK;
	}
	if (bytes > (request->is_inline ? WIRE_INLINE_BYTES : WIRE_IO_BYTES_MAX) ||
	    staging_offset % ARENA_PAGE_BYTES != 0 ||
	    !range_fits(staging_offset, bytes, setup->staging_bytes))
		return WIRE_INVALID;
	op->data = setup->staging + staging_offset;
	return WIRE_OK;
}

static void decode_request(struct served_request *request, const struct wire_request *record)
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
	request->limit_time = request->disk_time = 0;
}

static void submit_to_backend(struct io_queue *io_queue, struct served_request *request)
{
	request->state = REQUEST_ON_DISK;
	request->arrived = loop_now(io_queue->setup.worker);
	/* Here and not only in pump(), since the disk may block this worker before that runs. */
	if (list_is_empty(&io_queue->on_disk))
		counter_set(&io_queue->oldest_request, request->arrived);
	list_append(&io_queue->on_disk, &request->node);
	disk_submit(io_queue->backend_disk, &request->op);
}

static void on_unpinned(struct task *task)
{
	struct served_request *request = container_of(task, struct served_request, drop.resume);

	list_remove(&request->node);
	submit_to_backend(request->io_queue, request);
	schedule_pump(request->io_queue);
}

static void submit_below_filters(struct io_queue *io_queue, struct served_request *request)
{
	if (!may_drop_pages(&request->op) ||
	    pins_begin_drop(io_queue->setup.pins, &request->op, &request->drop)) {
		submit_to_backend(io_queue, request);
		return;
	}
	request->state = REQUEST_RECALLING;
	list_append(&io_queue->held, &request->node);
}

/* The time that a request has spent in the filters does not count as the disk's. */
static void on_filters_passed(struct disk *disk, struct disk_op *op)
{
	struct served_request *request = container_of(op, struct served_request, op);

	request->limit_time = loop_now(request->io_queue->setup.worker) - request->arrived;
	if (request->limit_time > 0)
		histogram_add(&request->io_queue->stats.limit_time, request->limit_time);
	list_remove(&request->node);
	submit_below_filters(request->io_queue, request);
	schedule_pump(request->io_queue);
}

static void submit(struct io_queue *io_queue, struct served_request *request)
{
	if (!atomic_load_explicit(&io_queue->setup.disks->is_filtering, memory_order_relaxed)) {
		submit_below_filters(io_queue, request);
		return;
	}
	request->state = REQUEST_FILTERED;
	request->arrived = loop_now(io_queue->setup.worker);
	list_append(&io_queue->held, &request->node);
	disk_submit(io_queue->top_filter, &request->op);
}

static void start_request(struct served_request *request, const struct wire_request *record,
			  const void *payload)
{
	struct io_queue *io_queue = request->io_queue;

	decode_request(request, record);

	enum wire_status status = check_command(io_queue, &request->op);

	if (status == WIRE_OK)
		status = place_data(request, from_le32(record->staging_offset));
	if (status != WIRE_OK) {
		answer(request, status);
		return;
	}
	if (payload != NULL)
		memcpy(request->op.data, payload, request->op.length);
	submit(io_queue, request);
}

static int take_request(struct io_queue *io_queue, struct unpacker *message, struct error *error)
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

	if (tag >= io_queue->setup.depth || io_queue->requests[tag].state != REQUEST_IDLE)
		return wire_violation(error, "more requests than its queue depth allows");
	start_request(&io_queue->requests[tag], record, payload);
	return 0;
}

static void on_received(void *context, void *bytes, size_t size)
{
	struct io_queue *io_queue = context;
	struct unpacker message = {bytes, size};
	struct error error;

	while (message.left > 0 && io_queue->state == IO_QUEUE_RUNNING) {
		int err = take_request(io_queue, &message, &error);

		if (err < 0)
			break_io_queue(io_queue, err, &error);
	}
	schedule_pump(io_queue);
}

/* Orders from the main loop, carried out on the worker. */

static bool is_busy_below_filters(void *context)
{
	struct io_queue *io_queue = context;

	list_for_each(request, &io_queue->held, struct served_request, node)
		if (request->state == REQUEST_RECALLING)
			return true;
	return !list_is_empty(&io_queue->on_disk);
}

static void follow_backend(void *context)
{
	struct io_queue *io_queue = context;
	const struct io_queue_setup *setup = &io_queue->setup;
	struct backend *backend = setup->disks->backend;

	if (backend == io_queue->backend)
		return;
	if (io_queue->backend != NULL)
		io_queue->backend->ops->close_disk(io_queue->backend_disk);
	io_queue->backend = backend;
	io_queue->backend_disk = backend->ops->open_disk(backend, setup->worker);
	if (backend->ops->advise_disk != NULL)
		backend->ops->advise_disk(io_queue->backend_disk, &io_queue->hints);
}

static void on_start(struct task *task)
{
	static const struct link_user user = {
		.received = on_received,
		.writable = schedule_pump,
		.broken = break_io_queue,
	};
	struct io_queue *io_queue = container_of(task, struct io_queue, start);
	const struct io_queue_setup *setup = &io_queue->setup;
	const struct filter_user filter_user = {setup->worker, setup->session, io_queue,
						is_busy_below_filters, follow_backend};

	io_queue->hints = (struct disk_hints){
		.buffer = setup->staging,
		.buffer_bytes = setup->staging_bytes,
		.copies_payloads = setup->link->info.kind == LINK_TCP || setup->staging_mr == NULL,
	};
	/* The filters first, so that a move which ends meanwhile knows of this queue. */
	io_queue->top_filter = filter_disks_open(&io_queue->filters, setup->disks,
						 &io_queue->below_filters, &filter_user);
	follow_backend(io_queue);
	link_start(io_queue->setup.link, io_queue->setup.worker, &user, io_queue);
}

static void on_finish(struct task *task)
{
	struct io_queue *io_queue = container_of(task, struct io_queue, finish);

	if (io_queue->state == IO_QUEUE_RUNNING)
		io_queue->state = IO_QUEUE_FINISHING;
	schedule_pump(io_queue);
}

static void on_stop(struct task *task)
{
	struct io_queue *io_queue = container_of(task, struct io_queue, stop);

	io_queue->state = IO_QUEUE_STOPPING;
	link_stop(io_queue->setup.link);
	filter_disks_cancel(&io_queue->filters);
	schedule_pump(io_queue);
}

/* The main loop's side. */

static void report_broken(struct task *task)
{
	struct io_queue *io_queue = container_of(task, struct io_queue, broken);

	if (!io_queue->is_told_to_stop)
		io_queue->setup.events->broken(io_queue->setup.context, &io_queue->error);
}

static void report_changed(struct task *task)
{
	struct io_queue *io_queue = container_of(task, struct io_queue, changed);

	io_queue->setup.events->changed(io_queue->setup.context);
}

static void report_stopped(struct task *task)
{
	struct io_queue *io_queue = container_of(task, struct io_queue, stopped);

	io_queue->setup.events->stopped(io_queue->setup.context);
	free(io_queue);
}

struct io_queue *io_queue_start(const struct io_queue_setup *setup)
{
	struct io_queue *io_queue =
		allocate(sizeof(*io_queue) + setup->depth * sizeof(struct served_request));

	io_queue->setup = *setup;
	io_queue->packer.link = setup->link;
	io_queue->oldest_request = FOREVER;
	io_queue->pump.run = pump;
	io_queue->start.run = on_start;
	io_queue->finish.run = on_finish;
	io_queue->stop.run = on_stop;
	io_queue->broken.run = report_broken;
	io_queue->changed.run = report_changed;
	io_queue->stopped.run = report_stopped;
	io_queue->recall = (struct pin_wait){.loop = setup->worker, .resume.run = on_recalled};
	io_queue->below_filters.submit = on_filters_passed;
	list_init(&io_queue->held);
	list_init(&io_queue->on_disk);
	list_init(&io_queue->answered);
	for (unsigned tag = 0; tag < setup->depth; tag++)
		io_queue->requests[tag] = (struct served_request){
			.op.done = on_disk_done,
			.io_queue = io_queue,
			.drop = {.loop = setup->worker, .resume.run = on_unpinned},
		};
	loop_post(setup->worker, &io_queue->start);
	return io_queue;
}

void io_queue_finish(struct io_queue *io_queue)
{
	if (!io_queue->is_told_to_stop)
		loop_post(io_queue->setup.worker, &io_queue->finish);
}

bool io_queue_is_idle(const struct io_queue *io_queue)
{
	return atomic_load(&io_queue->is_idle);
}

void io_queue_stop(struct io_queue *io_queue)
{
	struct loop *worker = io_queue->setup.worker;

	if (io_queue->is_told_to_stop)
		return;
	io_queue->is_told_to_stop = true;
	/*
	 * Clients that come and go while the worker waits for its disk must not pile up. The later
	 * task goes first, or the worker could run it without the earlier one.
	 */
	loop_withdraw(worker, &io_queue->finish);
	if (loop_withdraw(worker, &io_queue->start))
		loop_post(io_queue->setup.main_loop, &io_queue->stopped);
	else
		loop_post(worker, &io_queue->stop);
}

uint64_t io_queue_oldest_request(const struct io_queue *io_queue)
{
	return counter_get(&io_queue->oldest_request);
}

const struct io_stats *io_queue_stats(const struct io_queue *io_queue)
{
	return &io_queue->stats;
}
