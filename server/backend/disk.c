/*
 * A backend's disk. The ops of one turn start together, and each goes one of four ways:
 *
 *   a read or write in memory        copied here and now; on tmpfs, many in one call
 *   a plain read or write on a disk  range lock -> io_uring      -> sync, if FUA
 *   a flush                          sync
 *   anything else                    range lock -> blocking pool -> sync, if FUA
 *
 * The kernel gives a file's buffered writes to one thread, which runs them back to back. That is as
 * fast as a batch in the blocking pool, and takes no system call for each.
 */
#include "server/backend/disk.h"

#include <inttypes.h>
#include <liburing.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "server/backend/batch.h"
#include "server/backend/range_lock.h"
#include "server/backend/size.h"
#include "server/backend/space.h"
#include "server/backend/sync.h"
#include "server/backend/transfer.h"

enum {
	/* For a larger copy, the cost of a system call of its own is negligible. */
	GATHERED_BYTES_MAX = 32 * 1024
};

static void log_failure(const struct source *source, const struct disk_op *op, int err)
{
	static const char *const verbs[DISK_COMMAND_COUNT] = {
		[DISK_READ] = "read",   [DISK_WRITE] = "write", [DISK_FLUSH] = "flush",
		[DISK_TRIM] = "trim",   [DISK_ZERO] = "zero",   [DISK_CACHE] = "cache",
		[DISK_EXTENTS] = "map",
	};
	bool is_full = err == -ENOSPC || err == -EDQUOT || err == -EFBIG;

	log_limited(LOG_LEVEL_ERROR,
		    "cannot %s %" PRIu32 " bytes at offset %" PRIu64 " of %s: %s; %s",
		    verbs[op->command], op->length, op->offset, source->name, strerror(-err),
		    is_full ? "free some space, or raise the quota or 'ulimit -f'"
			    : "check the disk and the kernel's log");
}

/* The command itself is over, however it was carried out. */
static void conclude(struct request *request, int result)
{
	struct source *source = request->disk->source;
	const struct disk_op *op = op_of(request);
	bool is_declined = result == -ENOTSUP && (op->flags & DISK_FAST_ZERO);
	bool needs_sync = op->command == DISK_FLUSH ||
			  (disk_command_modifies(op->command) && (op->flags & DISK_FUA));

	range_lock_leave(request->disk->range_lock, request);
	if (result < 0 && !is_declined) {
		size_detect_shrink(source);
		if (!source_has_failed(source))
			log_failure(source, op, result);
	}
	if (result == 0 && needs_sync && !source_is_in_memory(source))
		sync_then_finish(request);
	else
		request_finish(request, result);
}

static int perform(struct source *source, struct disk_op *op, uint8_t *bounce)
{
	switch (op->command) {
	case DISK_READ:
		return transfer_read(source, op->data, op->offset, op->length, bounce);
	case DISK_WRITE:
		return transfer_write(source, op->data, op->offset, op->length, bounce);
	case DISK_TRIM:
		return space_trim(source, op);
	case DISK_ZERO:
		return space_zero(source, op, bounce);
	case DISK_CACHE:
		return space_cache(source, op);
	case DISK_EXTENTS:
		return space_extents(source, op);
	default:
		return -EINVAL;
	}
}

static void work_in_pool(struct job *job)
{
	struct request *request = container_of(job, struct request, job);
	struct source *source = request->disk->source;
	uint8_t *bounce = NULL;

	if (source->backend.is_direct)
		bounce = request->disk->bounce_buffers + (size_t)request->pool_slot * BOUNCE_BYTES;
	request->result = perform(source, op_of(request), bounce);
}

static void on_pool_done(struct job *job)
{
	struct request *request = container_of(job, struct request, job);

	conclude(request, request->result);
}

/*
 * Even when asked not to block, a file system may wait for its journal or while it is frozen. So
 * only a buffered read, which the page cache may well answer, is tried on the loop's own thread.
 */
static bool may_block_in_submit(const struct source *source, const struct disk_op *op)
{
	return source->kind == SOURCE_FILE &&
	       (op->command == DISK_WRITE || source->backend.is_direct);
}

static void submit_to_ring(struct request *request, bool is_retry)
{
	const struct source *source = request->disk->source;
	const struct disk_op *op = op_of(request);
	struct io_uring_sqe *sqe = loop_sqe(request->disk->loop);
	uint32_t done = request->done_bytes;

	io_uring_prep_rw(op->command == DISK_READ ? IORING_OP_READ : IORING_OP_WRITE, sqe,
			 source->fd, (uint8_t *)op->data + done, op->length - done,
			 op->offset + done);
	io_uring_sqe_set_data(sqe, &request->completion);
	if (is_retry || may_block_in_submit(source, op))
		sqe->flags |= IOSQE_ASYNC;
}

static void on_ring_done(struct completion *completion, int result)
{
	struct request *request = container_of(completion, struct request, completion);

	if (result > 0)
		request->done_bytes += (uint32_t)result;
	if (request->done_bytes == op_of(request)->length)
		conclude(request, 0);
	else if (result > 0 || result == -EAGAIN || result == -EINTR)
		submit_to_ring(request, true);
	else
		conclude(request, result < 0 ? result : -EIO);
}

static void on_admitted(struct task *task)
{
	struct request *request = container_of(task, struct request, task);

	if (source_has_failed(request->disk->source)) {
		conclude(request, -EIO);
	} else if (request->needs_pool) {
		request->job = (struct job){.work = work_in_pool, .done = on_pool_done};
		loop_offload(request->disk->loop, &request->job);
	} else {
		request->completion.done = on_ring_done;
		submit_to_ring(request, false);
	}
}

static bool splits_a_block(const struct backend *backend, const struct disk_op *op)
{
	return backend->is_direct && (op->offset | op->length) % backend->block_bytes != 0;
}

static void choose_range(const struct source *source, struct request *request)
{
	const struct backend *backend = &source->backend;
	const struct disk_op *op = op_of(request);

	if (!backend->is_direct || !disk_command_modifies(op->command))
		return;
	request->range_mode = splits_a_block(backend, op) ? RANGE_EXCLUSIVE : RANGE_SHARED;
	request->range_start = round_down(op->offset, backend->block_bytes);
	request->range_end = round_up(op->offset + op->length, backend->block_bytes);
	/* The tail goes through the page cache, where a large folio may start far before it. */
	if (op->offset + op->length > transfer_tail_offset(source))
		request->range_start = 0;
}

static void start(struct source_disk *disk, struct disk_op *op)
{
	struct source *source = disk->source;
	struct request *request = request_of(op);

	*request = (struct request){.disk = disk};
	if (source_has_failed(source)) {
		request_finish(request, -EIO);
	} else if (source->backend.is_read_only && disk_command_modifies(op->command)) {
		request_finish(request, -EPERM);
	} else if (op->command == DISK_FLUSH) {
		conclude(request, 0);
	} else if (disk_op_has_payload(op) && source_is_in_memory(source)) {
		conclude(request, perform(source, op, NULL));
	} else {
		request->needs_pool = !disk_op_has_payload(op) ||
				      splits_a_block(&source->backend, op) ||
				      !loop_has_uring(disk->loop);
		choose_range(source, request);
		if (range_lock_enter(disk->range_lock, request, on_admitted))
			on_admitted(&request->task);
	}
}

struct gathering {
	struct disk_op *ops[BATCH_OPS_MAX];
	unsigned count;
};

static bool is_worth_gathering(const struct source *source, const struct disk_op *op)
{
	return source->kind == SOURCE_TMPFS && disk_op_has_payload(op) &&
	       op->length <= GATHERED_BYTES_MAX && !source_has_failed(source);
}

static void start_gathered(struct source_disk *disk, struct gathering *gathering)
{
	uint64_t done = batch_transfer(disk->source, gathering->ops, gathering->count);

	for (unsigned i = 0; i < gathering->count; i++) {
		struct request *request = request_of(gathering->ops[i]);

		*request = (struct request){.disk = disk};
		if (done >> i & 1)
			conclude(request, 0);
		else
			start(disk, gathering->ops[i]);
	}
	gathering->count = 0;
}

static void start_submitted(struct task *task)
{
	struct source_disk *disk = container_of(task, struct source_disk, start_task);
	bool is_size_checked = false;
	struct gathering gathering;
	struct list batch;

	gathering.count = 0;
	list_init(&batch);
	list_splice(&batch, &disk->submitted);
	for (struct disk_op *op; (op = list_pop(&batch, struct disk_op, node)) != NULL;) {
		/* A write would extend a file that has shrunk, and put zeroes where data was. */
		if (!is_size_checked && op->command != DISK_READ &&
		    disk->source->kind != SOURCE_DEVICE) {
			size_detect_shrink(disk->source);
			is_size_checked = true;
		}
		if (is_worth_gathering(disk->source, op))
			gathering.ops[gathering.count++] = op;
		else
			start(disk, op);
		if (gathering.count == BATCH_OPS_MAX)
			start_gathered(disk, &gathering);
	}
	start_gathered(disk, &gathering);
}

static void submit(struct disk *interface, struct disk_op *op)
{
	struct source_disk *disk = container_of(interface, struct source_disk, disk);

	op->node = (struct list){0};
	list_append(&disk->submitted, &op->node);
	loop_defer(disk->loop, &disk->start_task);
}

struct disk *source_disk_open(const struct source_disk *setup)
{
	struct source_disk *disk = allocate(sizeof(*disk));

	*disk = *setup;
	disk->disk.submit = submit;
	disk->start_task.run = start_submitted;
	list_init(&disk->submitted);
	range_lock_add_disk(disk->range_lock, &disk->shared_ranges);
	return &disk->disk;
}

void source_disk_close(struct disk *interface)
{
	struct source_disk *disk = container_of(interface, struct source_disk, disk);

	assert(list_is_empty(&disk->submitted));
	range_lock_remove_disk(disk->range_lock, &disk->shared_ranges);
	free(disk);
}
