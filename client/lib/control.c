/* The public functions that open, ask about, change and close a handle. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/handle.h"
#include "client/session/session.h"

static int open_handle(const char *target, const struct rdma_nbd_options *options,
		       struct rdma_nbd **opened, struct call *call)
{
	struct rdma_nbd *handle;
	struct call ignored;

	if (opened == NULL)
		return check_pointer(opened, "handle", &call->error);

	int err = handle_create(target, options, &handle, &call->error);

	if (err < 0)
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
