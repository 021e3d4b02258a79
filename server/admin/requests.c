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
	struct export_place place;       /* remove */
	struct id session;               /* evict */
	struct timer timer;
};

static struct admin_request *admin_request_of(struct admin_op *op)
{
	return container_of(op, struct admin_request, op);
}

static void admin_request_end(struct admin_op *op)
{
	admin_op_end(op);
	free(admin_request_of(op));
}

static int find_export(struct daemon *daemon, json_object *request, struct export **found,
		       struct error *error)
{
	char names[384] = "";
	const char *name;
	int err = control_argument(request, "name", &name, error);

	if (err < 0)
		return err;
	*found = server_find_export(&daemon->server, name);
	if (*found != NULL && (*found)->state != EXPORT_SERVING)
		return error_set(error, -EAGAIN, "export '%s' is being removed; see 'status'",
				 name);
	if (*found != NULL)
		return 0;
	if (server_find_absent(&daemon->server, name) != NULL)
		return error_set(error, -EAGAIN, "export '%s' is not served yet; see 'status'",
				 name);
	list_for_each(export, &daemon->server.exports, struct export, node)
		text_append(names, sizeof(names), "%s%s", names[0] != '\0' ? ", " : "",
			    export->name);
	return error_set(error, -ENOENT, "there is no export '%.255s'; %s%s", name,
			 names[0] != '\0' ? "choose from: " : "add one first", names);
}

/* `start` fails, or else sees to it that the request ends. */
static void admin_request_run(struct daemon *daemon, struct control_call *call,
			      json_object *request, bool needs_export,
			      int (*start)(struct admin_request *admin_request,
					   json_object *request))
{
	struct admin_request *admin_request = allocate(sizeof(*admin_request));
	struct error *error = &admin_request->op.error;
	int err = daemon_check_serving(daemon, error);

	admin_op_begin(&admin_request->op, daemon, call);
	if (err == 0 && needs_export)
		err = find_export(daemon, request, &admin_request->export, error);
	if (err == 0)
		err = start(admin_request, request);
	if (err < 0) {
		admin_request->op.result = err;
		admin_request_end(&admin_request->op);
	}
}

/* An export that is held stays open, even if it is retired meanwhile. */
static void release_and_end(struct admin_request *admin_request)
{
	admin_request->export->hold_count--;
	export_review(admin_request->export);
	admin_request_end(&admin_request->op);
}

/* add */

static int read_export_settings(json_object *request, struct export_settings *settings,
				struct error *error)
{
	const struct option_group groups[] = {{export_options, settings}, {0}};
	const char *name, *value;

	export_settings_init(settings);
	if (control_argument(request, "name", &settings->name, error) < 0 ||
	    control_argument(request, "source", &settings->backend.source, error) < 0)
		return -EINVAL;
	report_for_each(option, request, "options")
		if (control_argument(option.part, "name", &name, error) < 0 ||
		    control_argument(option.part, "value", &value, error) < 0 ||
		    options_apply(groups, name, value, error) < 0)
			return -EINVAL;
	return export_name_check(settings->name, error);
}

static void finish_add(struct admin_op *op)
{
	if (op->result == 0)
		admin_op_start_arrivals(op);
	admin_request_end(op);
}

static int start_add(struct admin_request *admin_request, json_object *request)
{
	struct admin_op *op = &admin_request->op;
	int err = read_export_settings(request, &admin_request->settings, &op->error);

	admin_request->settings.origin = EXPORT_ADDED;
	if (err == 0)
		err = access_check_rules(&admin_request->settings.access, op->daemon->keyring,
					 &op->error);
	if (err == 0)
		err = admin_op_plan_arrival(op, &admin_request->settings);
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
	} else if (admin_request_of(op)->place.kind == BACKEND_DELETED) {
		op->result = error_set(&op->error, -ENOENT,
				       "removed, but its source had been deleted, so its data is "
				       "gone; use a copy");
	}
	admin_request_end(op);
}

static int check_removal(const struct admin_request *admin_request, struct error *error)
{
	const struct export *export = admin_request->export;
	const char *user = export_any_user(export);

	if (export->state != EXPORT_SERVING)
		return error_set(error, -EAGAIN, "export '%s' is being removed; see 'status'",
				 export->name);
	if (admin_request->is_forced)
		return 0;
	if (admin_request->place.kind == BACKEND_DELETED)
		return error_set(error, -EBUSY, "%s, and give --force",
				 admin_request->place.trouble.text);
	if (user != NULL)
		return error_set(error, -EBUSY,
				 "'%s' is in use by %s; detach that client, or give --force",
				 export->name, user);
	return 0;
}

static void locate_work(struct job *job)
{
	struct admin_request *admin_request = container_of(job, struct admin_request, op.job);

	export_locate(admin_request->export, &admin_request->place);
}

static void locate_done(struct job *job)
{
	struct admin_request *admin_request = container_of(job, struct admin_request, op.job);
	struct admin_op *op = &admin_request->op;
	struct export *export = admin_request->export;

	op->result = check_removal(admin_request, &op->error);
	if (op->result < 0) {
		release_and_end(admin_request);
		return;
	}
	if (admin_request->place.kind == BACKEND_MOVED)
		admin_op_note(op, "%s: %s", export->name, admin_request->place.trouble.text);
	log_info("%s: removing the export", export->name);
	export->hold_count--;
	export_retire(export, on_removed, op);
}

/* The source may have been deleted since the last look, and then this is its only copy. */
static int start_remove(struct admin_request *admin_request, json_object *request)
{
	admin_request->is_forced = report_flag(request, "force");
	admin_request->export->hold_count++;
	admin_request->op.job = (struct job){.work = locate_work, .done = locate_done};
	loop_offload(admin_request->op.daemon->service.main_loop, &admin_request->op.job);
	return 0;
}

static struct absent_export *find_absent(struct daemon *daemon, json_object *request)
{
	return server_find_absent(&daemon->server, report_text(request, "name").text);
}

static int remove_absent(struct admin_request *admin_request, json_object *request)
{
	struct absent_export *absent = find_absent(admin_request->op.daemon, request);

	log_info("%s: removing the export", absent->settings.name);
	absent_drop(absent);
	admin_request_end(&admin_request->op);
	return 0;
}

/* resize */

static void resize_work(struct job *job)
{
	struct admin_request *admin_request = container_of(job, struct admin_request, op.job);
	struct backend *backend = admin_request->export->backend;

	if (admin_request->size == 0) {
		backend->ops->check_size(backend);
		admin_request->size = atomic_load(&backend->size);
	}
	admin_request->op.result =
		backend->ops->grow(backend, admin_request->size, &admin_request->op.error);
}

static void resize_done(struct job *job)
{
	release_and_end(container_of(job, struct admin_request, op.job));
}

static int start_resize(struct admin_request *admin_request, json_object *request)
{
	struct admin_op *op = &admin_request->op;
	const struct export *export = admin_request->export;

	admin_request->size = min_u64(report_number(request, "size"), INT64_MAX);
	/* A backend that is itself read-only says so, once it has looked at its source. */
	if (export->is_read_only && !export->backend->is_read_only &&
	    admin_request->size > atomic_load(&export->backend->size))
		return error_set(&op->error, -EROFS,
				 "'%s' is read-only; turn that off and reload, or grow its source "
				 "and give no size",
				 export->name);
	admin_request->export->hold_count++;
	op->job = (struct job){.work = resize_work, .done = resize_done};
	loop_offload(op->daemon->service.main_loop, &op->job);
	return 0;
}

/* set */

static int start_set(struct admin_request *admin_request, json_object *request)
{
	struct error *error = &admin_request->op.error;
	uint64_t writers = 0;
	int err =
		number_parse(report_text(request, "writers").text, 1, WRITERS_MAX, &writers, error);

	if (err == 0)
		err = export_set_writers(admin_request->export, (unsigned)writers, error);
	if (err == 0)
		admin_request_end(&admin_request->op);
	return err;
}

/* evict */

/* The answer means that the client's last write has landed, and that a restart will remember. */
static void check_eviction(struct timer *timer)
{
	struct admin_request *admin_request = container_of(timer, struct admin_request, timer);
	struct export *export = admin_request->export;

	if (export_has_session(export, &admin_request->session) || export->save.is_running) {
		timer_start(timer, export->server->world.main_loop, EVICTION_CHECK_INTERVAL);
		return;
	}
	if (export->saved_version != export->version)
		admin_request->op.result =
			error_set(&admin_request->op.error, -EIO,
				  "the client is evicted, but only until a restart: %s",
				  export->state_trouble.text);
	release_and_end(admin_request);
}

static int start_evict(struct admin_request *admin_request, json_object *request)
{
	if (!state_json_get_id(request, "session", &admin_request->session) ||
	    !export_evict(admin_request->export, &admin_request->session))
		return error_set(&admin_request->op.error, -ENOENT,
				 "'%s' has no such session; see 'status'",
				 admin_request->export->name);
	log_info("%s: evicting session %.8s", admin_request->export->name,
		 id_text(&admin_request->session).text);
	admin_request->export->hold_count++;
	admin_request->timer.expired = check_eviction;
	check_eviction(&admin_request->timer);
	return 0;
}

static void handle_add(void *daemon, struct control_call *call, json_object *request)
{
	admin_request_run(daemon, call, request, false, start_add);
}

static void handle_remove(void *daemon, struct control_call *call, json_object *request)
{
	bool is_absent = find_absent(daemon, request) != NULL;

	admin_request_run(daemon, call, request, !is_absent,
			  is_absent ? remove_absent : start_remove);
}

static void handle_resize(void *daemon, struct control_call *call, json_object *request)
{
	admin_request_run(daemon, call, request, true, start_resize);
}

static void handle_set(void *daemon, struct control_call *call, json_object *request)
{
	admin_request_run(daemon, call, request, true, start_set);
}

static void handle_evict(void *daemon, struct control_call *call, json_object *request)
{
	admin_request_run(daemon, call, request, true, start_evict);
}

static void handle_reload(void *daemon, struct control_call *call, json_object *request)
{
	daemon_reload(daemon, call);
}

static void handle_status(void *daemon, struct control_call *call, json_object *request)
{
	control_answer_status(call, daemon_report(daemon));
}

const struct control_handler daemon_handlers[] = {
	{"status", handle_status}, {"add", handle_add},
	{"remove", handle_remove}, {"resize", handle_resize},
	{"set", handle_set},       {"evict", handle_evict},
	{"reload", handle_reload}, {0},
};
