/* The public functions that wait for one request, and those that lead to a handle's queues. */
#include "client/lib/call.h"
#include "client/lib/handle.h"

static int explain(struct main_call *call)
{
	struct client_session_status status = client_session_status(call->handle->session);
	const struct rdma_nbd_request *request = call->argument;
	bool has_failed = status.state == CLIENT_SESSION_FAILED && request->result == -EIO;

	request_explain(request, has_failed ? status.last_error->text : NULL, call->error);
	return 0;
}

static int result_of(struct rdma_nbd *handle, struct rdma_nbd_request request, struct error *error)
{
	if (request.result == -ESHUTDOWN)
		return caller_queue_refuse_closed(error);
	if (request.result < 0)
		handle_run(handle, explain, &request, error);
	return request.result;
}

int rdma_nbd_check(struct rdma_nbd *handle, const struct rdma_nbd_request *request)
{
	struct call call;
	int err = call_begin(&call, handle_callbacks(handle));

	if (err == 0)
		err = check_struct(request, sizeof(*request), "request", &call.error);
	return call_end(&call, err < 0 ? err : result_of(handle, *request, &call.error));
}

static int get_queue(struct rdma_nbd *handle, uint32_t index, struct rdma_nbd_queue **queue,
		     struct call *call)
{
	unsigned count = client_session_volume(handle->session)->queue_count;

	if (index >= count)
		return error_set(&call->error, -EINVAL,
				 "there is no queue %u, since the handle has %u; ask for more in "
				 "the options",
				 index, count);
	if (index == 0 && !atomic_load(&handle->is_first_queue_given)) {
		int err = call_await(call, &handle->io_turn);

		if (err < 0)
			return err;
		atomic_store(&handle->is_first_queue_given, true);
		sem_post(&handle->io_turn);
	}
	*queue = &handle->queues[index];
	return 0;
}

int rdma_nbd_get_queue(struct rdma_nbd *handle, uint32_t index, struct rdma_nbd_queue **queue)
{
	struct call call;
	int err = call_begin(&call, handle_callbacks(handle));

	if (err == 0)
		err = check_pointer(queue, "queue", &call.error);
	if (err == 0)
		err = handle_await_start(handle, &call);
	return call_end(&call, err < 0 ? err : get_queue(handle, index, queue, &call));
}

/* These calls use the first queue, but never get in the way of a thread that has been given it. */
static int run_part(struct rdma_nbd *handle, struct rdma_nbd_request *part, struct call *call)
{
	struct disk_op op = {0};
	int err = call_await(call, &handle->io_turn);

	if (err < 0)
		return err;
	request_to_op(part, &op);
	err = caller_queue_run(&handle->queues[0], call, atomic_load(&handle->is_first_queue_given),
			       &op, &part->result);
	sem_post(&handle->io_turn);
	part->extent_count = op.extent_count;
	return err < 0 ? err : result_of(handle, *part, &call->error);
}

static int run_parts(struct rdma_nbd *handle, struct rdma_nbd_request request, struct call *call)
{
	int err = 0;

	if (request.command == RDMA_NBD_CMD_FLUSH)
		return run_part(handle, &request, call);
	for (uint64_t done = 0; done < request.length && err == 0; done += RDMA_NBD_LENGTH_MAX) {
		struct rdma_nbd_request part = request;

		part.offset += done;
		part.length = min_u64(request.length - done, RDMA_NBD_LENGTH_MAX);
		part.data = request.data != NULL ? (uint8_t *)request.data + done : NULL;
		err = run_part(handle, &part, call);
		if (err == 0 && request.command == RDMA_NBD_CMD_EXTENTS)
			return (int)part.extent_count;
	}
	return err;
}

static int run_request(struct rdma_nbd *handle, struct rdma_nbd_request request, uint32_t flags)
{
	struct call call;
	int err = call_begin(&call, handle_callbacks(handle));

	request.flags = (uint16_t)min_u64(flags, UINT16_MAX);
	if (err == 0)
		err = handle_await_start(handle, &call);
	if (err == 0)
		err = request_check(&request, client_session_volume(handle->session), &call.error);
	return call_end(&call, err < 0 ? err : run_parts(handle, request, &call));
}

static struct rdma_nbd_request request_of(enum rdma_nbd_command command, const void *data,
					  uint64_t length, uint64_t offset)
{
	return (struct rdma_nbd_request){
		.command = command, .offset = offset, .length = length, .data = (void *)data};
}

int rdma_nbd_read(struct rdma_nbd *handle, void *data, size_t length, uint64_t offset)
{
	return run_request(handle, request_of(RDMA_NBD_CMD_READ, data, length, offset), 0);
}

int rdma_nbd_write(struct rdma_nbd *handle, const void *data, size_t length, uint64_t offset,
		   uint32_t flags)
{
	return run_request(handle, request_of(RDMA_NBD_CMD_WRITE, data, length, offset), flags);
}

int rdma_nbd_flush(struct rdma_nbd *handle)
{
	return run_request(handle, request_of(RDMA_NBD_CMD_FLUSH, NULL, 0, 0), 0);
}

int rdma_nbd_trim(struct rdma_nbd *handle, uint64_t length, uint64_t offset, uint32_t flags)
{
	return run_request(handle, request_of(RDMA_NBD_CMD_TRIM, NULL, length, offset), flags);
}

int rdma_nbd_zero(struct rdma_nbd *handle, uint64_t length, uint64_t offset, uint32_t flags)
{
	return run_request(handle, request_of(RDMA_NBD_CMD_ZERO, NULL, length, offset), flags);
}

int rdma_nbd_extents(struct rdma_nbd *handle, uint64_t length, uint64_t offset,
		     struct rdma_nbd_extent *extents, uint32_t room)
{
	struct rdma_nbd_request request = request_of(RDMA_NBD_CMD_EXTENTS, extents, length, offset);

	request.extent_count = room;
	return run_request(handle, request, 0);
}
