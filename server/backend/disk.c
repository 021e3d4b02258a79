/*
 * A backend's disk. The ops of one turn start together, and each goes one of five ways:
 *
 *   a read or write in memory           copied here and now; on tmpfs, many in one call
 *   a write of pages to the page cache  written here and now        -> sync, if FUA
 *   any other plain read or write       range lock -> io_uring      -> sync, if FUA
 *   a flush                             sync
 *   anything else                       range lock -> blocking pool -> sync, if FUA
 *
 * The second and third may block the loop, which serves no other export. Where the disk has FUA, a
 * write with O_DIRECT passes that on in place of the sync.
 */
#include <inttypes.h>
#include <libaio.h>
#include <liburing.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "server/backend/request.h"
#include "server/backend/source.h"

enum {
	BATCH_OPS_MAX = 64
};

/*
 * Many reads and writes of a tmpfs file in one io_submit(2), which does buffered I/O before it
 * returns. io_uring would hand each of them to a kernel thread.
 */

/* A worker keeps its context for good, since destroying one blocks. */
static _Thread_local struct {
	io_context_t context;
	int setup_result;
} worker;

static bool has_context(void)
{
	if (worker.context != NULL || worker.setup_result < 0)
		return worker.context != NULL;
	worker.setup_result = io_setup(BATCH_OPS_MAX, &worker.context);
	if (worker.setup_result < 0)
		log_info("cannot set up AIO: %s, so a worker reads and writes tmpfs one request "
			 "at a time; check fs.aio-max-nr",
			 strerror(-worker.setup_result));
	return worker.context != NULL;
}

static void prepare(struct iocb *request, int fd, const struct disk_op *op)
{
	if (op->command == DISK_READ)
		io_prep_pread(request, fd, op->data, op->length, (long long)op->offset);
	else
		io_prep_pwrite(request, fd, op->data, op->length, (long long)op->offset);
}

/* Tries reads and writes of a tmpfs file. Gives a bit for each that is done; do the rest singly. */
static uint64_t batch_transfer(const struct source *source, struct disk_op *const *ops,
			       unsigned count)
{
	struct iocb requests[BATCH_OPS_MAX], *pointers[BATCH_OPS_MAX];
	struct io_event events[BATCH_OPS_MAX];
	uint64_t done = 0;

	if (count < 2 || !has_context())
		return 0;
	for (unsigned i = 0; i < count; i++) {
		prepare(&requests[i], source->fd, ops[i]);
		pointers[i] = &requests[i];
	}
	for (int left = io_submit(worker.context, count, pointers); left > 0;) {
		int event_count = io_getevents(worker.context, left, left, events, NULL);

		assert(event_count >= 0 || event_count == -EINTR);
		for (int i = 0; i < event_count; i++, left--) {
			size_t index = (size_t)(events[i].obj - requests);

			if (events[i].res == ops[index]->length)
				done |= (uint64_t)1 << index;
		}
	}
	return done;
}

/* Flushes. */

/* For a sync, or a write that stood for one. From now on all I/O fails. */
static void sync_note_failure(struct source *source, int err)
{
	if (source_set_fatal_error(source, BACKEND_SYNC_FAILED))
		log_error("cannot sync %s: %s, so acknowledged writes may be lost and all its I/O "
			  "now fails; repair the disk, check the data, then export it again",
			  source->name, strerror(-err));
}

static int sync_in_turn(struct source *source)
{
	if (source_has_failed(source))
		return -EIO;

	int err = source->backend.is_read_only ? 0 : errno_unless(fdatasync(source->fd) == 0);

	if (err < 0)
		sync_note_failure(source, err);
	size_detect_shrink(source);
	return err == 0 && source_has_failed(source) ? -EIO : err;
}

/* The kernel reports a write-back error once, so a sync beside the failing one would succeed. */
int sync_now(struct syncer *syncer)
{
	pthread_mutex_lock(&syncer->turn);
	int err = sync_in_turn(syncer->source);

	pthread_mutex_unlock(&syncer->turn);
	return err;
}

static void finish_follower(struct task *task)
{
	struct request *request = container_of(task, struct request, task);

	request_finish(request, request->result);
}

static void finish_leader(struct job *job)
{
	struct request *request = container_of(job, struct request, job);

	request_finish(request, request->result);
}

static void lead(struct task *task);

static void choose_next_leader(struct syncer *syncer)
{
	pthread_mutex_lock(&syncer->lock);
	struct disk_op *next = list_pop(&syncer->waiting, struct disk_op, node);

	syncer->has_leader = next != NULL;
	pthread_mutex_unlock(&syncer->lock);
	if (next != NULL)
		request_post(request_of(next), lead);
}

static void sync_for_all_waiting(struct job *job)
{
	struct request *leader = container_of(job, struct request, job);
	struct syncer *syncer = leader->disk->syncer;
	struct list followers;

	list_init(&followers);
	pthread_mutex_lock(&syncer->lock);
	list_splice(&followers, &syncer->waiting);
	pthread_mutex_unlock(&syncer->lock);

	leader->result = sync_now(syncer);

	choose_next_leader(syncer);
	for (struct disk_op *op; (op = list_pop(&followers, struct disk_op, node)) != NULL;) {
		request_of(op)->result = leader->result;
		request_post(request_of(op), finish_follower);
	}
}

static void lead(struct task *task)
{
	struct request *leader = container_of(task, struct request, task);

	leader->job = (struct job){.work = sync_for_all_waiting, .done = finish_leader};
	loop_offload(leader->disk->loop, &leader->job);
}

/* Finishes the request with the result of a sync that begins after this call. */
static void sync_then_finish(struct request *request)
{
	struct syncer *syncer = request->disk->syncer;

	pthread_mutex_lock(&syncer->lock);
	bool is_leader = !syncer->has_leader;

	syncer->has_leader = true;
	if (!is_leader)
		list_append(&syncer->waiting, &op_of(request)->node);
	pthread_mutex_unlock(&syncer->lock);
	/* At the end of the turn, so that the rest of this turn's flushes come along. */
	if (is_leader) {
		request->task.run = lead;
		loop_defer(request->disk->loop, &request->task);
	}
}

void syncer_init(struct syncer *syncer, struct source *source)
{
	syncer->source = source;
	pthread_mutex_init(&syncer->turn, NULL);
	pthread_mutex_init(&syncer->lock, NULL);
	list_init(&syncer->waiting);
}

void syncer_destroy(struct syncer *syncer)
{
	pthread_mutex_destroy(&syncer->turn);
	pthread_mutex_destroy(&syncer->lock);
}

enum {
	/* For a larger copy, the cost of a system call of its own is negligible. */
	GATHERED_BYTES_MAX = 32 * 1024,
	/* A loop that copies from the network gains by leaving a larger write to another thread. */
	SECOND_COPY_BYTES_MAX = 16 * 1024,
	/* After writing this much itself, the loop sends its replies and looks for new requests. */
	TURN_BYTES = 256 * 1024,
	/* Calls that took too long are left to other threads for this many times as long. */
	OFFLOAD_FACTOR = 50,
};

/* Less than the kernel's shortest pause for a writer that outruns the disk. */
#define SLOW_CALL_TIME (8 * MILLISECOND)
#define OFFLOAD_TIME_MAX (10 * SECOND)

static bool is_out_of_space(int err)
{
	return err == -ENOSPC || err == -EDQUOT || err == -EFBIG;
}

static void log_failure(const struct source *source, const struct disk_op *op, int err)
{
	static const char *const verbs[DISK_COMMAND_COUNT] = {
		[DISK_READ] = "read",   [DISK_WRITE] = "write", [DISK_FLUSH] = "flush",
		[DISK_TRIM] = "trim",   [DISK_ZERO] = "zero",   [DISK_CACHE] = "cache",
		[DISK_EXTENTS] = "map",
	};

	log_limited(LOG_LEVEL_ERROR,
		    "cannot %s %" PRIu32 " bytes at offset %" PRIu64 " of %s: %s; %s",
		    verbs[op->command], op->length, op->offset, source->name, strerror(-err),
		    is_out_of_space(err) ? "free some space, or raise the quota or 'ulimit -f'"
					 : "check the disk and the kernel's log");
}

static bool may_block(const struct source_disk *disk)
{
	return loop_now(disk->loop) >= disk->offloads_until;
}

/* A slow disk is no reason to keep the export's other requests waiting, such as cached reads. */
static void note_blocking(struct source_disk *disk, uint64_t began)
{
	uint64_t now = loop_update_now(disk->loop);

	if (now - began >= SLOW_CALL_TIME)
		disk->offloads_until =
			now + min_u64(OFFLOAD_FACTOR * (now - began), OFFLOAD_TIME_MAX);
}

/*
 * To a device with no write cache the kernel sends no flush, so the call returns at once. It is
 * still made, because the device may have got a cache since, as by pvmove.
 */
static void sync_and_finish(struct request *request)
{
	struct source_disk *disk = request->disk;
	uint64_t began = loop_now(disk->loop);

	if (!disk->source->has_no_cache || !may_block(disk)) {
		sync_then_finish(request);
		return;
	}

	int result = sync_now(disk->syncer);

	note_blocking(disk, began);
	request_finish(request, result);
}

/* The command has ended, by whichever path. A sync follows if it asked for FUA. */
static void conclude(struct request *request, int result)
{
	struct source *source = request->disk->source;
	const struct disk_op *op = op_of(request);
	bool is_declined = result == -ENOTSUP && (op->flags & DISK_FAST_ZERO);

	range_lock_leave(request->disk->range_lock, request);
	if (result < 0 && !is_declined) {
		size_detect_shrink(source);
		if (!source_has_failed(source))
			log_failure(source, op, result);
	}
	if (result == 0 && needs_sync(op) && !request->carries_fua && !source_is_in_memory(source))
		sync_and_finish(request);
	else
		request_finish(request, result);
}

int source_perform(struct source *source, struct disk_op *op, uint8_t *bounce)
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
	request->result = source_perform(source, op_of(request), bounce);
}

static void on_pool_done(struct job *job)
{
	struct request *request = container_of(job, struct request, job);

	conclude(request, request->result);
}

/* The kernel tries it without waiting, and else hands it to a thread of its own. */
static void submit_part(struct request *request, uint32_t skip, uint32_t length, bool is_offloaded)
{
	const struct source_disk *disk = request->disk;
	const struct disk_op *op = op_of(request);
	struct io_uring_sqe *sqe = loop_sqe(disk->loop);
	bool is_read = op->command == DISK_READ;

	io_uring_prep_rw(is_read ? IORING_OP_READ : IORING_OP_WRITE, sqe, disk->source->fd,
			 (uint8_t *)op->data + skip, length, op->offset + skip);
	if (disk->buffer_index >= 0) {
		sqe->opcode = is_read ? IORING_OP_READ_FIXED : IORING_OP_WRITE_FIXED;
		sqe->buf_index = (uint16_t)disk->buffer_index;
	}
	if (request->carries_fua)
		sqe->rw_flags = RWF_DSYNC;
	if (is_offloaded)
		sqe->flags |= IOSQE_ASYNC;
	io_uring_sqe_set_data(sqe, &request->completion);
}

static void submit_rest(struct request *request, bool is_offloaded)
{
	submit_part(request, request->done_bytes, op_of(request)->length - request->done_bytes,
		    is_offloaded);
}

/*
 * Below us, FUA may have become a write and a flush, and a flush that fails may lose other writes.
 * So the write is tried alone: if that works, it was the flush.
 */
static void retry_without_fua(struct request *request, int err)
{
	request->carries_fua = false;
	request->has_failed_fua = true;
	request->result = err;
	submit_rest(request, true);
}

static void on_ring_done(struct completion *completion, int result)
{
	struct request *request = container_of(completion, struct request, completion);

	if (result > 0)
		request->done_bytes += (uint32_t)result;
	if (request->done_bytes == op_of(request)->length) {
		if (request->has_failed_fua)
			sync_note_failure(request->disk->source, request->result);
		conclude(request, 0);
	} else if (result > 0 || result == -EAGAIN || result == -EINTR) {
		submit_rest(request, true);
	} else if (result < 0 && request->carries_fua && !is_out_of_space(result)) {
		retry_without_fua(request, result);
	} else {
		conclude(request, result < 0 ? result : -EIO);
	}
}

static void on_part_done(struct completion *completion, int result)
{
	struct request *request = container_of(completion, struct request, completion);

	if (result > 0)
		request->done_bytes += (uint32_t)result;
	else if (result < 0 && result != -EAGAIN && result != -EINTR)
		request->result = result;
	if (--request->part_count > 0)
		return;
	/* It is not known which bytes are missing, so a retry repeats the whole request. */
	if (request->done_bytes < op_of(request)->length)
		request->done_bytes = 0;
	completion->done = on_ring_done;
	on_ring_done(completion, request->result ?: -EAGAIN);
}

/* The kernel splits a request that is too large for the device only in a thread of its own. */
static void submit_in_parts(struct request *request, uint32_t part_bytes)
{
	uint32_t length = op_of(request)->length;

	request->completion.done = on_part_done;
	for (uint64_t skip = 0; skip < length; skip += part_bytes, request->part_count++)
		submit_part(request, (uint32_t)skip, (uint32_t)min_u64(length - skip, part_bytes),
			    false);
}

static void start_on_ring(struct request *request)
{
	const struct source *source = request->disk->source;
	const struct disk_op *op = op_of(request);
	bool is_write = op->command == DISK_WRITE;

	request->carries_fua = is_write && (op->flags & DISK_FUA) && source->has_cheap_fua;
	request->completion.done = on_ring_done;
	if (source->part_bytes > 0 && op->length > source->part_bytes)
		submit_in_parts(request, source->part_bytes);
	else
		submit_rest(request, is_write && !source->backend.is_direct);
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
		start_on_ring(request);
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
		conclude(request, source_perform(source, op, NULL));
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

/* A write of part of a page may have to wait for the rest to be read. */
static bool is_written_here(const struct source_disk *disk, const struct disk_op *op)
{
	const struct source *source = disk->source;

	return op->command == DISK_WRITE && source->backend.can_stall &&
	       !source->backend.is_direct && !source->backend.is_read_only &&
	       ((op->offset | op->length) & (source->page_bytes - 1)) == 0 &&
	       (op->length <= SECOND_COPY_BYTES_MAX || !disk->hints.copies_payloads) &&
	       may_block(disk);
}

/* Leaves what is too much for one turn in the list. */
static void write_here(struct source_disk *disk, struct list *writes)
{
	struct source *source = disk->source;
	uint64_t began = loop_now(disk->loop), bytes = 0;
	struct disk_op *op;
	struct list written;

	list_init(&written);
	while (bytes < TURN_BYTES && (op = list_pop(writes, struct disk_op, node)) != NULL) {
		*request_of(op) = (struct request){
			.disk = disk,
			.result = source_has_failed(source) ? -EIO
							    : source_perform(source, op, NULL)};
		bytes += op->length;
		list_append(&written, &op->node);
	}
	/* Update the clock first, so that the callers count the time as disk latency. */
	note_blocking(disk, began);
	while ((op = list_pop(&written, struct disk_op, node)) != NULL)
		conclude(request_of(op), request_of(op)->result);
}

/* Runs once for each batch that has more than reads, before any of those ops starts. */
static void check_source(struct source *source)
{
	/* A write would extend a file that has shrunk, and put zeroes where data was. */
	if (source->kind != SOURCE_DEVICE)
		size_detect_shrink(source);
	if (atomic_load(&source->backend.was_opened))
		pinning_note_holes(source);
}

static void start_submitted(struct task *task)
{
	struct source_disk *disk = container_of(task, struct source_disk, start_task);
	bool is_checked = false;
	struct gathering gathering;
	struct list batch, writes;

	gathering.count = 0;
	list_init(&batch);
	list_init(&writes);
	list_splice(&batch, &disk->submitted);
	for (struct disk_op *op; (op = list_pop(&batch, struct disk_op, node)) != NULL;) {
		if (!is_checked && op->command != DISK_READ) {
			check_source(disk->source);
			is_checked = true;
		}
		if (is_written_here(disk, op))
			list_append(&writes, &op->node);
		else if (is_worth_gathering(disk->source, op))
			gathering.ops[gathering.count++] = op;
		else
			start(disk, op);
		if (gathering.count == BATCH_OPS_MAX)
			start_gathered(disk, &gathering);
	}
	start_gathered(disk, &gathering);
	if (list_is_empty(&writes))
		return;
	write_here(disk, &writes);
	if (list_is_empty(&writes))
		return;
	list_splice(&disk->submitted, &writes);
	loop_yield(disk->loop, task);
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
	disk->buffer_index = -1;
	list_init(&disk->submitted);
	range_lock_add_disk(disk->range_lock, &disk->shared_ranges);
	return &disk->disk;
}

void source_disk_advise(struct disk *interface, const struct disk_hints *hints)
{
	struct source_disk *disk = container_of(interface, struct source_disk, disk);

	disk->hints = *hints;
	/* The kernel would charge the buffer a second time to the limit that RDMA needs. */
	if (disk->source->backend.is_direct && loop_has_uring(disk->loop) &&
	    host_memlock_limit() == UINT64_MAX)
		disk->buffer_index =
			loop_register_buffer(disk->loop, hints->buffer, hints->buffer_bytes);
}

void source_disk_close(struct disk *interface)
{
	struct source_disk *disk = container_of(interface, struct source_disk, disk);

	assert(list_is_empty(&disk->submitted));
	if (disk->buffer_index >= 0)
		loop_unregister_buffer(disk->loop, disk->buffer_index);
	range_lock_remove_disk(disk->range_lock, &disk->shared_ranges);
	free(disk);
}
