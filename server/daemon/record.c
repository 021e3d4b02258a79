#include "server/daemon/record.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/json/report.h"

#define RETRY_INTERVAL SECOND
/* For a source that is there but broken, where a try may allocate memory or write warnings. */
#define SLOW_RETRY_INTERVAL (5 * SECOND)

static const unsigned next_states[RECORD_STATE_COUNT] = {
	[RECORD_CLOSED] = BIT(RECORD_OPENING),
	[RECORD_OPENING] = BIT(RECORD_OPEN) | BIT(RECORD_UNAVAILABLE),
	[RECORD_UNAVAILABLE] = BIT(RECORD_OPENING) | BIT(RECORD_CLOSED),
	[RECORD_OPEN] = BIT(RECORD_SERVING) | BIT(RECORD_CLOSING),
	[RECORD_SERVING] = BIT(RECORD_MOVING) | BIT(RECORD_CLOSING),
	[RECORD_MOVING] = BIT(RECORD_SERVING),
	[RECORD_CLOSING] = BIT(RECORD_CLOSED) | BIT(RECORD_UNAVAILABLE),
};

static struct server_env *env_of(const struct record *record)
{
	return &record->manager->server->env;
}

static struct loop *loop_of(const struct record *record)
{
	return env_of(record)->world.main_loop;
}

void record_review(struct record *record)
{
	loop_defer(loop_of(record), &record->review);
	loop_defer(loop_of(record), &record->manager->review);
}

static void enter(struct record *record, enum record_state state)
{
	assert(next_states[record->state] & BIT(state));
	if (!record->has_failed)
		record->since = loop_now(loop_of(record));
	record->state = state;
	timer_stop(&record->retry);
	record_review(record);
}

/* Ids. */

static struct id id_of_settings(const struct export_settings *settings)
{
	return settings->id[0] != '\0' ? export_id_of_text(settings->id) : (struct id){0};
}

static bool is_shareable(const struct export_settings *settings)
{
	return settings->is_read_only && settings->id[0] == '\0';
}

static bool is_present(const struct record *record)
{
	return record->goal != GOAL_GONE || record->state != RECORD_CLOSED;
}

/* Only read-only exports of one source, which have its own id, may share one. */
static int check_id(const struct manager *manager, const struct export_settings *settings,
		    const struct id *id, struct error *error)
{
	if (!id_is_set(id))
		return 0;
	record_for_each(other, manager) {
		const struct export_settings *others = record_settings(other);
		struct id given = id_of_settings(others); /* in memory, it is not the real one */

		if (is_present(other) && (id_equal(&other->id, id) || id_equal(&given, id)) &&
		    strcmp(others->name, settings->name) != 0 &&
		    !(is_shareable(settings) && is_shareable(others)))
			return error_set(
				error, -EEXIST,
				"export '%s' has the same id; remove it, or choose another "
				"--id",
				others->name);
	}
	return 0;
}

int record_check_new(const struct manager *manager, const struct export_settings *settings,
		     struct error *error)
{
	struct id id = id_of_settings(settings);
	unsigned count = 0;

	record_for_each(other, manager)
		count += other->goal != GOAL_GONE;
	if (count >= DAEMON_EXPORTS_MAX)
		return error_set(error, -E2BIG, "the server has %u exports; run a second one",
				 count);

	int err = daemon_settings_check_export(manager->settings, settings, error);

	return err < 0 ? err : check_id(manager, settings, &id, error);
}

/* Opening. */

void record_log_unavailable(const struct record *record)
{
	log_error("%s: not served for now: %s", record->wanted.name, record->problem.text);
}

static void on_retry_due(struct timer *timer)
{
	record_retry(container_of(timer, struct record, retry));
}

static void become_unavailable(struct record *record, int code, const struct error *error)
{
	bool is_news = !record->has_failed || record->result != code;
	bool is_cheap = code == -ENOENT || code == -EBUSY || code == -EINPROGRESS;

	enter(record, RECORD_UNAVAILABLE);
	record->has_failed = true;
	record->result = code;
	record->problem = *error;
	if (is_news && record->goal == GOAL_SERVED && record->manager->is_ready &&
	    !record->is_outdated)
		record_log_unavailable(record);
	timer_start(&record->retry, loop_of(record),
		    is_cheap ? RETRY_INTERVAL : SLOW_RETRY_INTERVAL);
}

static void drop_opening(struct record *record)
{
	free(record->opening);
	record->opening = NULL;
}

static int open_work(struct blocking_call *call, struct error *error)
{
	return open_export(container_of(call, struct record, call)->opening, error);
}

static void close_export(struct record *record, enum export_end end);

static void open_done(struct blocking_call *call, int result, const struct error *error)
{
	struct record *record = container_of(call, struct record, call);

	if (result < 0) {
		drop_opening(record);
		become_unavailable(record, result, error);
		return;
	}
	record->export = record->opening->export;
	enter(record, RECORD_OPEN);

	const struct id *id = &export_backend(record->export)->id;

	record->result = check_id(record->manager, record_settings(record), id, &record->problem);
	if (record->result < 0)
		close_export(record, EXPORT_DISCARDED);
	else
		record->id = *id;
}

static void start_opening(struct record *record)
{
	const struct manager *manager = record->manager;
	struct opening *opening = record->opening = allocate(sizeof(*opening));

	opening->env = env_of(record);
	opening->settings = record->wanted;
	opening->uses_rdma = daemon_settings_use_rdma(manager->settings);
	opening->is_remembered = !record->is_added;
	opening->creates_once = !record->is_added && manager->origin->path != NULL;
	record->is_outdated = false;
	if (!record->has_failed)
		record->result = error_set(
			&record->problem, -EINPROGRESS,
			"%.300s is still being opened; if that lasts, check its disk or mount",
			record->wanted.source);
	enter(record, RECORD_OPENING);
	blocking_call_start(&record->call, loop_of(record), open_work, open_done);
}

void record_retry(struct record *record)
{
	if (record->state == RECORD_UNAVAILABLE && record->goal == GOAL_SERVED &&
	    !record->manager->is_stopping)
		start_opening(record);
}

static void start_serving(struct record *record)
{
	struct manager *manager = record->manager;
	const struct export_settings *opened = &record->opening->settings;

	if (record->opening->has_followed_move) {
		unsigned moved = ALL_OPTIONS & ~export_options_with(OPTION_CARRIED);

		log_info("%s: it has moved from %s to %s", opened->name, record->wanted.source,
			 opened->source);
		export_settings_copy(&record->wanted, opened, moved);
		record->temporary |= moved;
		record->is_forwarded = true;
	}
	drop_opening(record);
	record->has_failed = false;
	enter(record, RECORD_SERVING);
	export_start(record->export, &record->entry);
	export_apply_settings(record->export, &record->wanted);
	if (manager->is_ready && manager->ops->started != NULL)
		manager->ops->started(manager, record->export);
}

/* Closing. */

static int undo_work(struct blocking_call *call, struct error *error)
{
	open_undo(container_of(call, struct record, call)->opening);
	return 0;
}

static void undo_done(struct blocking_call *call, int result, const struct error *error)
{
	struct record *record = container_of(call, struct record, call);

	drop_opening(record);
	record->id = (struct id){0};
	if (record->result < 0)
		become_unavailable(record, record->result, &record->problem);
	else
		enter(record, RECORD_CLOSED);
}

static void on_discarded(void *context, int result, const struct error *error)
{
	struct record *record = context;

	blocking_call_start(&record->call, loop_of(record), undo_work, undo_done);
}

static void on_retired(void *context, int result, const struct error *error)
{
	struct record *record = context;

	drop_opening(record);
	record->id = (struct id){0};
	record->result = result;
	if (result < 0) {
		record->problem = *error;
		if (!record->manager->is_stopping)
			error_prefix(&record->problem, result, "removed, but not cleanly");
		else
			record->manager->stop_result = result;
		log_error("%s", record->problem.text);
	}
	enter(record, RECORD_CLOSED);
}

static void close_export(struct record *record, enum export_end end)
{
	struct export *export = record->export;

	if (end == EXPORT_REMOVED)
		log_info("%s: removing the export", record->wanted.name);
	record->export = NULL;
	enter(record, RECORD_CLOSING);
	export_retire(export, end, end == EXPORT_DISCARDED ? on_discarded : on_retired, record);
}

static void record_free(struct record *record)
{
	task_cancel(&record->review);
	list_remove(&record->node);
	server_env_release(env_of(record));
	free(record->kept);
	free(record);
}

/* Reconciling. */

/* Clients wait for an export that is to be served, and are told of no other. */
static void update_entry(struct record *record)
{
	bool is_wanted = record->goal == GOAL_SERVED && !record->manager->is_stopping;

	if (!is_wanted && record->entry.export == NULL)
		list_remove(&record->entry.node);
	else if (!list_is_linked(&record->entry.node))
		list_append(&record->manager->server->exports, &record->entry.node);
}

/* Takes one step from the record's state towards its goal. Each step brings it back here. */
static void reconcile(struct record *record)
{
	bool is_stopping = record->manager->is_stopping, is_gone = record->goal == GOAL_GONE;

	update_entry(record);
	switch (record->state) {
	case RECORD_CLOSED:
		if (!is_gone && !is_stopping)
			start_opening(record);
		break;
	case RECORD_UNAVAILABLE:
		if (is_gone || is_stopping)
			enter(record, RECORD_CLOSED);
		else if (record->is_outdated)
			start_opening(record);
		break;
	case RECORD_OPEN:
		if (is_gone || record->is_outdated)
			close_export(record, EXPORT_DISCARDED);
		else if (record->goal == GOAL_SERVED && is_stopping)
			close_export(record, EXPORT_STOPPED);
		else if (record->goal == GOAL_SERVED)
			start_serving(record);
		break;
	case RECORD_SERVING:
		if (record->move != NULL)
			enter(record, RECORD_MOVING);
		else if (record->goal != GOAL_SERVED || is_stopping)
			close_export(record, is_stopping ? EXPORT_STOPPED : EXPORT_REMOVED);
		break;
	case RECORD_MOVING:
		if (record->move == NULL)
			enter(record, RECORD_SERVING);
		break;
	default:
		break;
	}
}

static void review(struct task *task)
{
	struct record *record = container_of(task, struct record, review);
	bool is_remembered =
		record->goal != GOAL_GONE || record->is_defined || record->kept != NULL;

	reconcile(record);
	if (record->state == RECORD_CLOSED && record->hold_count == 0 &&
	    (record->manager->is_stopping || !is_remembered))
		record_free(record);
}

/* Editing. */

void record_want(struct record *record, enum record_goal goal,
		 const struct export_settings *settings)
{
	bool has_started = record->entry.export != NULL;

	if (settings != NULL) {
		record->is_outdated |= (export_settings_differ(&record->wanted, settings) &
					~export_options_with(OPTION_LIVE)) != 0;
		record->wanted = *settings;
	}
	if (record->goal == GOAL_GONE && goal != GOAL_GONE) {
		record->has_failed = false;
		record->is_outdated = true;
	}
	record->goal = goal;
	if (record->export != NULL && has_started && goal == GOAL_SERVED)
		export_apply_settings(record->export, &record->wanted);
	reconcile(record);
	record_review(record);
}

void record_set_kept(struct record *record, const struct export_settings *settings)
{
	free(record->kept);
	record->kept = NULL;
	if (settings == NULL)
		return;
	record->kept = allocate(sizeof(*record->kept));
	*record->kept = *settings;
}

static int locate_work(struct blocking_call *call, struct error *error)
{
	struct record *record = container_of(call, struct record, locating);

	source_locate(export_backend(record->located), &record->place);
	return 0;
}

static void locate_done(struct blocking_call *call, int result, const struct error *error)
{
	struct record *record = container_of(call, struct record, locating);

	export_release(record->located);
	record_review(record);
}

void record_locate(struct record *record)
{
	if (record->locating.is_running)
		return;
	record->place.kind = BACKEND_IN_PLACE;
	if (record->entry.export == NULL || record->export == NULL)
		return;
	record->located = record->export;
	export_hold(record->located);
	blocking_call_start(&record->locating, loop_of(record), locate_work, locate_done);
}

/* Questions. */

const struct export_settings *record_settings(const struct record *record)
{
	const struct export *export =
		record->export != NULL ? record->export : record->entry.export;

	return export != NULL ? &export_info(export)->settings : &record->wanted;
}

json_object *record_report_move(const struct record *record)
{
	if (record->move == NULL)
		return NULL;

	json_object *report = json_object_new_object();

	report_put_text(report, "target", record->move->target);
	state_json_put_number(report, "copied_bytes", record->move->copied_bytes);
	state_json_put_number(report, "total_bytes", record->move->total_bytes);
	return report;
}

bool record_is_settled(const struct record *record)
{
	if (record->state == RECORD_CLOSED)
		return record->goal == GOAL_GONE || record->manager->is_stopping;
	return record->state != RECORD_OPENING && record->state != RECORD_CLOSING;
}

int record_check_kept(const struct record *record, struct error *error)
{
	const char *name = record->wanted.name;
	const char *advice = record->manager->origin->path != NULL
				     ? "repeat the command with --save"
				     : "start the server from a config file";
	unsigned undone = record->temporary;
	char names[256] = "";

	if (record->goal == GOAL_GONE && record->kept != NULL)
		return error_set(error, -EBUSY, "a restart would bring back '%s'; %s", name,
				 advice);
	if (record->goal != GOAL_SERVED)
		return 0;
	if (record->kept == NULL)
		return error_set(error, -EBUSY,
				 "a restart would drop '%s', which 'add' made; %s, or remove it",
				 name, advice);
	undone &= record->is_forwarded ? export_options_with(OPTION_CARRIED)
				       : ~export_option_named("size");
	if (undone != 0)
		undone &= export_settings_differ(&record->wanted, record->kept);
	export_options_for_each(spec, undone)
		text_append(names, sizeof(names), "%s%s", names[0] != '\0' ? ", " : "", spec->name);
	if (undone == 0)
		return 0;
	return error_set(error, -EBUSY, "a restart would undo the change of %s for '%s'; %s", names,
			 name, advice);
}

/* The list of records. */

struct record *record_find(const struct manager *manager, const char *name)
{
	record_for_each(record, manager)
		if (strcmp(record->wanted.name, name) == 0)
			return record;
	return NULL;
}

struct record *record_get(struct manager *manager, const char *name)
{
	struct record *record = record_find(manager, name);

	if (record != NULL)
		return record;
	record = allocate(sizeof(*record));
	record->manager = manager;
	record->entry.settings = &record->wanted;
	record->review.run = review;
	record->retry.expired = on_retry_due;
	export_settings_init(&record->wanted, name);
	list_append(&manager->records, &record->node);
	server_env_hold(env_of(record));
	record_review(record);
	return record;
}

void record_hold(struct record *record)
{
	record->hold_count++;
}

void record_release(struct record *record)
{
	record->hold_count--;
	record_review(record);
}

int manager_check_serving(const struct manager *manager, struct error *error)
{
	if (manager->is_ready && !manager->is_stopping)
		return 0;
	return error_set(error, -EAGAIN, "the server is %s; try again once it is serving",
			 manager->is_stopping ? "stopping" : "starting");
}

void manager_stop(struct manager *manager)
{
	if (manager->is_stopping)
		return;
	manager->is_stopping = true;
	record_for_each(record, manager) {
		if (record->state == RECORD_OPENING && !record->has_failed)
			log_info("%s: waiting for the open of its source to end; SIGKILL stops "
				 "that wait",
				 record->wanted.name);
		record_review(record);
	}
	loop_defer(manager->server->env.world.main_loop, &manager->review);
}
