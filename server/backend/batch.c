/*
 * Many reads and writes of a tmpfs file in one system call. io_uring would hand each to a kernel
 * thread, whereas io_submit(2) does buffered I/O on the spot.
 */
#include <linux/aio_abi.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "server/backend/file_backend.h"

#define RING_MAGIC 0xa10a10a1

/* A context is the address of this, from which events can be taken without a system call. */
struct event_ring {
	unsigned id, size;
	atomic_uint head, tail;
	unsigned magic, compatible_features, incompatible_features, header_bytes;
	struct io_event events[];
};

/* A worker keeps its context for good, since destroying one blocks. */
static _Thread_local struct {
	aio_context_t context;
	bool is_unavailable;
} worker;

static bool has_context(void)
{
	if (worker.context == 0 && !worker.is_unavailable)
		worker.is_unavailable = syscall(SYS_io_setup, BATCH_OPS_MAX, &worker.context) != 0;
	return !worker.is_unavailable;
}

static struct iocb describe(const struct file_backend *file, const struct disk_op *op,
			    unsigned index)
{
	return (struct iocb){
		.aio_data = index,
		.aio_lio_opcode = op->command == DISK_READ ? IOCB_CMD_PREAD : IOCB_CMD_PWRITE,
		.aio_fildes = (uint32_t)file->fd,
		.aio_buf = (uintptr_t)op->data,
		.aio_nbytes = op->length,
		.aio_offset = (int64_t)op->offset,
	};
}

static struct io_event next_event(void)
{
	struct event_ring *ring = (struct event_ring *)worker.context;
	unsigned head = ring->head;
	struct io_event event;

	if (ring->magic == RING_MAGIC && ring->incompatible_features == 0 && head != ring->tail) {
		event = ring->events[head];
		ring->head = (head + 1) % ring->size;
		return event;
	}
	while (syscall(SYS_io_getevents, worker.context, 1, 1, &event, NULL) != 1)
		assert(errno == EINTR);
	return event;
}

uint64_t batch_transfer(const struct file_backend *file, struct disk_op *const *ops, unsigned count)
{
	struct iocb requests[BATCH_OPS_MAX], *pointers[BATCH_OPS_MAX];
	uint64_t done = 0;

	if (count < 2 || !has_context())
		return 0;
	for (unsigned i = 0; i < count; i++) {
		requests[i] = describe(file, ops[i], i);
		pointers[i] = &requests[i];
	}
	for (long left = syscall(SYS_io_submit, worker.context, count, pointers); left > 0;
	     left--) {
		struct io_event event = next_event();

		if (event.res == ops[event.data]->length)
			done |= (uint64_t)1 << event.data;
	}
	return done;
}
