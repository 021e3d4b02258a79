#include "server/export/export.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "server/server.h"
#include "server/session/conn.h"

#define HEALTH_TIMER_INTERVAL SECOND
#define IDLE_HEALTH_TIMER_INTERVAL (2 * SECOND)
#define CHECKPOINT_INTERVAL (5 * SECOND)
#define SLOW_REQUEST_TIME (10 * SECOND)

static void export_free(struct export *export)
{
	free(export->stats);
	free(export);
}

static void close_backend(struct export *export)
{
	if (export->file != NULL)
		export->file->close(export->file, false);
	export->backend->ops->close(export->backend);
}

void export_run_job(struct export *export, struct export_job *job, void (*work)(struct job *),
		    void (*done)(struct job *))
{
	assert(!job->is_running);
	job->is_running = true;
	job->job.work = work;
	job->job.done = done;
	loop_offload(export->server->world.main_loop, &job->job);
}

/* The backend's health. */

int export_explain_fatal_error(const struct export *export, struct error *error)
{
	bool has_shrunk = atomic_load(&export->backend->fatal_error) == BACKEND_SHRUNK;

	return error_set_reason(
		error, REASON_WRITES_LOST,
		"%s, so acknowledged writes may be gone; check the server's disk, then "
		"restart the server or add the export again",
		has_shrunk ? "the export has shrunk" : "a sync of the export failed");
}

static void void_leases(struct export_state *export_state)
{
	export_state->writers.count = 0;
	export_state->writers.damaged_epoch = export_state->writers.epoch;
}

static void notice_fatal_error(struct export *export)
{
	struct error error;

	if (export->is_fatal_error_known ||
	    atomic_load(&export->backend->fatal_error) == BACKEND_OK)
		return;
	export->is_fatal_error_known = true;
	export->since = loop_now(export->server->world.main_loop);
	void_leases(&export->export_state);
	export_save_state(export);

	int code = export_explain_fatal_error(export, &error);

	log_error("%s: %s", export->name, error.text);
	list_for_each(conn, &export->conns, struct conn, export_node)
		conn_dismiss(conn, code, &error);
}

static void notice_growth(struct export *export)
{
	uint64_t size = atomic_load(&export->backend->size);

	if (size == export->known_size)
		return;
	export->known_size = size;
	log_info("%s: grown to %s%s", export->name, size_text(size).text,
		 export->backend->window.base != NULL
			 ? "; a connected client reaches the new part by the staged path"
			 : "");
}

static void notice_slowness(struct export *export)
{
	uint64_t now = loop_now(export->server->world.main_loop);
	bool is_slow = false;

	list_for_each(conn, &export->conns, struct conn, export_node)
		is_slow |= time_add(conn_oldest_request(conn), SLOW_REQUEST_TIME) <= now;
	if (is_slow && !export->is_slow)
		log_warning("%s: the disk is slow: a request has waited for %s, and its client "
			    "waits on; check the backing device",
			    export->name, duration_text(SLOW_REQUEST_TIME).text);
	if (!is_slow && export->is_slow)
		log_info("%s: the disk answers again", export->name);
	if (is_slow != export->is_slow)
		export->since = now;
	export->is_slow = is_slow;
}

static void notice_place(struct export *export)
{
	const struct export_place *found = &export->found_place;

	if (found->kind != export->place.kind) {
		export->since = loop_now(export->server->world.main_loop);
		if (found->kind == BACKEND_IN_PLACE)
			log_info("%s: its source is back in place", export->name);
		else
			log_error("%s: %s", export->name, found->trouble.text);
	}
	export->place = *found;
}

void export_locate(const struct export *export, struct export_place *place)
{
	struct backend *backend = export->backend;

	place->kind = backend->ops->locate != NULL ? backend->ops->locate(backend, &place->trouble)
						   : BACKEND_IN_PLACE;
}

static struct export_activity count_activity(const struct export *export)
{
	struct export_activity activity = {0};

	for (unsigned i = 0; i < export->server->world.worker_count; i++) {
		const counter *counts = export->stats[i].op_counts;

		activity.changes += counter_get(&counts[DISK_WRITE]) +
				    counter_get(&counts[DISK_ZERO]) +
				    counter_get(&counts[DISK_TRIM]);
		activity.flushes += counter_get(&counts[DISK_FLUSH]);
	}
	return activity;
}

/*
 * Checkpoints tell a written export from an earlier copy of itself. A stamp costs a sync, so it is
 * taken only where clients ask for syncs anyway.
 */
static void plan_checkpoint(struct export *export)
{
	struct export_activity activity = count_activity(export);
	uint64_t now = loop_now(export->server->world.main_loop);
	bool was_flushed = activity.flushes != export->checkpointed.flushes;
	bool is_due = now >= export->next_checkpoint_time || export->state == EXPORT_SYNCING;

	export->is_checkpointing =
		export->branch_version != 0 && is_due &&
		(was_flushed || activity.changes != export->checkpointed.changes);
	export->is_stamping = export->is_checkpointing && was_flushed &&
			      export->backend->first_stamp.modified != 0;
	if (export->is_checkpointing) {
		export->checkpointed = activity;
		export->next_checkpoint_time = now + CHECKPOINT_INTERVAL;
	}
}

/* A failure stays in backend->damage. */
static void health_job_work(struct job *job)
{
	struct export *export = container_of(job, struct export, health_job.job);

	export->backend->ops->check_size(export->backend);
	if (export->is_syncing)
		export->backend->ops->sync(export->backend);
	if (export->is_stamping)
		export->found_stamp = export->backend->ops->durable_stamp(export->backend);
	export_locate(export, &export->found_place);
}

static void health_job_done(struct job *job)
{
	struct export *export = container_of(job, struct export, health_job.job);

	export->health_job.is_running = false;
	export->is_syncing = false;
	if (export->is_stamping)
		export->export_state.synced_time = export->found_stamp.modified;
	if (export->is_checkpointing)
		export_add_checkpoint(export);
	notice_place(export);
	export_review(export);
}

static void start_health_job(struct export *export)
{
	if (export->health_job.is_running)
		return;
	export->is_syncing = export->wants_sync;
	export->wants_sync = false;
	plan_checkpoint(export);
	export_run_job(export, &export->health_job, health_job_work, health_job_done);
}

void export_sync_soon(struct export *export)
{
	export->wants_sync = !export->backend->is_read_only;
	export_review(export);
}

static void on_health_timer(struct timer *timer)
{
	struct export *export = container_of(timer, struct export, health_timer);

	notice_slowness(export);
	start_health_job(export);
	export_check_state_file(export);
	export_review(export);
}

static void schedule_health_timer(struct export *export)
{
	struct loop *main_loop = export->server->world.main_loop;
	/* Many exports that start together must not all want a thread of the blocking pool at once.
	 */
	uint64_t stagger = export->instance.bytes[0] * SECOND / 256;

	if (timer_is_running(&export->health_timer))
		return;
	if (!list_is_empty(&export->conns) || export->saved_version < export->version)
		timer_start(&export->health_timer, main_loop, HEALTH_TIMER_INTERVAL);
	else if (export->backend->ops->locate != NULL && !export->dies_with_server)
		timer_start(&export->health_timer, main_loop, IDLE_HEALTH_TIMER_INTERVAL + stagger);
}

/* Retiring. */

static void close_work(struct job *job)
{
	struct export *export = container_of(job, struct export, health_job.job);
	struct backend *backend = export->backend;
	struct export_job *outcome = &export->health_job;

	if (!backend->is_read_only)
		backend->ops->sync(backend);
	if (export->file != NULL && backend->ops->durable_stamp != NULL)
		export->export_state.stamp = backend->ops->durable_stamp(backend);
	export->export_state.synced_time = export->export_state.stamp.modified;
	export->export_state.is_clean = atomic_load(&backend->fatal_error) == BACKEND_OK;
	if (!export->export_state.is_clean)
		void_leases(&export->export_state);
	if (export->file != NULL)
		outcome->result = state_json_save(
			export->file, export_state_fields(&export->export_state), &outcome->error);
	if (!export->export_state.is_clean)
		outcome->result = export_explain_fatal_error(export, &outcome->error);
	close_backend(export);
}

static void close_done(struct job *job)
{
	struct export *export = container_of(job, struct export, health_job.job);
	struct export_job *outcome = &export->health_job;

	if (outcome->result < 0)
		error_prefix(&outcome->error, outcome->result, "%s", export->name);
	if (export->place.kind == BACKEND_DELETED)
		log_error("%s: its source had been deleted, so its data is gone now; use a copy",
			  export->name);
	export->server->closing_export_count--;
	task_cancel(&export->review);
	server_review(export->server);
	export->retired(export->retired_context, outcome->result, &outcome->error);
	export_free(export);
}

/* The job frees the backend and changes the history, so nobody may find the export meanwhile. */
static void start_closing(struct export *export)
{
	export->state = EXPORT_CLOSING;
	list_remove(&export->node);
	export->server->closing_export_count++;
	timer_stop(&export->health_timer);
	export_run_job(export, &export->health_job, close_work, close_done);
}

static bool has_busy_conn(struct export *export)
{
	list_for_each(conn, &export->conns, struct conn, export_node)
		if (!conn_is_quiet(conn))
			return true;
	return false;
}

static void announce_stop(struct export *export)
{
	struct error error;
	int code = error_set_reason(&error, REASON_EXPORT_CLOSED,
				    "the server has synced and closed the export; start it again");

	list_for_each(conn, &export->conns, struct conn, export_node)
		conn_dismiss(conn, code, &error);
}

static void advance_retirement(struct export *export)
{
	if (export->state == EXPORT_FINISHING && !has_busy_conn(export)) {
		export->state = EXPORT_SYNCING;
		export_sync_soon(export);
	}
	/* The save may hold the last checkpoint, which the conns are to hear of. */
	if (export->wants_sync || export->health_job.is_running || export->save.is_running)
		return;
	if (export->state == EXPORT_SYNCING) {
		export->state = EXPORT_PARTING;
		announce_stop(export);
	}
	if (export->state == EXPORT_PARTING && list_is_empty(&export->conns) &&
	    export->hold_count == 0)
		start_closing(export);
}

void export_retire(struct export *export,
		   void (*retired)(void *context, int result, const struct error *error),
		   void *context)
{
	assert(export->state == EXPORT_SERVING);
	export->state = EXPORT_FINISHING;
	export->since = loop_now(export->server->world.main_loop);
	export->retired = retired;
	export->retired_context = context;
	list_for_each(conn, &export->conns, struct conn, export_node)
		conn_finish(conn);
	export_review(export);
}

/* Serving. */

static void review(struct task *task)
{
	struct export *export = container_of(task, struct export, review);

	if (export->state == EXPORT_CLOSING)
		return;
	notice_fatal_error(export);
	notice_growth(export);
	list_for_each(conn, &export->conns, struct conn, export_node)
		session_review(conn);
	if (export->wants_sync)
		start_health_job(export);
	schedule_health_timer(export);
	advance_retirement(export);
}

void export_review(struct export *export)
{
	loop_defer(export->server->world.main_loop, &export->review);
}

static int explain_eviction(struct error *error)
{
	return error_set_reason(
		error, REASON_EVICTED,
		"the server's operator has evicted this client; unmount and attach afresh");
}

bool export_evict(struct export *export, const struct id *session)
{
	struct lease_table *writers = &export->export_state.writers;
	struct error error;
	int code = explain_eviction(&error);
	bool is_found = false;

	if (export->state != EXPORT_SERVING)
		return false;
	for (unsigned i = writers->count; i-- > 0;) {
		if (id_equal(&writers->leases[i].claim.session, session)) {
			lease_remove(writers, &writers->leases[i]);
			export_save_state(export);
			is_found = true;
		}
	}
	list_for_each(conn, &export->conns, struct conn, export_node) {
		if (id_equal(&conn->claim.session, session)) {
			conn_dismiss(conn, code, &error);
			is_found = true;
		}
	}
	if (is_found)
		export->evicted[export->eviction_count++ % EXPORT_EVICTIONS_KEPT] = *session;
	return is_found;
}

int export_check_serving(const struct export *export, const struct id *session, struct error *error)
{
	if (export->state != EXPORT_SERVING)
		return error_set_reason(error, REASON_EXPORT_CLOSING,
					"the server is closing the export; try again later");
	if (atomic_load(&export->backend->fatal_error) != BACKEND_OK)
		return export_explain_fatal_error(export, error);
	for (unsigned i = 0; i < min_u64(export->eviction_count, EXPORT_EVICTIONS_KEPT); i++)
		if (id_equal(&export->evicted[i], session))
			return explain_eviction(error);
	return 0;
}

int export_open(struct server *server, const struct export_settings *settings,
		struct backend *backend, struct export **opened, struct error *error)
{
	struct export *export = allocate(sizeof(*export));
	const char *source = settings->backend.source != NULL ? settings->backend.source : "";

	export->server = server;
	export->backend = backend;
	export->instance = id_random();
	export->data_path = settings->backend.data_path;
	export->cache = settings->backend.cache;
	export->given_id = id_of_text(settings->backend.id != NULL ? settings->backend.id : "");
	export->is_read_only = backend->is_read_only;
	export->origin = settings->origin;
	export->writers = settings->writers;
	export->config_writers = settings->origin == EXPORT_FROM_CONFIG ? settings->writers : 0;
	export->access = settings->access;
	export->known_size = atomic_load(&backend->size);
	export->stats = allocate(server->world.worker_count * sizeof(*export->stats));
	export->review.run = review;
	export->health_timer.expired = on_health_timer;
	text_copy(export->name, sizeof(export->name), settings->name);
	text_copy(export->source, sizeof(export->source), source);
	export->dies_with_server = source_is_memory(source);
	list_init(&export->conns);

	int err = backend->is_read_only || export->dies_with_server
			  ? 0
			  : export_load_state(export, error);

	if (err < 0) {
		close_backend(export);
		export_free(export);
		return error_prefix(error, err, "%s", settings->name);
	}
	*opened = export;
	return 0;
}

void export_start(struct export *export)
{
	struct lease_table *writers = &export->export_state.writers;

	for (unsigned i = 0; i < writers->count; i++)
		writers->leases[i].absent_since = loop_now(export->server->world.main_loop);
	if (writers->epoch > 0 && writers->damaged_epoch == writers->epoch)
		log_warning(
			"%s: a sync failed or the export shrank under its last writer; check the "
			"file system on it before you rely on it",
			export->name);
	export->since = loop_now(export->server->world.main_loop);
	list_append(&export->server->exports, &export->node);
	export_review(export);
}
