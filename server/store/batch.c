/*
 * Many reads and writes of a tmpfs file in one system call. io_uring would hand each to a kernel
 * thread, whereas io_submit(2) does buffered I/O on the spot.
 */
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "server/store/backing.h"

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

static struct iocb describe(const struct backing *backing, const struct disk_op *op, unsigned index)
{
	return (struct iocb){
		.aio_data = index,
		.aio_lio_opcode = op->command == DISK_READ ? IOCB_CMD_PREAD : IOCB_CMD_PWRITE,
		.aio_fildes = (uint32_t)backing->fd,
		.aio_buf = (uintptr_t)op->data,
		.aio_nbytes = op->length,
		.aio_offset = (int64_t)op->offset,
	};
}

uint64_t batch_transfer(const struct backing *backing, struct disk_op *const *ops, unsigned count)
{
	struct iocb requests[BATCH_OPS_MAX], *pointers[BATCH_OPS_MAX];
	struct io_event events[BATCH_OPS_MAX];
	uint64_t done = 0;

	/* It takes two calls. */
	if (count <= 2 || !has_context())
		return 0;
	for (unsigned i = 0; i < count; i++) {
		requests[i] = describe(backing, ops[i], i);
		pointers[i] = &requests[i];
	}
	for (long left = syscall(SYS_io_submit, worker.context, count, pointers); left > 0;) {
		long reaped = syscall(SYS_io_getevents, worker.context, left, left, events, NULL);

		assert(reaped >= 0 || errno == EINTR);
		for (long i = 0; i < reaped; i++, left--)
			if (events[i].res == ops[events[i].data]->length)
				done |= (uint64_t)1 << events[i].data;
	}
	return done;
}
