/*
 * NBD's transmission phase. Input: a byte of settings, the size of each piece sent, then the
 * requests. Whatever they are, the disk gets only what its contract allows.
 */
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/nbd/conn.h"
#include "tests/fuzz/fuzz.h"

static struct volume volume = {.size = 2 * MIB + 1, .block_bytes = 4096, .queue_depth = 8};
static struct list ops;
static bool has_ended;

static void complete_ops(struct task *task)
{
	for (struct disk_op *op; (op = list_pop(&ops, struct disk_op, node)) != NULL;) {
		if (op->command == DISK_EXTENTS) {
			*(struct disk_extent *)op->data = (struct disk_extent){op->length, 0};
			op->extent_count = 1;
		}
		op->done(op, op->offset % 7 == 1 ? -EIO : 0);
	}
}

static void check_op(struct disk *disk, struct disk_op *op)
{
	static struct task completion = {.run = complete_ops};
	const struct volume_queue *queue = &volume.queues[0];

	assert(op->command < DISK_COMMAND_COUNT);
	assert(!volume.is_read_only || !disk_command_modifies(op->command));
	if (op->command != DISK_FLUSH)
		assert(op->length > 0 && range_fits(op->offset, op->length, volume.size));
	if (op->command == DISK_READ || op->command == DISK_WRITE)
		assert(range_fits((uint64_t)((uint8_t *)op->data - queue->pool), op->length,
				  queue->pool_bytes));
	list_append(&ops, &op->node);
	loop_yield(queue->loop, &completion);
}

static void close_socket(struct nbd_worker *worker, int fd, bool is_handed_over)
{
	close(fd);
}

static void note_end(struct nbd_worker *worker)
{
	has_ended = true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static _Alignas(4096) uint8_t pool[VOLUME_POOL_BYTES_MIN];
	static struct disk disk = {.submit = check_op};
	struct input input = {data, size};
	uint8_t settings = input_byte(&input);
	size_t piece_bytes = 1 + 31 * (size_t)input_byte(&input);
	struct nbd_negotiated negotiated = {.has_structured_replies = settings & BIT(0),
					    .has_allocation_context = (settings & 3) == 3};
	struct nbd_worker worker = {.conn_closed = close_socket, .conn_ended = note_end};
	struct nbd_hangup_fence fence;
	int fds[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) < 0)
		abort();
	list_init(&ops);
	has_ended = false;
	volume.is_read_only = settings & BIT(2);
	volume.queue_count = 1;
	volume.queues[0] = (struct volume_queue){fuzz_loop(), &disk, pool, sizeof(pool)};
	nbd_hangup_fence_init(&fence);
	nbd_worker_init(&worker, &volume, &volume.queues[0], &fence);
	nbd_conn_start(&worker, fds[0], &negotiated);
	fuzz_pour(fds[1], input, piece_bytes);
	close(fds[1]);
	while (!has_ended)
		fuzz_loop_settle();
	nbd_worker_destroy(&worker);
	return 0;
}
