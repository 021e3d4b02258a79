#include "server/backend/batch.h"

#include <libaio.h>
#include <string.h>

#include "common/base/log.h"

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

uint64_t batch_transfer(const struct source *source, struct disk_op *const *ops, unsigned count)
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
