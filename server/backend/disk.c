/*
 * A backend's disk. The ops of one turn start together, and each goes one of four ways:
 *
 *   a read or write in memory        copied here and now; on tmpfs, many in one call
 *   a plain read or write on a disk  gate -> io_uring      -> sync, if FUA
 *   a flush                          sync
 *   anything else                    gate -> blocking pool -> sync, if FUA
 *
 * The kernel gives a file's buffered writes to one thread, which runs them back to back. That is as
 * fast as a batch on a helper of our own, and takes no system call for each.
 */
#include <inttypes.h>
#include <liburing.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "server/backend/request.h"

enum {
	/* Beside a larger copy, a system call of its own costs nothing. */
	GATHERED_BYTES_MAX = 32 * 1024
};

static void log_failure(const struct file_backend *file, const struct disk_op *op, int err)
{
	static const char *const verbs[DISK_COMMAND_COUNT] = {
		[DISK_READ] = "read",   [DISK_WRITE] = "write", [DISK_FLUSH] = "flush",
		[DISK_TRIM] = "trim",   [DISK_ZERO] = "zero",   [DISK_CACHE] = "cache",
		[DISK_EXTENTS] = "map",
	};
	bool is_full = err == -ENOSPC || err == -EDQUOT || err == -EFBIG;

	log_limited(LOG_LEVEL_ERROR,
		    "cannot %s %" PRIu32 " bytes at offset %" PRIu64 " of %s: %s; %s",
		    verbs[op->command], op->length, op->offset, file->name, strerror(-err),
		    is_full ? "free some space, or raise the quota or 'ulimit -f'"
			    : "check the disk and the kernel's log");
}

void request_finish(struct request *request, int result)
{
	struct disk_op *op = op_of(request);

	op->done(op, file_has_failed(request->disk->file) ? -EIO : result);
}

/* The command itself is over, however it was carried out. */
static void conclude(struct request *request, int result)
{
	struct file_backend *file = request->disk->file;
	const struct disk_op *op = op_of(request);
	bool is_declined = result == -ENOTSUP && (op->flags & DISK_FAST_ZERO);
	bool needs_sync = op->command == DISK_FLUSH ||
			  (disk_command_modifies(op->command) && (op->flags & DISK_FUA));

	range_lock_leave(&file->range_lock, request);
	if (result < 0 && !is_declined) {
		size_detect_shrink(file);
		if (!file_has_failed(file))
			log_failure(file, op, result);
	}
	if (result == 0 && needs_sync && !file_is_in_memory(file))
		sync_then_finish(request);
	else
		request_finish(request, result);
}

static int perform(struct file_backend *file, struct disk_op *op, uint8_t *bounce)
{
	switch (op->command) {
	case DISK_READ:
		return transfer_read(file, op->data, op->offset, op->length, bounce);
	case DISK_WRITE:
		return transfer_write(file, op->data, op->offset, op->length, bounce);
	case DISK_TRIM:
		return space_trim(file, op);
	case DISK_ZERO:
		return space_zero(file, op, bounce);
	case DISK_CACHE:
		return space_cache(file, op);
	case DISK_EXTENTS:
		return space_extents(file, op);
	default:
		return -EINVAL;
	}
}

static void work_in_pool(struct job *job)
{
	struct request *request = container_of(job, struct request, job);
	struct file_backend *file = request->disk->file;
	uint8_t *bounce = NULL;

	if (file->backend.is_direct)
		bounce = file->bounce_buffers + (size_t)request->pool_slot * BOUNCE_BYTES;
	request->result = perform(file, op_of(request), bounce);
}

static void on_pool_done(struct job *job)
{
	struct request *request = container_of(job, struct request, job);

	conclude(request, request->result);
}

/*
 * Asked not to wait, a file system may do so all the same, for its journal or while it is frozen.
 * Only the read that the page cache may well answer is worth trying on the loop's own thread.
 */
static bool may_block_in_submit(const struct file_backend *file, const struct disk_op *op)
{
	return file->kind == FILE_KIND_REGULAR &&
	       (op->command == DISK_WRITE || file->backend.is_direct);
}

static void submit_to_ring(struct request *request, bool is_retry)
{
	const struct file_backend *file = request->disk->file;
	const struct disk_op *op = op_of(request);
	struct io_uring_sqe *sqe = loop_sqe(request->disk->loop, &request->completion);
	uint32_t done = request->done_bytes;

	io_uring_prep_rw(op->command == DISK_READ ? IORING_OP_READ : IORING_OP_WRITE, sqe, file->fd,
			 (uint8_t *)op->data + done, op->length - done, op->offset + done);
	if (is_retry || may_block_in_submit(file, op))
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

	if (file_has_failed(request->disk->file)) {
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

static void choose_range(const struct file_backend *file, struct request *request)
{
	const struct backend *backend = &file->backend;
	const struct disk_op *op = op_of(request);

	if (!backend->is_direct || !disk_command_modifies(op->command))
		return;
	request->range_mode = splits_a_block(backend, op) ? RANGE_EXCLUSIVE : RANGE_SHARED;
	request->range_start = round_down(op->offset, backend->block_bytes);
	request->range_end = round_up(op->offset + op->length, backend->block_bytes);
	/* The tail passes through the page cache, whose unit may reach far below it. */
	if (op->offset + op->length > transfer_tail_offset(file))
		request->range_start = 0;
}

static void start(struct file_disk *disk, struct disk_op *op)
{
	struct file_backend *file = disk->file;
	struct request *request = request_of(op);

	*request = (struct request){.disk = disk};
	if (file_has_failed(file)) {
		request_finish(request, -EIO);
	} else if (file->backend.is_read_only && disk_command_modifies(op->command)) {
		request_finish(request, -EPERM);
	} else if (op->command == DISK_FLUSH) {
		conclude(request, 0);
	} else if (disk_op_has_payload(op) && file_is_in_memory(file)) {
		conclude(request, perform(file, op, NULL));
	} else {
		request->needs_pool = !disk_op_has_payload(op) ||
				      splits_a_block(&file->backend, op) ||
				      !loop_has_uring(disk->loop);
		choose_range(file, request);
		if (range_lock_enter(&file->range_lock, request, on_admitted))
			on_admitted(&request->task);
	}
}

struct gathering {
	struct disk_op *ops[BATCH_OPS_MAX];
	unsigned count;
};

static bool is_worth_gathering(const struct file_backend *file, const struct disk_op *op)
{
	return file->kind == FILE_KIND_TMPFS && disk_op_has_payload(op) &&
	       op->length <= GATHERED_BYTES_MAX && !file_has_failed(file);
}

static void start_gathered(struct file_disk *disk, struct gathering *gathering)
{
	uint64_t done = batch_transfer(disk->file, gathering->ops, gathering->count);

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
	struct file_disk *disk = container_of(task, struct file_disk, start_task);
	bool is_size_checked = false;
	struct gathering gathering;
	struct list batch;

	gathering.count = 0;
	list_init(&batch);
	list_splice(&batch, &disk->submitted);
	for (struct disk_op *op; (op = list_pop(&batch, struct disk_op, node)) != NULL;) {
		/* A write would extend a file that has shrunk, and put zeroes where data was. */
		if (!is_size_checked && op->command != DISK_READ &&
		    disk->file->kind != FILE_KIND_DEVICE) {
			size_detect_shrink(disk->file);
			is_size_checked = true;
		}
		if (is_worth_gathering(disk->file, op))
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
	struct file_disk *disk = container_of(interface, struct file_disk, disk);

	op->node = (struct list){0};
	list_append(&disk->submitted, &op->node);
	loop_defer(disk->loop, &disk->start_task);
}

struct disk *file_disk_open(struct backend *backend, struct loop *loop)
{
	struct file_disk *disk = allocate(sizeof(*disk));

	disk->disk.submit = submit;
	disk->file = file_backend_of(backend);
	disk->loop = loop;
	disk->start_task.run = start_submitted;
	list_init(&disk->submitted);
	return &disk->disk;
}

void file_disk_close(struct disk *interface)
{
	struct file_disk *disk = container_of(interface, struct file_disk, disk);

	assert(list_is_empty(&disk->submitted));
	free(disk);
}
