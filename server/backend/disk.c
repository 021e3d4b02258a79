/*
 * A store's disk. The ops of one turn start together, and each goes one of four ways:
 *
 *   a read or write in memory        copied here and now; on tmpfs, many in one call
 *   a plain read or write on a disk  gate -> io_uring      -> sync, if FUA
 *   a flush                          sync
 *   anything else                    gate -> helper thread -> sync, if FUA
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

static void log_failure(const struct backing *backing, const struct disk_op *op, int err)
{
	static const char *const verbs[DISK_COMMAND_COUNT] = {
		[DISK_READ] = "read",   [DISK_WRITE] = "write", [DISK_FLUSH] = "flush",
		[DISK_TRIM] = "trim",   [DISK_ZERO] = "zero",   [DISK_CACHE] = "cache",
		[DISK_EXTENTS] = "map",
	};
	bool is_full = err == -ENOSPC || err == -EDQUOT || err == -EFBIG;

	log_limited(LOG_LEVEL_ERROR,
		    "cannot %s %" PRIu32 " bytes at offset %" PRIu64 " of %s: %s; %s",
		    verbs[op->command], op->length, op->offset, backing->name, strerror(-err),
		    is_full ? "free some space, or raise the quota or 'ulimit -f'"
			    : "check the disk and the kernel's log");
}

void request_finish(struct request *request, int result)
{
	struct disk_op *op = op_of(request);

	op->done(op, backing_is_damaged(request->disk->backing) ? -EIO : result);
}

/* The command itself is over, however it was carried out. */
static void conclude(struct request *request, int result)
{
	struct backing *backing = request->disk->backing;
	const struct disk_op *op = op_of(request);
	bool is_declined = result == -ENOTSUP && (op->flags & DISK_FAST_ZERO);
	bool needs_sync = op->command == DISK_FLUSH ||
			  (disk_command_modifies(op->command) && (op->flags & DISK_FUA));

	gate_leave(&backing->gate, request);
	if (result < 0 && !is_declined) {
		size_detect_shrink(backing);
		if (!backing_is_damaged(backing))
			log_failure(backing, op, result);
	}
	if (result == 0 && needs_sync && !backing_is_in_memory(backing))
		sync_then_finish(request);
	else
		request_finish(request, result);
}

static int perform(struct backing *backing, struct disk_op *op, uint8_t *bounce)
{
	switch (op->command) {
	case DISK_READ:
		return transfer_read(backing, op->data, op->offset, op->length, bounce);
	case DISK_WRITE:
		return transfer_write(backing, op->data, op->offset, op->length, bounce);
	case DISK_TRIM:
		return space_trim(backing, op);
	case DISK_ZERO:
		return space_zero(backing, op, bounce);
	case DISK_CACHE:
		return space_cache(backing, op);
	case DISK_EXTENTS:
		return space_extents(backing, op);
	default:
		return -EINVAL;
	}
}

static void work_on_helper(struct job *job)
{
	struct request *request = container_of(job, struct request, job);
	struct backing *backing = request->disk->backing;
	uint8_t *bounce = NULL;

	if (backing->store.is_direct)
		bounce = backing->bounce_buffers + (size_t)request->helper_slot * BOUNCE_BYTES;
	request->result = perform(backing, op_of(request), bounce);
}

static void on_helper_done(struct job *job)
{
	struct request *request = container_of(job, struct request, job);

	conclude(request, request->result);
}

/*
 * Asked not to wait, a file system may do so all the same, for its journal or while it is frozen.
 * Only the read that the page cache may well answer is worth trying on the loop's own thread.
 */
static bool may_block_in_submit(const struct backing *backing, const struct disk_op *op)
{
	return backing->medium == MEDIUM_FILE &&
	       (op->command == DISK_WRITE || backing->store.is_direct);
}

static void submit_to_ring(struct request *request, bool is_retry)
{
	const struct backing *backing = request->disk->backing;
	const struct disk_op *op = op_of(request);
	struct io_uring_sqe *sqe = loop_sqe(request->disk->loop, &request->completion);
	uint32_t done = request->done_bytes;

	io_uring_prep_rw(op->command == DISK_READ ? IORING_OP_READ : IORING_OP_WRITE, sqe,
			 backing->fd, (uint8_t *)op->data + done, op->length - done,
			 op->offset + done);
	if (is_retry || may_block_in_submit(backing, op))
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

	if (backing_is_damaged(request->disk->backing)) {
		conclude(request, -EIO);
	} else if (request->needs_helper) {
		request->job = (struct job){.work = work_on_helper, .done = on_helper_done};
		loop_offload(request->disk->loop, &request->job);
	} else {
		request->completion.done = on_ring_done;
		submit_to_ring(request, false);
	}
}

static bool splits_a_block(const struct store *store, const struct disk_op *op)
{
	return store->is_direct && (op->offset | op->length) % store->block_bytes != 0;
}

static void choose_claim(const struct backing *backing, struct request *request)
{
	const struct store *store = &backing->store;
	const struct disk_op *op = op_of(request);

	if (!store->is_direct || !disk_command_modifies(op->command))
		return;
	request->claim = splits_a_block(store, op) ? CLAIM_EXCLUSIVE : CLAIM_SHARED;
	request->claim_start = round_down(op->offset, store->block_bytes);
	request->claim_end = round_up(op->offset + op->length, store->block_bytes);
	/* The tail passes through the page cache, whose unit may reach far below it. */
	if (op->offset + op->length > transfer_tail_offset(backing))
		request->claim_start = 0;
}

static void start(struct store_disk *disk, struct disk_op *op)
{
	struct backing *backing = disk->backing;
	struct request *request = request_of(op);

	*request = (struct request){.disk = disk};
	if (backing_is_damaged(backing)) {
		request_finish(request, -EIO);
	} else if (backing->store.is_read_only && disk_command_modifies(op->command)) {
		request_finish(request, -EPERM);
	} else if (op->command == DISK_FLUSH) {
		conclude(request, 0);
	} else if (disk_op_has_payload(op) && backing_is_in_memory(backing)) {
		conclude(request, perform(backing, op, NULL));
	} else {
		request->needs_helper = !disk_op_has_payload(op) ||
					splits_a_block(&backing->store, op) ||
					!loop_has_uring(disk->loop);
		choose_claim(backing, request);
		if (gate_enter(&backing->gate, request, on_admitted))
			on_admitted(&request->task);
	}
}

struct gathering {
	struct disk_op *ops[BATCH_OPS_MAX];
	unsigned count;
};

static bool is_worth_gathering(const struct backing *backing, const struct disk_op *op)
{
	return backing->medium == MEDIUM_TMPFS && disk_op_has_payload(op) &&
	       op->length <= GATHERED_BYTES_MAX && !backing_is_damaged(backing);
}

static void start_gathered(struct store_disk *disk, struct gathering *gathering)
{
	uint64_t done = batch_transfer(disk->backing, gathering->ops, gathering->count);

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
	struct store_disk *disk = container_of(task, struct store_disk, start_task);
	bool is_size_checked = false;
	struct gathering gathering;
	struct list batch;

	gathering.count = 0;
	list_init(&batch);
	list_splice(&batch, &disk->submitted);
	for (struct disk_op *op; (op = list_pop(&batch, struct disk_op, node)) != NULL;) {
		/* A write would extend a file that has shrunk, and put zeroes where data was. */
		if (!is_size_checked && op->command != DISK_READ &&
		    disk->backing->medium != MEDIUM_DEVICE) {
			size_detect_shrink(disk->backing);
			is_size_checked = true;
		}
		if (is_worth_gathering(disk->backing, op))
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
	struct store_disk *disk = container_of(interface, struct store_disk, disk);

	op->node = (struct list){0};
	list_append(&disk->submitted, &op->node);
	loop_defer(disk->loop, &disk->start_task);
}

struct disk *store_disk_open(struct store *store, struct loop *loop)
{
	struct store_disk *disk = allocate(sizeof(*disk));

	disk->disk.submit = submit;
	disk->backing = backing_of(store);
	disk->loop = loop;
	disk->start_task.run = start_submitted;
	list_init(&disk->submitted);
	return &disk->disk;
}

void store_disk_close(struct disk *interface)
{
	struct store_disk *disk = container_of(interface, struct store_disk, disk);

	assert(list_is_empty(&disk->submitted));
	free(disk);
}
