/* Requests that add, remove and change exports. */
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/status/report.h"
#include "server/admin/absent.h"
#include "server/admin/admin.h"
#include "server/admin/change.h"

#define EVICTION_CHECK_INTERVAL (10 * MILLISECOND)

/* One request's work. */
struct errand {
	struct change change;
	struct export *export;
	struct export_settings settings; /* add: its text is the request's */
	uint64_t size;                   /* resize: 0 for the source's own */
	bool is_forced;                  /* remove */
	struct export_place place;       /* remove */
	struct id session;               /* evict */
	struct timer timer;
};

static struct errand *errand_of(struct change *change)
{
	return container_of(change, struct errand, change);
}

static void errand_end(struct change *change)
{
	change_end(change);
	free(errand_of(change));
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

/* `start` fails, or else sees to it that the errand ends. */
static void errand_run(struct daemon *daemon, struct control_call *call, json_object *request,
		       bool needs_export, int (*start)(struct errand *errand, json_object *request))
{
	struct errand *errand = allocate(sizeof(*errand));
	struct error *error = &errand->change.error;
	int err = daemon_check_serving(daemon, error);

	change_begin(&errand->change, daemon, call);
	if (err == 0 && needs_export)
		err = find_export(daemon, request, &errand->export, error);
	if (err == 0)
		err = start(errand, request);
	if (err < 0) {
		errand->change.result = err;
		errand_end(&errand->change);
	}
}

/* An export that is held stays open, even if it is retired meanwhile. */
static void release_and_end(struct errand *errand)
{
	errand->export->hold_count--;
	export_review(errand->export);
	errand_end(&errand->change);
}

/* add */

static int read_export_settings(json_object *request, struct export_settings *settings,
				struct error *error)
{
	const struct option_group groups[] = {{export_options, settings}, {0}};
	const char *name, *value;

	export_settings_init(settings);
	if (control_argument(request, "name", &settings->name, error) < 0 ||
	    control_argument(request, "source", &settings->store.source, error) < 0)
		return -EINVAL;
	report_for_each(option, request, "options")
		if (control_argument(option.part, "name", &name, error) < 0 ||
		    control_argument(option.part, "value", &value, error) < 0 ||
		    options_apply(groups, name, value, error) < 0)
			return -EINVAL;
	return export_name_check(settings->name, error);
}

static void finish_add(struct change *change)
{
	if (change->result == 0)
		change_start_arrivals(change);
	errand_end(change);
}

static int start_add(struct errand *errand, json_object *request)
{
	struct change *change = &errand->change;
	int err = read_export_settings(request, &errand->settings, &change->error);

	errand->settings.origin = EXPORT_ADDED;
	if (err == 0)
		err = access_check_rules(&errand->settings.access, change->daemon->keyring,
					 &change->error);
	if (err == 0)
		err = change_plan_arrival(change, &errand->settings);
	if (err == 0)
		change_open_arrivals(change, finish_add);
	return err;
}

/* remove */

static void on_removed(void *context, int result, const struct error *error)
{
	struct change *change = context;

	if (result < 0) {
		change->error = *error;
		change->result = error_prefix(&change->error, result, "removed, but not cleanly");
		log_error("%s", change->error.text);
	} else if (errand_of(change)->place.kind == STORE_DELETED) {
		change->result =
			error_set(&change->error, -ENOENT,
				  "removed, but its source had been deleted, so its data is "
				  "gone; use a copy");
	}
	errand_end(change);
}

static int check_removal(const struct errand *errand, struct error *error)
{
	const struct export *export = errand->export;
	const char *user = export_any_user(export);

	if (export->state != EXPORT_SERVING)
		return error_set(error, -EAGAIN, "export '%s' is being removed; see 'status'",
				 export->name);
	if (errand->is_forced)
		return 0;
	if (errand->place.kind == STORE_DELETED)
		return error_set(error, -EBUSY, "%s, and give --force", errand->place.trouble.text);
	if (user != NULL)
		return error_set(error, -EBUSY,
				 "'%s' is in use by %s; detach that client, or give --force",
				 export->name, user);
	return 0;
}

static void locate_work(struct job *job)
{
	struct errand *errand = container_of(job, struct errand, change.job);

	export_locate(errand->export, &errand->place);
}

static void locate_done(struct job *job)
{
	struct errand *errand = container_of(job, struct errand, change.job);
	struct change *change = &errand->change;
	struct export *export = errand->export;

	change->result = check_removal(errand, &change->error);
	if (change->result < 0) {
		release_and_end(errand);
		return;
	}
	if (errand->place.kind == STORE_MOVED)
		change_note(change, "%s: %s", export->name, errand->place.trouble.text);
	log_info("%s: removing the export", export->name);
	export->hold_count--;
	export_retire(export, on_removed, change);
}

/* The source may have been deleted since the last look, and then this is its only copy. */
static int start_remove(struct errand *errand, json_object *request)
{
	errand->is_forced = report_flag(request, "force");
	errand->export->hold_count++;
	errand->change.job = (struct job){.work = locate_work, .done = locate_done};
	loop_offload(errand->change.daemon->service.main_loop, &errand->change.job);
	return 0;
}

static struct absent_export *find_absent(struct daemon *daemon, json_object *request)
{
	return server_find_absent(&daemon->server, report_text(request, "name").text);
}

static int remove_absent(struct errand *errand, json_object *request)
{
	struct absent_export *absent = find_absent(errand->change.daemon, request);

	log_info("%s: removing the export", absent->settings.name);
	absent_drop(absent);
	errand_end(&errand->change);
	return 0;
}

/* resize */

static void resize_work(struct job *job)
{
	struct errand *errand = container_of(job, struct errand, change.job);
	struct store *store = errand->export->store;

	if (errand->size == 0) {
		store->ops->check_size(store);
		errand->size = atomic_load(&store->size);
	}
	errand->change.result = store->ops->grow(store, errand->size, &errand->change.error);
}

static void resize_done(struct job *job)
{
	release_and_end(container_of(job, struct errand, change.job));
}

static int start_resize(struct errand *errand, json_object *request)
{
	struct change *change = &errand->change;
	const struct export *export = errand->export;

	errand->size = min_u64(report_number(request, "size"), INT64_MAX);
	/* A store that is itself read-only says so, once it has looked at its source. */
	if (export->is_read_only && !export->store->is_read_only &&
	    errand->size > atomic_load(&export->store->size))
		return error_set(&change->error, -EROFS,
				 "'%s' is read-only; turn that off and reload, or grow its source "
				 "and give no size",
				 export->name);
	errand->export->hold_count++;
	change->job = (struct job){.work = resize_work, .done = resize_done};
	loop_offload(change->daemon->service.main_loop, &change->job);
	return 0;
}

/* set */

static int start_set(struct errand *errand, json_object *request)
{
	struct error *error = &errand->change.error;
	uint64_t writers = 0;
	int err =
		number_parse(report_text(request, "writers").text, 1, WRITERS_MAX, &writers, error);

	if (err == 0)
		err = export_set_writers(errand->export, (unsigned)writers, error);
	if (err == 0)
		errand_end(&errand->change);
	return err;
}

/* evict */

/* The answer means that the client's last write has landed, and that a restart will remember. */
static void check_eviction(struct timer *timer)
{
	struct errand *errand = container_of(timer, struct errand, timer);
	struct export *export = errand->export;

	if (export_has_session(export, &errand->session) || export->save.is_running) {
		timer_start(timer, export->server->world.main_loop, EVICTION_CHECK_INTERVAL);
		return;
	}
	if (export->saved_version != export->version)
		errand->change.result =
			error_set(&errand->change.error, -EIO,
				  "the client is evicted, but only until a restart: %s",
				  export->state_trouble.text);
	release_and_end(errand);
}

static int start_evict(struct errand *errand, json_object *request)
{
	if (!state_json_get_id(request, "session", &errand->session) ||
	    !export_evict(errand->export, &errand->session))
		return error_set(&errand->change.error, -ENOENT,
				 "'%s' has no such session; see 'status'", errand->export->name);
	log_info("%s: evicting session %.8s", errand->export->name, id_text(&errand->session).text);
	errand->export->hold_count++;
	errand->timer.expired = check_eviction;
	check_eviction(&errand->timer);
	return 0;
}

static void handle_add(void *daemon, struct control_call *call, json_object *request)
{
	errand_run(daemon, call, request, false, start_add);
}

static void handle_remove(void *daemon, struct control_call *call, json_object *request)
{
	bool is_absent = find_absent(daemon, request) != NULL;

	errand_run(daemon, call, request, !is_absent, is_absent ? remove_absent : start_remove);
}

static void handle_resize(void *daemon, struct control_call *call, json_object *request)
{
	errand_run(daemon, call, request, true, start_resize);
}

static void handle_set(void *daemon, struct control_call *call, json_object *request)
{
	errand_run(daemon, call, request, true, start_set);
}

static void handle_evict(void *daemon, struct control_call *call, json_object *request)
{
	errand_run(daemon, call, request, true, start_evict);
}

static void handle_reload(void *daemon, struct control_call *call, json_object *request)
{
	daemon_reload(daemon, call);
}

static void handle_status(void *daemon, struct control_call *call, json_object *request)
{
	control_answer(call, daemon_report(daemon));
}

const struct control_handler daemon_handlers[] = {
	{"status", handle_status}, {"add", handle_add},
	{"remove", handle_remove}, {"resize", handle_resize},
	{"set", handle_set},       {"evict", handle_evict},
	{"reload", handle_reload}, {0},
};
