/* Requests that add, remove and change exports. */
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/report.h"
#include "server/admin/absent.h"
#include "server/admin/admin.h"
#include "server/admin/admin_op.h"

#define EVICTION_CHECK_INTERVAL (10 * MILLISECOND)

/* One request's work. */
struct admin_request {
	struct admin_op op;
	struct export *export;
	struct export_settings settings; /* add: its text is the request's */
	uint64_t size;                   /* resize: 0 for the source's own */
	bool is_forced;                  /* remove */
	struct source_place place;       /* remove */
	struct id session;               /* evict */
	struct timer timer;
};

static struct admin_request *request_of(struct admin_op *op)
{
	return container_of(op, struct admin_request, op);
}

static void request_end(struct admin_op *op)
{
	admin_op_end(op);
	free(request_of(op));
}

static int find_export(struct daemon *daemon, json_object *message, struct export **found,
		       struct error *error)
{
	char names[384] = "";
	const char *name;
	int err = control_argument(message, "name", &name, error);

	if (err < 0)
		return err;
	*found = export_table_find(&daemon->server.exports, name);
	if (*found != NULL && !export_is_serving(*found))
		return error_set(error, -EAGAIN, "export '%s' is being removed; see 'status'",
				 name);
	if (*found != NULL)
		return 0;
	if (export_table_find_absent(&daemon->server.exports, name) != NULL)
		return error_set(error, -EAGAIN, "export '%s' is not served yet; see 'status'",
				 name);
	export_table_for_each(export, &daemon->server.exports)
		text_append(names, sizeof(names), "%s%s", names[0] != '\0' ? ", " : "",
			    export_name(export));
	return error_set(error, -ENOENT, "there is no export '%.255s'; %s%s", name,
			 names[0] != '\0' ? "choose from: " : "add one first", names);
}

/* If `start` succeeds, it must end the request, at once or later. */
static void request_run(struct daemon *daemon, struct control_call *call, json_object *message,
			bool needs_export,
			int (*start)(struct admin_request *request, json_object *message))
{
	struct admin_request *request = allocate(sizeof(*request));
	struct error *error = &request->op.error;
	int err = daemon_check_serving(daemon, error);

	admin_op_begin(&request->op, daemon, call);
	if (err == 0 && needs_export)
		err = find_export(daemon, message, &request->export, error);
	if (err == 0)
		err = start(request, message);
	if (err < 0) {
		request->op.result = err;
		request_end(&request->op);
	}
}

static void release_and_end(struct admin_request *request)
{
	export_release(request->export);
	request_end(&request->op);
}

/* add */

static int read_options(json_object *message, struct export_settings *settings, struct error *error)
{
	const struct option_group groups[] = {{export_options, settings}, {0}};
	const char *name, *value;

	report_for_each(option, message, "options")
		if (control_argument(option.part, "name", &name, error) < 0 ||
		    control_argument(option.part, "value", &value, error) < 0 ||
		    options_apply(groups, name, value, error) < 0)
			return -EINVAL;
	return 0;
}

static int read_export_settings(json_object *message, struct export_settings *settings,
				struct error *error)
{
	export_settings_init(settings);
	if (control_argument(message, "name", &settings->name, error) < 0 ||
	    control_argument(message, "source", &settings->backend.source, error) < 0 ||
	    read_options(message, settings, error) < 0)
		return -EINVAL;
	return export_name_check(settings->name, error);
}

static void finish_add(struct admin_op *op)
{
	if (op->result == 0)
		admin_op_start_arrivals(op);
	request_end(op);
}

static int start_add(struct admin_request *request, json_object *message)
{
	struct admin_op *op = &request->op;
	int err = read_export_settings(message, &request->settings, &op->error);

	request->settings.origin = EXPORT_ADDED;
	if (err == 0)
		err = access_check_rules(&request->settings.access, op->daemon->keyring,
					 &op->error);
	if (err == 0)
		err = admin_op_plan_arrival(op, &request->settings);
	if (err == 0)
		admin_op_open_arrivals(op, finish_add);
	return err;
}

/* remove */

static void on_removed(void *context, int result, const struct error *error)
{
	struct admin_op *op = context;

	if (result < 0) {
		op->error = *error;
		op->result = error_prefix(&op->error, result, "removed, but not cleanly");
		log_error("%s", op->error.text);
	} else if (request_of(op)->place.kind == BACKEND_DELETED) {
		op->result = error_set(&op->error, -ENOENT,
				       "removed, but its source had been deleted, so its data is "
				       "gone; use a copy");
	}
	request_end(op);
}

static int check_removal(const struct admin_request *request, struct error *error)
{
	const struct export *export = request->export;
	const char *user = session_table_any_user(export_sessions(export));

	if (!export_is_serving(export))
		return error_set(error, -EAGAIN, "export '%s' is being removed; see 'status'",
				 export_name(export));
	if (request->is_forced)
		return 0;
	if (request->place.kind == BACKEND_DELETED)
		return error_set(error, -EBUSY, "%s, and give --force",
				 request->place.problem.text);
	if (user != NULL)
		return error_set(error, -EBUSY,
				 "'%s' is in use by %s; detach that client, or give --force",
				 export_name(export), user);
	return 0;
}

static int locate_work(struct blocking_call *call, struct error *error)
{
	struct admin_request *request = request_of(admin_op_of(call));

	source_locate(export_backend(request->export), &request->place);
	return 0;
}

static void locate_done(struct blocking_call *call, int result, const struct error *error)
{
	struct admin_request *request = request_of(admin_op_of(call));
	struct admin_op *op = &request->op;
	struct export *export = request->export;

	op->result = check_removal(request, &op->error);
	if (op->result < 0) {
		release_and_end(request);
		return;
	}
	if (request->place.kind == BACKEND_MOVED)
		admin_op_note(op, "%s: %s", export_name(export), request->place.problem.text);
	log_info("%s: removing the export", export_name(export));
	export_release(export);
	export_retire(export, on_removed, op);
}

/* The source may have been deleted since the last look, and then this is its only copy. */
static int start_remove(struct admin_request *request, json_object *message)
{
	request->is_forced = report_flag(message, "force");
	export_hold(request->export);
	blocking_call_start(&request->op.blocking, request->op.daemon->service.main_loop,
			    locate_work, locate_done);
	return 0;
}

static struct absent_export *find_absent(struct daemon *daemon, json_object *message)
{
	return export_table_find_absent(&daemon->server.exports, report_text(message, "name").text);
}

static int remove_absent(struct admin_request *request, json_object *message)
{
	struct absent_export *absent = find_absent(request->op.daemon, message);

	log_info("%s: removing the export", absent->settings.name);
	absent_drop(absent);
	request_end(&request->op);
	return 0;
}

/* resize */

static int resize_work(struct blocking_call *call, struct error *error)
{
	struct admin_request *request = request_of(admin_op_of(call));
	struct backend *backend = export_backend(request->export);

	if (request->size == 0) {
		backend->ops->check_size(backend);
		request->size = atomic_load(&backend->size);
	}
	return backend->ops->grow(backend, request->size, error);
}

static void resize_done(struct blocking_call *call, int result, const struct error *error)
{
	admin_op_take_result(admin_op_of(call), result, error);
	release_and_end(request_of(admin_op_of(call)));
}

static int start_resize(struct admin_request *request, json_object *message)
{
	struct admin_op *op = &request->op;
	const struct export *export = request->export;

	request->size = min_u64(report_number(message, "size"), INT64_MAX);
	/* A backend that is itself read-only says so, once it has looked at its source. */
	if (export_info(export)->is_read_only && !export_backend(export)->is_read_only &&
	    request->size > atomic_load(&export_backend(export)->size))
		return error_set(&op->error, -EROFS,
				 "'%s' is read-only; turn that off and reload, or grow its source "
				 "and give no size",
				 export_name(export));
	export_hold(request->export);
	blocking_call_start(&op->blocking, op->daemon->service.main_loop, resize_work, resize_done);
	return 0;
}

/* set */

static int start_set(struct admin_request *request, json_object *message)
{
	struct error *error = &request->op.error;
	const struct export_info *info = export_info(request->export);
	struct export_settings *settings = &request->settings;
	const struct option_group groups[] = {{export_options, settings}, {0}};

	settings->writers = info->writers;
	settings->limits = info->limits;

	int err = read_options(message, settings, error);

	/* The first release's command sends only this. */
	if (err == 0 && report_has(message, "writers"))
		err = options_apply(groups, "writers", report_text(message, "writers").text, error);
	if (err == 0)
		err = export_check_limits(info->data_path, &settings->limits, error);
	if (err == 0 && settings->writers != info->writers)
		err = export_set_writers(request->export, settings->writers, error);
	if (err == 0)
		err = export_set_limits(request->export, &settings->limits, error);
	if (err == 0)
		request_end(&request->op);
	return err;
}

/* evict */

/* The answer means that the client's last write has landed, and that a restart will remember. */
static void check_eviction(struct timer *timer)
{
	struct admin_request *request = container_of(timer, struct admin_request, timer);
	struct export *export = request->export;
	const char *save_failure = export_status(export).save_failure;

	if (export_is_evicting(export, &request->session)) {
		timer_start(timer, request->op.daemon->service.main_loop, EVICTION_CHECK_INTERVAL);
		return;
	}
	if (save_failure[0] != '\0')
		request->op.result = error_set(
			&request->op.error, -EIO,
			"the client is evicted, but only until a restart: %s", save_failure);
	release_and_end(request);
}

static int start_evict(struct admin_request *request, json_object *message)
{
	if (!state_json_get_id(message, "session", &request->session) ||
	    !export_evict(request->export, &request->session))
		return error_set(&request->op.error, -ENOENT,
				 "'%s' has no such session; see 'status'",
				 export_name(request->export));
	log_info("%s: evicting session %.8s", export_name(request->export),
		 id_text(&request->session).text);
	export_hold(request->export);
	request->timer.expired = check_eviction;
	check_eviction(&request->timer);
	return 0;
}

static void handle_add(void *daemon, struct control_call *call, json_object *message)
{
	request_run(daemon, call, message, false, start_add);
}

static void handle_remove(void *daemon, struct control_call *call, json_object *message)
{
	bool is_absent = find_absent(daemon, message) != NULL;

	request_run(daemon, call, message, !is_absent, is_absent ? remove_absent : start_remove);
}

static void handle_resize(void *daemon, struct control_call *call, json_object *message)
{
	request_run(daemon, call, message, true, start_resize);
}

static void handle_set(void *daemon, struct control_call *call, json_object *message)
{
	request_run(daemon, call, message, true, start_set);
}

static void handle_evict(void *daemon, struct control_call *call, json_object *message)
{
	request_run(daemon, call, message, true, start_evict);
}

static void handle_reload(void *daemon, struct control_call *call, json_object *message)
{
	daemon_reload(daemon, call);
}

static void handle_status(void *daemon, struct control_call *call, json_object *message)
{
	control_answer_status(call, daemon_report(daemon));
}

const struct control_handler daemon_handlers[] = {
	{"status", handle_status}, {"add", handle_add},
	{"remove", handle_remove}, {"resize", handle_resize},
	{"set", handle_set},       {"evict", handle_evict},
	{"reload", handle_reload}, {0},
};
