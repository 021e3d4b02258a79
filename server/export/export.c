#include "server/export/export.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"

struct export
{
	struct export_info info;
	struct server_env *env;
	struct export_entry *entry; /* NULL until it is started */
	uint64_t since;             /* it started, failed or began to close */
	bool has_reported_failure;

	struct session_table sessions;
	struct state_writer state_writer;
	struct health health;
	struct rate_limiter *limiter;
	struct write_tracker *tracker;
	struct pins pins;
	struct task review;

	struct source_history *history_before_move; /* NULL unless it is moving */
	uint64_t move_version;                      /* of the state */

	unsigned hold_count;
	enum export_end end;
	struct blocking_call close_call;
	export_retired_fn *retired;
	void *retired_context;
};

static const unsigned next_phases[EXPORT_PHASE_COUNT] = {
	[EXPORT_NEW] = BIT(EXPORT_SERVING) | BIT(EXPORT_CLOSING),
	[EXPORT_SERVING] = BIT(EXPORT_FINISHING),
	[EXPORT_FINISHING] = BIT(EXPORT_SYNCING),
	[EXPORT_SYNCING] = BIT(EXPORT_PARTING),
	[EXPORT_PARTING] = BIT(EXPORT_CLOSING),
};

#define export_for_each_session(item, export) session_for_each(item, &(export)->sessions.sessions)

static void export_set_phase(struct export *export, enum export_phase phase)
{
	assert(next_phases[export->info.phase] & BIT(phase));
	export->info.phase = phase;
	if (phase == EXPORT_SERVING || phase == EXPORT_FINISHING)
		export->since = loop_now(export->env->world.main_loop);
}

static void schedule_review(struct export *export)
{
	loop_defer(export->env->world.main_loop, &export->review);
}

static void dismiss_all(struct export *export, const struct error *error)
{
	export_for_each_session(session, export)
		session_dismiss(session, error);
}

/* A backend that has failed. */

int export_check_intact(const struct export *export, struct error *error)
{
	enum backend_fatal_error fatal_error = atomic_load(&export_backend(export)->fatal_error);

	if (fatal_error == BACKEND_OK)
		return 0;

	static const char *const causes[] = {
		[BACKEND_SYNC_FAILED] = "a sync of the export failed",
		[BACKEND_SHRUNK] = "the export has shrunk",
		[BACKEND_PAGES_DROPPED] = "another program has punched holes in the export",
	};

	return error_set_reason(
		error, fatal_error == BACKEND_SHRUNK ? REASON_EXPORT_SHRUNK : REASON_WRITES_LOST,
		"%s, so acknowledged writes may be gone; check the server's disk, then "
		"restart the server or add the export again",
		causes[fatal_error]);
}

static void report_failure(struct export *export)
{
	struct error error;

	if (export->has_reported_failure || export_check_intact(export, &error) == 0)
		return;
	export->has_reported_failure = true;
	export->since = loop_now(export->env->world.main_loop);
	state_writer_note_lost_writes(&export->state_writer);
	log_error("%s: %s", export_name(export), error.text);
	dismiss_all(export, &error);
}

/* Retiring. */

static int explain_closing(struct error *error)
{
	return error_set_reason(error, REASON_EXPORT_CLOSING,
				"the server is closing the export; try again later");
}

static void close_files(struct export *export)
{
	state_writer_close(&export->state_writer, export->end == EXPORT_DISCARDED);
	export_backend(export)->ops->close(export_backend(export));
}

static int sync_and_save(struct export *export, struct error *error)
{
	struct backend *backend = export_backend(export);

	if (!backend->is_read_only)
		backend->ops->sync(backend);
	if (export->end == EXPORT_REMOVED)
		state_writer_save_removal(&export->state_writer, &export->env->world, backend);

	int save_err = state_writer_save_last(&export->state_writer, backend,
					      write_tracker_recent(export->tracker), error);
	struct source_place place;

	/* `remove` drops a deleted source only with --force. A stop cannot be refused. */
	source_locate(backend, &place);
	if (place.kind == BACKEND_DELETED && export->end == EXPORT_STOPPED &&
	    !backend->is_read_only)
		return backend->ops->rescue(backend, error);

	int err = export_check_intact(export, error);

	return err < 0 ? err : save_err;
}

static int close_work(struct blocking_call *call, struct error *error)
{
	struct export *export = container_of(call, struct export, close_call);
	int err = export->end == EXPORT_DISCARDED ? 0 : sync_and_save(export, error);

	close_files(export);
	return err < 0 ? error_prefix(error, err, "%s", export_name(export)) : 0;
}

static void export_free(struct export *export)
{
	rate_limiter_destroy(export->limiter);
	write_tracker_destroy(export->tracker);
	free(export);
}

static void close_done(struct blocking_call *call, int result, const struct error *error)
{
	struct export *export = container_of(call, struct export, close_call);

	server_env_release(export->env);
	export->retired(export->retired_context, result, error);
	export_free(export);
}

/* The call frees the backend and changes the state, so nobody may find the export meanwhile. */
static void start_closing(struct export *export)
{
	export_set_phase(export, EXPORT_CLOSING);
	if (export->entry != NULL)
		export->entry->export = NULL;
	session_table_clear(&export->sessions);
	health_stop(&export->health);
	pins_destroy(&export->pins);
	task_cancel(&export->review);
	blocking_call_start(&export->close_call, export->env->world.main_loop, close_work,
			    close_done);
}

static bool is_idle(const struct export *export)
{
	export_for_each_session(session, export)
		if (!session_is_idle(session))
			return false;
	return true;
}

static void advance_retirement(struct export *export)
{
	struct error error;

	if (export->info.phase == EXPORT_FINISHING && is_idle(export)) {
		export_set_phase(export, EXPORT_SYNCING);
		health_sync_soon(&export->health, true);
	}
	/* The save may hold the last checkpoint, which the clients are to hear of. */
	if (health_is_busy(&export->health) || state_writer_is_busy(&export->state_writer))
		return;
	if (export->info.phase == EXPORT_SYNCING) {
		export_set_phase(export, EXPORT_PARTING);
		error_set_reason(&error, REASON_EXPORT_CLOSED,
				 "the server has synced and closed the export; start it again");
		dismiss_all(export, &error);
	}
	if (export->info.phase == EXPORT_PARTING && export->hold_count == 0 &&
	    !session_table_has_conns(&export->sessions) && pins_are_idle(&export->pins))
		start_closing(export);
}

void export_retire(struct export *export, enum export_end end, export_retired_fn *retired,
		   void *context)
{
	struct error error;

	export->end = end;
	export->retired = retired;
	export->retired_context = context;
	if (export->info.phase == EXPORT_NEW) {
		server_env_hold(export->env);
		start_closing(export);
		return;
	}
	export_set_phase(export, EXPORT_FINISHING);
	rate_limiter_set(export->limiter,
			 &(struct rate_limits){0}); /* a stop does not wait for it */
	explain_closing(&error);
	export_for_each_session(session, export)
		session_finish(session, &error);
	schedule_review(export);
}

void export_hold(struct export *export)
{
	export->hold_count++;
}

void export_release(struct export *export)
{
	export->hold_count--;
	schedule_review(export);
}

/* Events. Each schedules the review, which looks at everything afresh. */

static void review(struct task *task)
{
	struct export *export = container_of(task, struct export, review);

	report_failure(export);
	session_table_review(&export->sessions);
	health_review(&export->health);
	pins_review(&export->pins);
	advance_retirement(export);
}

static struct export *export_of_host(struct session_host *host)
{
	return container_of(host, struct export, sessions.host);
}

static void on_session_changed(struct session_host *host)
{
	schedule_review(export_of_host(host));
}

static uint64_t on_leases_changed(struct session_host *host)
{
	schedule_review(export_of_host(host));
	return state_writer_save(&export_of_host(host)->state_writer);
}

static void on_writer_left(struct session_host *host)
{
	struct export *export = export_of_host(host);

	if (export->info.phase == EXPORT_SERVING)
		health_sync_soon(&export->health, false);
}

static void on_state_writer_finished(struct state_writer *writer, const struct error *failure)
{
	struct export *export = container_of(writer, struct export, state_writer);
	struct checkpoint *checkpoint = &export->info.view.checkpoint;
	bool is_checkpoint_new = checkpoint->serial != writer->saved_checkpoint.serial;

	*checkpoint = writer->saved_checkpoint;
	export_for_each_session(session, export) {
		if (is_checkpoint_new)
			session_announce_checkpoint(session);
		if (failure != NULL)
			session_refuse_unsaved(session, writer->saved_version, failure);
	}
	schedule_review(export);
}

/* Clients. */

enum access_grade export_access_grade(const struct export *export, const struct conn *conn)
{
	enum access_grade grade =
		access_grade(&export->info.settings.access, conn->identity, &conn->info.peer);

	return grade == ACCESS_WRITE && export->info.settings.is_read_only ? ACCESS_READ : grade;
}

static int check_access(const struct export *export, const struct session_request *request,
			struct error *error)
{
	if (export_access_grade(export, request->conn) >= access_needed(request->is_writer))
		return 0;
	return error_set_reason(
		error, REASON_NOT_ALLOWED,
		"this client may not %s '%s'; check the server's --read-only and --allow",
		request->is_writer ? "write to" : "open", export_name(export));
}

int export_admit(struct export *export, struct conn *conn, const struct wire_open *open,
		 size_t size, struct error *error)
{
	struct session_request request;

	session_request_decode(&request, conn, open);
	conn_set_name(conn, request.claim.holder);

	int err = export_is_serving(export) ? export_check_intact(export, error)
					    : explain_closing(error);

	if (err == 0)
		err = check_access(export, &request, error);
	if (err == 0)
		err = session_request_negotiate(&request, open, size, &export->env->settings,
						error);
	if (err == 0)
		err = session_table_admit(&export->sessions, &request,
					  export->info.settings.writers, error);
	return err;
}

bool export_evict(struct export *export, const struct id *session)
{
	return export_is_serving(export) && session_table_evict(&export->sessions, session);
}

bool export_is_evicting(const struct export *export, const struct id *session)
{
	return session_table_find(&export->sessions, session) != NULL ||
	       state_writer_is_busy(&export->state_writer);
}

/* Changes. */

static void update_filters(struct export *export)
{
	const struct rate_limits *limits = &export->info.settings.limits;
	const char *why = rate_limits_are_set(limits) ? "it has rate limits" : NULL;

	if (export->history_before_move != NULL)
		why = "it is being moved";
	atomic_store(&export->info.view.disks.is_filtering, why != NULL);
	pins_set_needs_cpu(&export->pins, why);
}

int export_check_settings(const struct export *export, const struct export_settings *settings,
			  unsigned options, struct error *error)
{
	const struct lease_table *leases = &export->state_writer.state.writers;
	unsigned held_count = 0;

	for (unsigned i = 0; i < leases->count; i++)
		held_count += lease_time_left(&leases->leases[i],
					      loop_now(export->env->world.main_loop)) > 0;
	if ((options & export_option_named("writers")) && held_count > settings->writers)
		return error_set(
			error, -EBUSY,
			"%u clients hold a writer's lease on '%s'; detach or evict all but "
			"%u, then use 'set --writers'",
			held_count, export_name(export), settings->writers);
	if (export_check_limits(export->info.settings.data_path, &settings->limits, error) < 0)
		return error_prefix(error, -EINVAL, "%s", export_name(export));
	return 0;
}

static void log_changes(const struct export_settings *settings, unsigned options)
{
	json_object *changes = export_settings_to_json(settings, options);

	log_info("%s: it has new settings: %s", settings->name,
		 json_object_to_json_string_ext(changes, JSON_C_TO_STRING_NOSLASHESCAPE));
	json_object_put(changes);
}

void export_apply_settings(struct export *export, const struct export_settings *settings)
{
	struct export_settings *own = &export->info.settings, next = *own;
	struct error error;

	export_settings_copy(&next, settings, export_options_with(OPTION_LIVE));
	next.is_read_only = settings->is_read_only || export_backend(export)->is_read_only;
	if (next.writers != own->writers &&
	    session_table_limit_writers(&export->sessions, next.writers, &error) < 0)
		next.writers = own->writers;
	if (export_check_limits(own->data_path, &next.limits, &error) < 0)
		next.limits = own->limits;

	unsigned changed = export_settings_differ(own, &next);

	if (changed == 0)
		return;
	log_changes(&next, changed);
	if (!rate_limits_equal(&next.limits, &own->limits))
		rate_limiter_set(export->limiter, &next.limits);
	/* Workers and jobs read the name meanwhile. */
	export_settings_copy(own, &next, changed);
	update_filters(export);
	state_writer_save(&export->state_writer);
	schedule_review(export);
}

/* Moving. */

struct write_tracker *export_begin_move(struct export *export)
{
	export->history_before_move = allocate(sizeof(*export->history_before_move));
	*export->history_before_move = export->state_writer.state.history;
	update_filters(export);
	return export->tracker;
}

bool export_settle(struct export *export, enum tracker_mode mode)
{
	export->health.is_held = mode == TRACKER_PAUSED;
	if (mode == TRACKER_PAUSED &&
	    (export->health.job.call.is_running || export->hold_count > 0))
		return false;
	return write_tracker_is_settled(export->tracker) &&
	       (mode == TRACKER_OFF || pins_are_off(&export->pins));
}

void export_save_move(struct export *export, const struct backend *backend, const char *source,
		      struct state_file *file)
{
	struct state_writer *writer = &export->state_writer;

	if (writer->file == NULL && file != NULL) {
		writer->file = file;
		writer->state.boot = export->env->world.boot;
	}
	writer->state.history = *export->history_before_move;
	if (backend != NULL)
		history_note_source(&writer->state.history, backend, source);
	writer->failure.text[0] = '\0';
	export->move_version = state_writer_save(writer);
}

int export_move_saved(const struct export *export, struct error *error)
{
	const struct state_writer *writer = &export->state_writer;

	if (writer->saved_version >= export->move_version)
		return 0;
	*error = writer->failure;
	return state_writer_is_busy(writer) || error->text[0] == '\0' ? -EINPROGRESS : -EIO;
}

void export_change_backend(struct export *export, struct backend *backend,
			   const struct export_settings *settings)
{
	worker_table_follow(&export->env->workers, export_backend(export), backend);
	pins_change_backend(&export->pins, backend);
	export->info.view.disks.backend = backend;
	export_settings_copy(&export->info.settings, settings,
			     ALL_OPTIONS & ~export_options_with(OPTION_CARRIED));
	export->health.watches_path = backend->ops->locate != NULL;
	export->health.place.kind = BACKEND_IN_PLACE;
	health_sync_soon(&export->health, false);
}

void export_end_move(struct export *export)
{
	free(export->history_before_move);
	export->history_before_move = NULL;
	export->health.is_held = false;
	update_filters(export);
	schedule_review(export);
}

/* Questions. */

const struct export_info *export_info(const struct export *export)
{
	return &export->info;
}

struct export_status export_status(const struct export *export)
{
	return (struct export_status){
		.since = max_u64(export->since, export->health.changed_time),
		.is_slow = export->health.is_slow,
		.place = &export->health.place,
		.delayed_count = rate_limiter_delayed_count(export->limiter),
		.space = export->health.space,
		.save_failure = export->state_writer.failure.text,
	};
}

const struct session_table *export_sessions(const struct export *export)
{
	return &export->sessions;
}

/* Opening. */

static void connect_parts(struct export *export)
{
	static const struct session_events events = {on_session_changed, on_leases_changed,
						     on_writer_left};
	struct loop *main_loop = export->env->world.main_loop;
	struct export_view *view = &export->info.view;

	export->limiter = rate_limiter_create(main_loop);
	export->tracker = write_tracker_create();
	view->disks.filters[view->disks.filter_count++] = write_tracker_filter(export->tracker);
	view->disks.filters[view->disks.filter_count++] = rate_limiter_filter(export->limiter);
	pins_init(&export->pins, &(struct pins_setup){
					 .name = view->name,
					 .backend = view->disks.backend,
					 .loop = main_loop,
					 .budget = &export->env->pin_budget,
					 .measure_reclaimable = export->env->world.available_ram,
					 .changed = &export->review,
				 });
	export->review.run = review;
	export->state_writer.settings = &export->info.settings;
	export->state_writer.loop = main_loop;
	export->state_writer.finished = on_state_writer_finished;
	export->sessions.host = (struct session_host){export->env, view,
						      &export->state_writer.state.writers, &events};
	export->sessions.state_writer = &export->state_writer;
	list_init(&export->sessions.sessions);
	export->health = (struct health){
		.export = view,
		.sessions = &export->sessions,
		.state_writer = &export->state_writer,
		.loop = main_loop,
		.changed = &export->review,
		.watches_path = view->disks.backend->ops->locate != NULL &&
				!source_is_memory(export->info.settings.source),
	};
}

int export_open(struct server_env *env, const struct export_settings *settings,
		struct backend *backend, struct export **opened, struct error *error)
{
	struct export *export = allocate(sizeof(*export));
	struct export_info *info = &export->info;
	const struct samples *samples = &export->state_writer.state.history.samples;

	export->env = env;
	info->settings = *settings;
	info->settings.is_read_only = backend->is_read_only;
	info->view = (struct export_view){
		.name = info->settings.name,
		.instance = id_random(),
		.disks.backend = backend,
		.pins = &export->pins,
		.demands_one_sided = settings->data_path == DATA_PATH_ONE_SIDED,
	};
	connect_parts(export);

	int err = state_writer_load(&export->state_writer, &env->world, backend, error);

	if (err < 0) {
		export->end = EXPORT_DISCARDED;
		close_files(export);
		export_free(export);
		return error_prefix(error, err, "%s", settings->name);
	}
	/* The next writes take the first slots, and leave the rest of the earlier ones. */
	for (unsigned i = 0; i < min_u64(samples->count, RECENT_WRITES); i++)
		write_tracker_recent(export->tracker)[RECENT_WRITES - 1 - i] =
			samples->items[i].range;
	health_init(&export->health);
	info->view.cache = export->state_writer.state.cache;
	info->view.checkpoint = export->state_writer.saved_checkpoint;
	*opened = export;
	return 0;
}

void export_start(struct export *export, struct export_entry *entry)
{
	const struct lease_table *writers = &export->state_writer.state.writers;

	if (writers->epoch > 0 && writers->damaged_epoch == writers->epoch)
		log_warning(
			"%s: a sync failed or the export shrank under its last writer; check the "
			"file system on it before you rely on it",
			export_name(export));
	export_set_phase(export, EXPORT_SERVING);
	server_env_hold(export->env);
	export->entry = entry;
	entry->export = export;
	rate_limiter_set(export->limiter, &export->info.settings.limits);
	update_filters(export);
	session_table_start(&export->sessions);
	schedule_review(export);
}
