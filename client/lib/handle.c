#include "client/lib/handle.h"

#include <string.h>

#include "client/session/session.h"
#include "common/base/thread.h"

/* Calls from the caller's threads. */

static void main_call_finish(struct main_call *call, int result, const struct error *error)
{
	if (result < 0 && error != call->error)
		*call->error = *error;
	call->result = result;
	sem_post(&call->done);
}

static void run_main_call(struct task *task)
{
	struct main_call *call = container_of(task, struct main_call, task);
	int result = call->run(call);

	if (result != -EINPROGRESS)
		main_call_finish(call, result, call->error);
}

static void main_call_post(struct main_call *call)
{
	call->task.run = run_main_call;
	sem_init(&call->done, 0, 0);
	loop_post(call->handle->main_loop, &call->task);
}

int handle_run(struct rdma_nbd *handle, int (*run)(struct main_call *call), void *argument,
	       struct error *error)
{
	struct main_call call = {handle, run, argument, .error = error};

	main_call_post(&call);
	await_regardless(&call.done);
	sem_destroy(&call.done);
	return call.result;
}

/* The argument of a call that may end another early. Its error says why. */
struct interruption {
	struct main_call *waiting;
	int code;
};

static int run_interruptibly(struct rdma_nbd *handle, int (*run)(struct main_call *call),
			     int (*interrupt)(struct main_call *call), struct call *call)
{
	struct error error = {0};
	struct main_call waiting = {handle, run, .error = &error};
	struct interruption interruption = {.waiting = &waiting};

	main_call_post(&waiting);
	while ((interruption.code = call_await(call, &waiting.done)) < 0) {
		handle_run(handle, interrupt, &interruption, &call->error);
		if (interruption.code == -ETIMEDOUT)
			call->deadline = FOREVER;
	}
	sem_destroy(&waiting.done);
	call->error = error;
	return waiting.result;
}

static int run_exclusive(struct rdma_nbd *handle, int (*run)(struct main_call *call),
			 void *argument, struct error *error)
{
	pthread_mutex_lock(&handle->exclusive_lock);

	int result = handle_run(handle, run, argument, error);

	pthread_mutex_unlock(&handle->exclusive_lock);
	return result;
}

/* The session's events. */

void handle_describe(struct rdma_nbd *handle, struct rdma_nbd_info *info)
{
	static const enum rdma_nbd_state states[] = {
		[CLIENT_SESSION_STARTING] = RDMA_NBD_STARTING,
		[CLIENT_SESSION_LIVE] = RDMA_NBD_LIVE,
		[CLIENT_SESSION_RECONNECTING] = RDMA_NBD_RECONNECTING,
		[CLIENT_SESSION_FAILED] = RDMA_NBD_FAILED,
	};
	struct client_session_status status = client_session_status(handle->session);
	const struct volume *volume = client_session_volume(handle->session);
	struct queue_totals totals;

	client_session_sum_io(handle->session, &totals);
	*info = (struct rdma_nbd_info){
		.struct_size = sizeof(*info),
		.state = states[status.state],
		.size = atomic_load(&volume->size),
		.block_size = volume->block_bytes,
		.is_read_only = volume->is_read_only,
		.queues = volume->queue_count,
		.queue_depth = volume->queue_depth,
		.paths = status.path_count,
		.paths_up = status.paths_up,
		.reconnects = status.reconnect_count,
		.copied_bytes = totals.copied_bytes,
	};
	text_copy(info->export_name, sizeof(info->export_name), status.export_name);
	if (status.state != CLIENT_SESSION_LIVE)
		text_escape(info->reason, sizeof(info->reason), status.last_error->text);
}

static void on_changed(void *context)
{
	struct rdma_nbd *handle = context;
	struct rdma_nbd_info info;

	handle_describe(handle, &info);
	callbacks_tell_change(&handle->callbacks, &info);
}

static void end_start(struct rdma_nbd *handle, int result, const struct error *error)
{
	struct main_call *waiter;

	handle->start_result = result;
	handle->start_error = *error;
	atomic_store(&handle->has_started, result == 0);
	while ((waiter = list_pop(&handle->start_waiters, struct main_call, node)) != NULL)
		main_call_finish(waiter, result, error);
}

static void on_started(void *context, int result, const struct error *error)
{
	struct rdma_nbd *handle = context;

	if (result == 0)
		client_session_log_start(handle->session);
	on_changed(handle);
	/* -EINPROGRESS would keep the waiters waiting. */
	end_start(handle, result == -EINPROGRESS ? -EIO : result, error);
}

static void end_exclusive(void *context, int result, const struct error *error)
{
	struct rdma_nbd *handle = context;
	struct main_call *call = handle->exclusive;

	handle->exclusive = NULL;
	main_call_finish(call, result, error);
}

/* Starting. */

static int start_session(struct main_call *call)
{
	static const struct client_session_events events = {on_started, on_changed, end_exclusive};
	struct rdma_nbd *handle = call->handle;
	struct client_session_world world = {
		.main_loop = handle->main_loop,
		.workers = handle->loops,
		.state_store = &handle->plan.state_directory.state_store,
		.events = &events,
		.context = handle,
	};
	int err =
		client_session_start(&handle->plan.settings, &world, &handle->session, call->error);

	for (unsigned i = 0; i < handle->queue_count && err == 0; i++)
		caller_queue_start(&handle->queues[i], client_session_volume(handle->session), i);
	return err;
}

static int await_start(struct main_call *call)
{
	struct rdma_nbd *handle = call->handle;

	if (handle->start_result == -EINPROGRESS)
		list_append(&handle->start_waiters, &call->node);
	else
		*call->error = handle->start_error;
	return handle->start_result;
}

static int interrupt_start(struct main_call *call)
{
	const struct interruption *interruption = call->argument;

	if (list_is_linked(&interruption->waiting->node)) {
		list_remove(&interruption->waiting->node);
		main_call_finish(interruption->waiting, interruption->code, call->error);
	}
	return 0;
}

int handle_await_start(struct rdma_nbd *handle, struct call *call)
{
	call_start_clock(call, handle->timeout);
	if (atomic_load(&handle->has_started))
		return 0;
	return run_interruptibly(handle, await_start, interrupt_start, call);
}

/* Registering. */

static int await_registration(struct main_call *call, int result)
{
	struct rdma_nbd *handle = call->handle;

	if (result < 0)
		return result;
	handle->exclusive = call;
	/* Each queue must take a turn to learn of it, and its own thread may be waiting here. */
	for (unsigned i = 0; i < handle->queue_count; i++)
		shared_loop_step_in(&handle->queues[i].shared);
	return -EINPROGRESS;
}

struct registration {
	struct buffer buffer;
	bool is_in_table;
};

static int add_buffer(struct main_call *call)
{
	struct registration *registration = call->argument;
	struct client_session *session = call->handle->session;

	if (call->handle->is_shut_down)
		return caller_queue_refuse_closed(call->error);

	int err = client_session_register(session, registration->buffer, call->error);

	registration->is_in_table = err == 0;
	return await_registration(call, err);
}

static int remove_buffer(struct main_call *call)
{
	/* With the connections, every registration has gone. */
	if (call->handle->is_shut_down)
		return 0;
	return await_registration(call, client_session_unregister(call->handle->session,
								  call->argument, call->error));
}

int handle_unregister(struct rdma_nbd *handle, void *base, struct error *error)
{
	return run_exclusive(handle, remove_buffer, base, error);
}

int handle_register(struct rdma_nbd *handle, struct buffer buffer, struct error *error)
{
	struct registration registration = {buffer, false};
	struct error ignored;
	int err = run_exclusive(handle, add_buffer, &registration, error);

	if (err < 0 && registration.is_in_table)
		handle_unregister(handle, buffer.base, &ignored);
	if (err == -EFAULT || err == -EOPNOTSUPP || err == -E2BIG)
		error_set(error, err,
			  "the RDMA device will not register this memory (%s); give writable "
			  "memory that is no file's, in smaller parts if it is very large",
			  strerror(-err));
	return err;
}

/* Stopping. */

static int outcome_of(struct rdma_nbd *handle, struct error *error)
{
	struct client_session_status status = client_session_status(handle->session);

	*error = *status.last_error;
	return status.state == CLIENT_SESSION_FAILED ? status.last_code : 0;
}

static void on_session_stopped(struct task *task)
{
	struct rdma_nbd *handle = container_of(task, struct rdma_nbd, session_stopped);
	struct error error;

	end_exclusive(handle, outcome_of(handle, &error), &error);
}

static void on_queues_closed(struct task *task)
{
	struct rdma_nbd *handle = container_of(task, struct rdma_nbd, queues_closed);
	struct error error;

	if (handle->start_result == -EINPROGRESS)
		end_start(handle, caller_queue_refuse_closed(&error), &error);
	client_session_stop(handle->session, false, &handle->session_stopped);
}

static int shut_down(struct main_call *call)
{
	struct rdma_nbd *handle = call->handle;

	if (handle->is_shut_down)
		return outcome_of(handle, call->error);
	handle->is_shut_down = true;
	handle->exclusive = call;
	for (unsigned i = 0; i < handle->queue_count; i++)
		caller_queue_close(&handle->queues[i], &handle->closing_queues);
	return -EINPROGRESS;
}

/* A close cannot be made again, so it aborts. A stray signal must not do that to a working flush.
 */
static int interrupt_shutdown(struct main_call *call)
{
	const struct interruption *interruption = call->argument;
	struct rdma_nbd *handle = call->handle;
	struct client_session_status status = client_session_status(handle->session);
	bool needs_server = status.is_dirty || handle->closing_queues.count > 0;

	if (!needs_server || (interruption->code == -EINTR && status.state == CLIENT_SESSION_LIVE))
		return 0;
	error_set(call->error, interruption->code,
		  "%s has cut the close short, so unflushed writes may be lost; check the data "
		  "before you rely on it",
		  interruption->code == -EINTR ? "a signal" : "the time-out");
	client_session_fail(handle->session, interruption->code, call->error);
	return 0;
}

int handle_shut_down(struct rdma_nbd *handle, struct call *call)
{
	call_start_clock(call, handle->timeout);
	pthread_mutex_lock(&handle->exclusive_lock);

	int result = run_interruptibly(handle, shut_down, interrupt_shutdown, call);

	pthread_mutex_unlock(&handle->exclusive_lock);
	return result;
}

/* Life cycle. */

static void *run_thread(void *argument)
{
	struct rdma_nbd *handle = argument;
	struct error reported;

	log_set_thread_sink(&handle->callbacks.sink);
	loop_run(handle->main_loop);
	/* So that no thread of ours outlives the close, not even for a name look-up. */
	loop_drain(handle->main_loop);
	if (handle->session != NULL)
		client_session_destroy(handle->session, &reported);
	return NULL;
}

static void free_handle(struct rdma_nbd *handle)
{
	for (unsigned i = 0; i < handle->queue_count; i++)
		caller_queue_destroy(&handle->queues[i]);
	loop_destroy(handle->main_loop);
	open_plan_destroy(&handle->plan);
	sem_destroy(&handle->io_turn);
	pthread_mutex_destroy(&handle->exclusive_lock);
	callbacks_destroy(&handle->callbacks);
	pages_unmap(handle, sizeof(*handle));
}

void handle_destroy(struct rdma_nbd *handle)
{
	loop_stop(handle->main_loop);
	pthread_join(handle->thread, NULL);
	free_handle(handle);
}

static int create_loops(struct rdma_nbd *handle, struct error *error)
{
	const struct open_plan *plan = &handle->plan;
	int err = loop_create_embedded(&handle->main_loop, error);

	while (err == 0 && handle->queue_count < plan->settings.queue_count) {
		struct rdma_nbd_queue *queue = &handle->queues[handle->queue_count];

		err = caller_queue_init(queue, &handle->callbacks, handle->main_loop,
					plan->settings.queue_depth, plan->wait_spin, error);
		if (err == 0)
			handle->loops[handle->queue_count++] = queue->shared.loop;
	}
	return err;
}

static void init_handle(struct rdma_nbd *handle, const struct rdma_nbd_options *options)
{
	callbacks_init(&handle->callbacks, options);
	handle->timeout = FOREVER;
	sem_init(&handle->io_turn, 0, 1);
	pthread_mutex_init(&handle->exclusive_lock, NULL);
	handle->start_result = -EINPROGRESS;
	list_init(&handle->start_waiters);
	handle->closing_queues.task = &handle->queues_closed;
	handle->queues_closed.run = on_queues_closed;
	handle->session_stopped.run = on_session_stopped;
}

int handle_create(const char *target, const struct rdma_nbd_options *options,
		  struct rdma_nbd **created, struct error *error)
{
	struct rdma_nbd *handle = pages_map_wiped_on_fork(sizeof(*handle));

	if (handle == NULL)
		return error_set(error, -ENOMEM, "there is no memory for a handle; free some");
	init_handle(handle, options);

	int err = open_plan_make(&handle->plan, target, options, error);

	if (err == 0)
		err = create_loops(handle, error);
	if (err == 0)
		err = thread_start(&handle->thread, "rdma-nbd", run_thread, handle, error);
	if (err < 0) {
		free_handle(handle);
		return err;
	}
	err = handle_run(handle, start_session, NULL, error);
	if (err < 0)
		handle_destroy(handle);
	else
		*created = handle;
	return err;
}
