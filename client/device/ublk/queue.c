#include "client/device/ublk/queue.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/device/driver.h"
#include "common/base/log.h"

struct ublk_tag {
	struct ublk_queue *queue;
	uint16_t number;
	void *buffer;
	struct completion fetched;
	struct disk_op op;
};

static const struct volume_queue *volume_queue_of(const struct ublk_queue *queue)
{
	return &queue->volume->queues[queue->number];
}

/* The loop submits all of a turn's commands with the system call in which it sleeps. */
static void give_to_kernel(struct ublk_tag *tag, uint32_t opcode, int result)
{
	struct ublk_queue *queue = tag->queue;
	struct ublksrv_io_cmd command = {queue->number, tag->number, result,
					 (uintptr_t)tag->buffer};
	struct io_uring_sqe *sqe = loop_sqe(volume_queue_of(queue)->loop);

	ublk_prepare(sqe, queue->fd, opcode, &command, sizeof(command));
	io_uring_sqe_set_data(sqe, &tag->fetched);
}

static void on_op_done(struct disk_op *op, int result)
{
	/* Other codes would mean something else to the block layer, such as "try again". */
	if (result < 0)
		result = result == -ENOSPC || result == -EDQUOT ? -ENOSPC : -EIO;
	else if (disk_op_has_payload(op))
		result = (int)op->length;
	give_to_kernel(container_of(op, struct ublk_tag, op), UBLK_U_IO_COMMIT_AND_FETCH_REQ,
		       result);
}

static bool translate_operation(uint32_t operation, enum disk_command *command)
{
	switch (operation) {
	case UBLK_IO_OP_READ:
		*command = DISK_READ;
		return true;
	case UBLK_IO_OP_WRITE:
		*command = DISK_WRITE;
		return true;
	case UBLK_IO_OP_FLUSH:
		*command = DISK_FLUSH;
		return true;
	case UBLK_IO_OP_DISCARD:
		*command = DISK_TRIM;
		return true;
	case UBLK_IO_OP_WRITE_ZEROES:
		*command = DISK_ZERO;
		return true;
	default:
		return false;
	}
}

static int translate(const struct ublksrv_io_desc *request, const struct volume *volume,
		     struct disk_op *op)
{
	uint32_t flags = request->op_flags;

	if (!translate_operation(ublksrv_get_op(request), &op->command))
		return -EOPNOTSUPP;
	op->flags = op->offset = op->length = 0;
	if (op->command == DISK_FLUSH)
		return 0;
	op->offset = request->start_sector * SECTOR_BYTES;
	op->length = request->nr_sectors * SECTOR_BYTES;
	if (op->length == 0 || !range_fits(op->offset, op->length, volume->size))
		return -EIO;
	if (!disk_command_modifies(op->command))
		return 0;
	if (flags & UBLK_IO_F_FUA)
		op->flags |= DISK_FUA;
	if ((flags & UBLK_IO_F_NOUNMAP) && op->command == DISK_ZERO)
		op->flags |= DISK_NO_HOLE;
	return volume->is_read_only ? -EIO : 0;
}

static void retire(struct ublk_queue *queue, int result)
{
	if (result != -ENODEV)
		log_limited(LOG_LEVEL_ERROR,
			    "the kernel refused a ublk command: %s; see dmesg, and use --frontend "
			    "nbd",
			    strerror(-result));
	if (--queue->live_count == 0)
		queue->ended(queue);
}

static void on_fetched(struct completion *completion, int result)
{
	struct ublk_tag *tag = container_of(completion, struct ublk_tag, fetched);
	struct ublk_queue *queue = tag->queue;

	if (result < 0) {
		retire(queue, result);
		return;
	}

	int err = translate(&queue->requests[tag->number], queue->volume, &tag->op);

	if (err < 0) {
		give_to_kernel(tag, UBLK_U_IO_COMMIT_AND_FETCH_REQ, err);
		return;
	}
	tag->op.data = tag->buffer;
	tag->op.done = on_op_done;
	disk_submit(volume_queue_of(queue)->disk, &tag->op);
}

/* The kernel accepts a queue's commands only from the thread that fetched first. */
static void fetch_all(struct task *task)
{
	struct ublk_queue *queue = container_of(task, struct ublk_queue, start);

	for (unsigned i = 0; i < queue->live_count; i++)
		give_to_kernel(&queue->tags[i], UBLK_U_IO_FETCH_REQ, 0);
}

static size_t table_bytes(unsigned depth)
{
	return round_up(depth * sizeof(struct ublksrv_io_desc), (uint64_t)getpagesize());
}

int ublk_queue_open(struct ublk_queue *queue, const struct ublksrv_ctrl_dev_info *info)
{
	void *requests =
		mmap(NULL, table_bytes(info->queue_depth), PROT_READ, MAP_SHARED | MAP_POPULATE,
		     queue->fd, (off_t)(queue->number * table_bytes(UBLK_MAX_QUEUE_DEPTH)));

	if (requests == MAP_FAILED)
		return -errno;
	queue->requests = requests;
	queue->mapped_bytes = table_bytes(info->queue_depth);
	queue->live_count = info->queue_depth;
	queue->tags = allocate(info->queue_depth * sizeof(*queue->tags));
	for (uint16_t i = 0; i < info->queue_depth; i++)
		queue->tags[i] = (struct ublk_tag){
			.queue = queue,
			.number = i,
			.buffer = volume_queue_of(queue)->pool + (size_t)i * info->max_io_buf_bytes,
			.fetched.done = on_fetched,
		};
	return 0;
}

void ublk_queue_start(struct ublk_queue *queue)
{
	queue->start.run = fetch_all;
	loop_post(volume_queue_of(queue)->loop, &queue->start);
}

void ublk_queue_close(struct ublk_queue *queue)
{
	if (queue->requests != NULL)
		munmap((void *)queue->requests, queue->mapped_bytes);
	free(queue->tags);
}
