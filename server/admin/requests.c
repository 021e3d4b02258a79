/* Requests that add, remove and change exports. */
#include <string.h>

#include "common/base/log.h"
#include "common/report.h"
#include "server/admin/absent.h"
#include "server/admin/admin.h"
#include "server/admin/request.h"

#define EVICTION_CHECK_INTERVAL (10 * MILLISECOND)

static void release_and_end(struct admin_request *request)
{
	export_release(request->export);
	request_end(&request->op);
}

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

/* add */

static int read_export_settings(struct admin_request *request, struct error *error)
{
	struct export_settings *settings = &request->settings;

	export_settings_init(settings);
	settings->name = request->name;
	settings->origin = EXPORT_ADDED;
	if (control_argument(request->message, "source", &settings->backend.source, error) < 0 ||
	    read_options(request->message, settings, error) < 0)
		return -EINVAL;
	return export_name_check(settings->name, error);
}

static bool has_live_settings(const struct export_info *info,
			      const struct export_settings *settings)
{
	return info->writers == settings->writers &&
	       access_rules_equal(&info->access, &settings->access) &&
	       rate_limits_equal(&info->limits, &settings->limits);
}

/* Whether the same `add` could have made it. It may have grown since. */
static bool is_as_asked(const struct export *export, const struct export_settings *settings)
{
	const struct export_info *info = export_info(export);
	const struct backend_settings *asked = &settings->backend;

	return export_is_serving(export) && !texts_differ(info->source, asked->source) &&
	       !texts_differ(info->given_id, asked->id) && info->data_path == asked->data_path &&
	       info->cache == asked->cache && info->is_read_only == asked->is_read_only &&
	       asked->size <= atomic_load(&export_backend(export)->size) &&
	       has_live_settings(info, settings);
}

static void note_added(struct admin_request *request, const struct export *export, bool is_new)
{
	request_note_done(request, is_new);
	state_json_put_id(request->op.answer, "id", &export_backend(export)->id);
	state_json_put_number(request->op.answer, "size_bytes",
			      atomic_load(&export_backend(export)->size));
}

static void finish_add(struct admin_op *op)
{
	struct admin_request *request = request_of(op);

	if (op->result == 0) {
		admin_op_start_arrivals(op);
		note_added(request, export_table_find(&op->daemon->server.exports, request->name),
			   true);
	}
	request_end(op);
}

/* A repeated `add` must not vouch for an export that has failed, or whose source has gone. */
static int confirm_add(struct admin_request *request, const struct export *export)
{
	const struct source_place *place = export_status(export).place;
	int err = export_check_intact(export, &request->op.error);

	if (err == 0 && place->kind != BACKEND_IN_PLACE)
		err = error_set(&request->op.error, -ENOENT, "%s", place->problem.text);
	if (err < 0)
		return error_prefix(&request->op.error, err, "'%s' exists already", request->name);
	note_added(request, export, false);
	request_end(&request->op);
	return 0;
}

static int start_add(struct admin_request *request)
{
	struct admin_op *op = &request->op;
	const struct export *present =
		export_table_find(&op->daemon->server.exports, request->name);
	int err = read_export_settings(request, &op->error);

	if (err == 0 && present != NULL && is_as_asked(present, &request->settings))
		return confirm_add(request, present);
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
	if (report_flag(request->message, "force"))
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
	request_note_done(request, true);
	export_release(export);
	export_retire(export, on_removed, op);
}

static int start_remove(struct admin_request *request)
{
	struct daemon *daemon = request->op.daemon;
	struct absent_export *absent =
		export_table_find_absent(&daemon->server.exports, request->name);
	bool is_only_in_drop_in = request->drop_in.existed &&
				  export_table_find(&daemon->server.exports, request->name) == NULL;

	if (absent != NULL || is_only_in_drop_in) {
		log_info("%s: removing the export", request->name);
		if (absent != NULL)
			absent_drop(absent);
		request_note_done(request, true);
		request_end(&request->op);
		return 0;
	}

	int err = request_find_export(request);

	if (err < 0)
		return err;
	/* The source may have been deleted since the last check, and then this is its only copy. */
	export_hold(request->export);
	blocking_call_start(&request->op.blocking, daemon->service.main_loop, locate_work,
			    locate_done);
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

static int start_resize(struct admin_request *request)
{
	struct admin_op *op = &request->op;
	int err = request_find_export(request);
	const struct export *export = request->export;

	if (err < 0)
		return err;
	request->size = min_u64(report_number(request->message, "size"), INT64_MAX);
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

/* Starts from the export's present settings. Any --allow replaces all its rules. */
static int read_changes(struct admin_request *request, struct error *error)
{
	const struct export_info *info = export_info(request->export);
	struct export_settings *settings = &request->settings;

	if (!report_has(request->message, "options"))
		return error_set(error, -EINVAL,
				 "this 'set' is from release 0.1.0; use the rdma-nbd-server of the "
				 "running server's release");
	settings->writers = info->writers;
	settings->limits = info->limits;

	int err = read_options(request->message, settings, error);

	if (err == 0)
		err = access_check_rules(&settings->access, request->op.daemon->keyring, error);
	if (settings->access.count == 0 && !report_flag(request->message, "allow_all"))
		settings->access = info->access;
	return err < 0 ? err : export_check_limits(info->data_path, &settings->limits, error);
}

static int start_set(struct admin_request *request)
{
	const struct export_settings *settings = &request->settings;
	struct daemon *daemon = request->op.daemon;
	struct error *error = &request->op.error;
	int err = request_find_export(request);

	if (err == 0)
		err = read_changes(request, error);
	if (err < 0)
		return err;

	struct export *export = request->export;
	bool has_changed = !has_live_settings(export_info(export), settings);

	/* This goes first, since it alone can still fail. */
	if (settings->writers != export_info(export)->writers)
		err = export_set_writers(export, settings->writers, error);
	if (err == 0)
		err = export_set_limits(export, &settings->limits, error);
	if (err < 0)
		return err;
	export_set_access(export, &settings->access);
	server_recheck_clients(&daemon->server, daemon->keyring);
	request_note_done(request, has_changed);
	request_end(&request->op);
	return 0;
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

static int start_evict(struct admin_request *request)
{
	int err = request_find_export(request);

	if (err < 0)
		return err;
	if (!state_json_get_id(request->message, "session", &request->session) ||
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
	static const struct request_type type = {start_add, true, DROP_IN_REPLACE};

	request_run(daemon, call, message, &type);
}

static void handle_remove(void *daemon, struct control_call *call, json_object *message)
{
	static const struct request_type type = {start_remove, true, DROP_IN_REMOVE};

	request_run(daemon, call, message, &type);
}

static void handle_resize(void *daemon, struct control_call *call, json_object *message)
{
	static const struct request_type type = {.start = start_resize};

	request_run(daemon, call, message, &type);
}

static void handle_set(void *daemon, struct control_call *call, json_object *message)
{
	static const struct request_type type = {start_set, true, DROP_IN_UPDATE};

	request_run(daemon, call, message, &type);
}

static void handle_evict(void *daemon, struct control_call *call, json_object *message)
{
	static const struct request_type type = {.start = start_evict};

	request_run(daemon, call, message, &type);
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
