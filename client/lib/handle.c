#include "client/lib/handle.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/session/session.h"
#include "client/session/volume.h"
#include "common/base/thread.h"

/* Turns what the caller gives to rdma_nbd_open() into what a session is started with. */

static_assert(RDMA_NBD_TARGETS_MAX == WIRE_PATHS_MAX && RDMA_NBD_QUEUES_MAX == VOLUME_QUEUES_MAX &&
		      RDMA_NBD_QUEUE_DEPTH_MAX == WIRE_DEPTH_MAX,
	      "the header states the true limits");

enum {
	KNOWN_FLAGS = 2 * RDMA_NBD_SHARED - 1,
	/* Only data in no registered buffer passes through it. Two queues fit a limit of 8 MiB. */
	POOL_BYTES = 2 << 20,
};

static const struct {
	uint32_t flags;
	const char *names;
} contradictions[] = {
	{RDMA_NBD_READ_ONLY | RDMA_NBD_TAKEOVER, "RDMA_NBD_READ_ONLY and RDMA_NBD_TAKEOVER"},
	{RDMA_NBD_ENCRYPT | RDMA_NBD_NO_ENCRYPT, "RDMA_NBD_ENCRYPT and RDMA_NBD_NO_ENCRYPT"},
	{RDMA_NBD_ENCRYPT | RDMA_NBD_NO_AUTH, "RDMA_NBD_ENCRYPT and RDMA_NBD_NO_AUTH"},
};

static int check_flags(const struct rdma_nbd_options *options, struct error *error)
{
	if ((options->flags & ~(uint32_t)KNOWN_FLAGS) || options->reserved != 0)
		return error_set(error, -EINVAL,
				 "the options set a flag or field that librdma-nbd " VERSION
				 " lacks; zero the struct, or upgrade the library");
	for (size_t i = 0; i < ARRAY_LENGTH(contradictions); i++)
		if ((options->flags & contradictions[i].flags) == contradictions[i].flags)
			return error_set(error, -EINVAL, "%s contradict; drop one of them",
					 contradictions[i].names);
	if ((options->flags & RDMA_NBD_NO_AUTH) && options->key_file != NULL)
		return error_set(error, -EINVAL,
				 "key_file and RDMA_NBD_NO_AUTH contradict; drop one of them");
	if (options->tos != 0 && !(options->flags & RDMA_NBD_USE_TOS))
		return error_set(error, -EINVAL, "tos would be ignored; add RDMA_NBD_USE_TOS");
	return 0;
}

static int check_limit(const char *name, uint32_t value, uint32_t limit, struct error *error)
{
	return value <= limit
		       ? 0
		       : error_set(error, -EINVAL, "%s is %u; give at most %u", name, value, limit);
}

static int check_options(const struct rdma_nbd_options *options, struct error *error)
{
	int err = check_flags(options, error);

	if (err == 0)
		err = check_limit("queues", options->queues, RDMA_NBD_QUEUES_MAX, error);
	if (err == 0)
		err = check_limit("queue_depth", options->queue_depth, RDMA_NBD_QUEUE_DEPTH_MAX,
				  error);
	return err < 0 ? err : check_limit("tos", options->tos, UINT8_MAX, error);
}

static void apply_options(struct client_session_settings *settings,
			  const struct rdma_nbd_options *options)
{
	uint32_t flags = options->flags;

	client_session_settings_init(settings);
	settings->policy = flags & RDMA_NBD_FAILOVER ? PATH_FAILOVER : PATH_LEAST_BUSY;
	settings->is_read_only = flags & RDMA_NBD_READ_ONLY;
	settings->is_shared = flags & RDMA_NBD_SHARED;
	settings->is_takeover = flags & RDMA_NBD_TAKEOVER;
	settings->wait = wire_ms_duration(options->wait_ms);
	if (options->reconnect_timeout_ms != 0)
		settings->reconnect_timeout = wire_ms_duration(options->reconnect_timeout_ms);
	if (flags & (RDMA_NBD_ENCRYPT | RDMA_NBD_NO_ENCRYPT))
		settings->encrypt = flags & RDMA_NBD_ENCRYPT ? TOGGLE_ON : TOGGLE_OFF;
	settings->queue_count = options->queues ?: settings->queue_count;
	settings->needs_all_queues = !(flags & RDMA_NBD_FEWER_QUEUES);
	settings->queue_depth = options->queue_depth ?: settings->queue_depth;
	settings->pool_bytes = POOL_BYTES;
}

/* librdmacm keeps its devices open for the whole process, and they are of no use after a fork. */
static int claim_rdma(struct error *error)
{
	static _Atomic pid_t user;
	pid_t found = 0;

	if (atomic_compare_exchange_strong(&user, &found, getpid()) || found == getpid())
		return 0;
	return error_set(error, -EPERM,
			 "this process was forked from one that had used RDMA, which then does not "
			 "work; fork before the first open, or exec");
}

/* Also checks that this process can use a link of that kind. */
static int open_plan_parse_target(const char *text, struct target *target, struct error *error)
{
	int err = target_parse(text, target, error);

	return err == 0 && target->address.kind == LINK_RDMA ? claim_rdma(error) : err;
}

static int plan_target(struct open_plan *plan, const char *text,
		       const struct rdma_nbd_options *options, struct error *error)
{
	struct client_session_settings *settings = &plan->settings;
	int tos = options->flags & RDMA_NBD_USE_TOS ? (int)options->tos : -1;
	struct target target;

	if (settings->path_count == WIRE_PATHS_MAX)
		return error_set(error, -EINVAL,
				 "there are more than %d targets; give fewer, and end more_targets "
				 "with NULL",
				 WIRE_PATHS_MAX);

	int err = open_plan_parse_target(text, &target, error);

	if (err < 0)
		return err;
	/* Over TCP each look for a reply is a system call, which makes a spin too costly. */
	if (target.address.kind == LINK_TCP)
		plan->wait_spin = SPIN_NEVER;
	text_copy(settings->export_names[settings->path_count], EXPORT_NAME_BYTES,
		  target.export_name);
	err = destination_init(&settings->destinations[settings->path_count++], &target.address,
			       options->source, tos, NULL, error);
	return err < 0 ? error_prefix(error, err, "source") : 0;
}

static int plan_targets(struct open_plan *plan, const char *first,
			const struct rdma_nbd_options *options, struct error *error)
{
	const char *const *more = options->more_targets;
	int err = check_pointer(first, "target", error);

	if (err == 0)
		err = plan_target(plan, first, options, error);
	while (err == 0 && more != NULL && *more != NULL)
		err = plan_target(plan, *more++, options, error);
	return err;
}

/* Blocks. On failure there is nothing to destroy. */
static int open_plan_make(struct open_plan *plan, const char *target,
			  const struct rdma_nbd_options *options, struct error *error)
{
	struct client_session_settings *settings = &plan->settings;
	int err = check_options(options, error);

	if (err < 0)
		return err;
	apply_options(settings, options);
	plan->wait_spin = options->flags & RDMA_NBD_NO_SPIN ? SPIN_NEVER : SPIN_BRIEFLY;
	err = plan_targets(plan, target, options, error);
	if (err == 0 && !settings->is_read_only)
		err = state_directory_init(&plan->state_directory, options->state_dir, error);
	if (err == 0)
		err = client_session_settings_fit_memlock(settings, error);
	if (err == 0 && !(options->flags & RDMA_NBD_NO_AUTH))
		err = keyring_load(options->key_file, &plan->keyring, error);
	for (unsigned i = 0; i < settings->path_count; i++)
		settings->destinations[i].keyring = plan->keyring;
	return err;
}

static void open_plan_destroy(struct open_plan *plan)
{
	keyring_destroy(plan->keyring);
}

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

/* For the main loop. */
static void handle_describe(struct rdma_nbd *handle, struct rdma_nbd_info *info)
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

static int handle_unregister(struct rdma_nbd *handle, void *base, struct error *error)
{
	return run_exclusive(handle, remove_buffer, base, error);
}

static int handle_register(struct rdma_nbd *handle, struct buffer buffer, struct error *error)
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

/*
 * A close cannot be retried, so an interruption aborts it. While the server is reachable, a signal
 * is ignored.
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

static int handle_shut_down(struct rdma_nbd *handle, struct call *call)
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

/* After handle_shut_down(). */
static void handle_destroy(struct rdma_nbd *handle)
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

/* On failure there is no handle, and nothing is left running. */
static int handle_create(const char *target, const struct rdma_nbd_options *options,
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

/* The public functions that open, ask about, change and close a handle. */

static int open_handle(const char *target, const struct rdma_nbd_options *options,
		       struct rdma_nbd **opened, struct call *call)
{
	struct rdma_nbd *handle = NULL;
	struct call ignored;

	if (opened == NULL)
		return check_pointer(opened, "handle", &call->error);

	int err = handle_create(target, options, &handle, &call->error);

	if (handle == NULL)
		return err;
	if (!(options->flags & RDMA_NBD_OPEN_ASYNC))
		err = handle_await_start(handle, call);
	if (err < 0) {
		handle_shut_down(handle, &ignored);
		handle_destroy(handle);
		return err;
	}
	*opened = handle;
	return 0;
}

int rdma_nbd_open(const char *target, const struct rdma_nbd_options *options,
		  struct rdma_nbd **handle)
{
	static const struct rdma_nbd_options defaults = {.struct_size = sizeof(defaults)};
	struct callbacks callbacks; /* for this thread, until the handle has its own */
	struct error error;
	struct call call;

	if (handle != NULL)
		*handle = NULL;
	options = options ?: &defaults;

	int options_err = check_struct(options, sizeof(*options), "options", &error);

	callbacks_init(&callbacks, options_err == 0 ? options : &defaults);

	int err = call_begin(&call, &callbacks);

	if (err == 0 && options_err < 0)
		err = error_set(&call.error, options_err, "%s", error.text);
	if (err == 0)
		err = open_handle(target, options, handle, &call);
	err = call_end(&call, err);
	callbacks_destroy(&callbacks);
	return err;
}

int rdma_nbd_shutdown(struct rdma_nbd *handle)
{
	struct call call;
	int err = call_begin(&call, handle_callbacks(handle));

	return call_end(&call, err < 0 ? err : handle_shut_down(handle, &call));
}

int rdma_nbd_close(struct rdma_nbd *handle)
{
	struct call call;

	if (handle == NULL)
		return 0;

	int err = call_begin(&call, &handle->callbacks);

	if (err < 0)
		return call_end(&call, err);
	err = call_end(&call, handle_shut_down(handle, &call));
	handle_destroy(handle);
	return err;
}

/* The whole of a public function whose work is `run`. A `name` means that it needs `argument`. */
static int call_main(struct rdma_nbd *handle, int (*run)(struct main_call *call), void *argument,
		     const char *name)
{
	struct call call;
	int err = call_begin(&call, handle_callbacks(handle));

	if (err == 0 && name != NULL)
		err = check_pointer(argument, name, &call.error);
	return call_end(&call, err < 0 ? err : handle_run(handle, run, argument, &call.error));
}

static int abort_session(struct main_call *call)
{
	struct error error;
	int code = error_set(&error, -ECANCELED,
			     "the session was aborted, so unflushed writes may be lost; check the "
			     "data before you rely on it");

	client_session_fail(call->handle->session, code, &error);
	return 0;
}

int rdma_nbd_abort(struct rdma_nbd *handle)
{
	return call_main(handle, abort_session, NULL, NULL);
}

static int get_info(struct main_call *call)
{
	struct rdma_nbd_info *info = call->argument;

	/* A newer program's further fields are left as they are, and struct_size says so. */
	if (info->struct_size < sizeof(*info))
		return check_struct(info, sizeof(*info), "info", call->error);
	handle_describe(call->handle, info);
	return 0;
}

int rdma_nbd_get_info(struct rdma_nbd *handle, struct rdma_nbd_info *info)
{
	return call_main(handle, get_info, info, "info");
}

static int get_status(struct main_call *call)
{
	json_object *report =
		client_session_report(call->handle->session, call->handle->is_shut_down);
	const char *text = json_object_to_json_string_ext(report, JSON_C_TO_STRING_NOSLASHESCAPE);
	char **json = call->argument;

	*json = text != NULL ? strdup(text) : NULL;
	json_object_put(report);
	return *json != NULL ? 0 : error_set(call->error, -ENOMEM, "out of memory; free some");
}

int rdma_nbd_get_status(struct rdma_nbd *handle, char **json)
{
	return call_main(handle, get_status, json, "json");
}

static int set_reconnect_timeout(struct main_call *call)
{
	const uint64_t *timeout_ms = call->argument;

	client_session_set_reconnect_timeout(call->handle->session, wire_ms_duration(*timeout_ms));
	return 0;
}

int rdma_nbd_set_reconnect_timeout(struct rdma_nbd *handle, uint64_t timeout_ms)
{
	return call_main(handle, set_reconnect_timeout, &timeout_ms, NULL);
}

int rdma_nbd_set_timeout(struct rdma_nbd *handle, uint64_t timeout_ms)
{
	struct call call;
	int err = call_begin(&call, handle_callbacks(handle));

	if (err == 0 && timeout_ms == 0)
		err = error_set(
			&call.error, -EINVAL,
			"no call could end within 0 ms; for no limit, give RDMA_NBD_FOREVER");
	if (err == 0)
		handle->timeout = wire_ms_duration(timeout_ms);
	return call_end(&call, err);
}

static int add_target(struct main_call *call)
{
	struct target target;
	int err = open_plan_parse_target(call->argument, &target, call->error);

	return err < 0 ? err
		       : client_session_add_target(call->handle->session, &target,
						   transport_of(target.address.kind), call->error);
}

int rdma_nbd_add_target(struct rdma_nbd *handle, const char *target)
{
	return call_main(handle, add_target, (void *)target, "target");
}

static int remove_target(struct main_call *call)
{
	struct target target;
	int err = target_parse(call->argument, &target, call->error);

	return err < 0 ? err
		       : client_session_remove_target(call->handle->session, &target, call->error);
}

int rdma_nbd_remove_target(struct rdma_nbd *handle, const char *target)
{
	return call_main(handle, remove_target, (void *)target, "target");
}

int rdma_nbd_register(struct rdma_nbd *handle, void *base, size_t size)
{
	struct call call;
	int err = call_begin(&call, handle_callbacks(handle));

	if (err == 0)
		err = check_pointer(base, "base", &call.error);
	if (err == 0 && (size == 0 || size > UINTPTR_MAX - (uintptr_t)base))
		err = error_set(&call.error, -EINVAL,
				"a buffer of %zu bytes cannot be at %p; give its true size", size,
				base);
	if (err == 0)
		err = handle_register(handle, (struct buffer){base, size}, &call.error);
	return call_end(&call, err);
}

int rdma_nbd_unregister(struct rdma_nbd *handle, void *base)
{
	struct call call;
	int err = call_begin(&call, handle_callbacks(handle));

	return call_end(&call, err < 0 ? err : handle_unregister(handle, base, &call.error));
}
