#include "server/export/export.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "server/server.h"
#include "server/session/peer.h"

#define PATROL_INTERVAL SECOND
#define IDLE_PATROL_INTERVAL (2 * SECOND)
#define CHECKPOINT_INTERVAL (5 * SECOND)
#define SLOW_REQUEST_TIME (10 * SECOND)

static void export_free(struct export *export)
{
	free(export->stats);
	free(export);
}

static void close_store(struct export *export)
{
	if (export->file != NULL)
		export->file->close(export->file, false);
	export->store->ops->close(export->store);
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

/* The store's health. */

int export_explain_damage(const struct export *export, struct error *error)
{
	bool has_shrunk = atomic_load(&export->store->damage) == STORE_SHRUNK;

	return error_set_reason(
		error, REASON_WRITES_LOST,
		"%s, so acknowledged writes may be gone; check the server's disk, then "
		"restart the server or add the export again",
		has_shrunk ? "the export has shrunk" : "a sync of the export failed");
}

static void void_leases(struct history *history)
{
	history->writers.count = 0;
	history->writers.damaged_epoch = history->writers.epoch;
}

static void notice_damage(struct export *export)
{
	struct error error;

	if (export->is_damage_known || atomic_load(&export->store->damage) == STORE_INTACT)
		return;
	export->is_damage_known = true;
	export->since = loop_now(export->server->world.main_loop);
	void_leases(&export->history);
	export_save_history(export);

	int code = export_explain_damage(export, &error);

	log_error("%s: %s", export->name, error.text);
	list_for_each(peer, &export->peers, struct peer, export_node)
		peer_dismiss(peer, code, &error);
}

static void notice_growth(struct export *export)
{
	uint64_t size = atomic_load(&export->store->size);

	if (size == export->known_size)
		return;
	export->known_size = size;
	log_info("%s: grown to %s%s", export->name, size_text(size).text,
		 export->store->window.base != NULL
			 ? "; a connected client reaches the new part by the staged path"
			 : "");
}

static void notice_slowness(struct export *export)
{
	uint64_t now = loop_now(export->server->world.main_loop);
	bool is_slow = false;

	list_for_each(peer, &export->peers, struct peer, export_node)
		is_slow |= time_add(peer_oldest_request(peer), SLOW_REQUEST_TIME) <= now;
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
		if (found->kind == STORE_IN_PLACE)
			log_info("%s: its source is back in place", export->name);
		else
			log_error("%s: %s", export->name, found->trouble.text);
	}
	export->place = *found;
}

void export_locate(const struct export *export, struct export_place *place)
{
	struct store *store = export->store;

	place->kind = store->ops->locate != NULL ? store->ops->locate(store, &place->trouble)
						 : STORE_IN_PLACE;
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
	export->is_stamping =
		export->is_checkpointing && was_flushed && export->store->first_stamp.modified != 0;
	if (export->is_checkpointing) {
		export->checkpointed = activity;
		export->next_checkpoint_time = now + CHECKPOINT_INTERVAL;
	}
}

/* A failure stays in store->damage. */
static void upkeep_work(struct job *job)
{
	struct export *export = container_of(job, struct export, upkeep.job);

	export->store->ops->check_size(export->store);
	if (export->is_syncing)
		export->store->ops->sync(export->store);
	if (export->is_stamping)
		export->found_stamp = export->store->ops->durable_stamp(export->store);
	export_locate(export, &export->found_place);
}

static void upkeep_done(struct job *job)
{
	struct export *export = container_of(job, struct export, upkeep.job);

	export->upkeep.is_running = false;
	export->is_syncing = false;
	if (export->is_stamping)
		export->history.synced_time = export->found_stamp.modified;
	if (export->is_checkpointing)
		export_add_checkpoint(export);
	notice_place(export);
	export_review(export);
}

static void start_upkeep(struct export *export)
{
	if (export->upkeep.is_running)
		return;
	export->is_syncing = export->wants_sync;
	export->wants_sync = false;
	plan_checkpoint(export);
	export_run_job(export, &export->upkeep, upkeep_work, upkeep_done);
}

void export_sync_soon(struct export *export)
{
	export->wants_sync = !export->store->is_read_only;
	export_review(export);
}

static void on_patrol(struct timer *timer)
{
	struct export *export = container_of(timer, struct export, patrol);

	notice_slowness(export);
	start_upkeep(export);
	export_check_state_file(export);
	export_review(export);
}

static void schedule_patrol(struct export *export)
{
	struct loop *main_loop = export->server->world.main_loop;
	/* Many exports that start together must not all want a thread of the blocking pool at once.
	 */
	uint64_t stagger = export->instance.bytes[0] * SECOND / 256;

	if (timer_is_running(&export->patrol))
		return;
	if (!list_is_empty(&export->peers) || export->saved_version < export->version)
		timer_start(&export->patrol, main_loop, PATROL_INTERVAL);
	else if (export->store->ops->locate != NULL && !export->dies_with_server)
		timer_start(&export->patrol, main_loop, IDLE_PATROL_INTERVAL + stagger);
}

/* Retiring. */

static void close_work(struct job *job)
{
	struct export *export = container_of(job, struct export, upkeep.job);
	struct store *store = export->store;
	struct export_job *outcome = &export->upkeep;

	if (!store->is_read_only)
		store->ops->sync(store);
	if (export->file != NULL && store->ops->durable_stamp != NULL)
		export->history.stamp = store->ops->durable_stamp(store);
	export->history.synced_time = export->history.stamp.modified;
	export->history.is_clean = atomic_load(&store->damage) == STORE_INTACT;
	if (!export->history.is_clean)
		void_leases(&export->history);
	if (export->file != NULL)
		outcome->result = state_json_save(export->file, history_fields(&export->history),
						  &outcome->error);
	if (!export->history.is_clean)
		outcome->result = export_explain_damage(export, &outcome->error);
	close_store(export);
}

static void close_done(struct job *job)
{
	struct export *export = container_of(job, struct export, upkeep.job);
	struct export_job *outcome = &export->upkeep;

	if (outcome->result < 0)
		error_prefix(&outcome->error, outcome->result, "%s", export->name);
	if (export->place.kind == STORE_DELETED)
		log_error("%s: its source had been deleted, so its data is gone now; use a copy",
			  export->name);
	export->server->closing_export_count--;
	task_cancel(&export->review);
	server_review(export->server);
	export->retired(export->retired_context, outcome->result, &outcome->error);
	export_free(export);
}

/* The job frees the store and changes the history, so nobody may find the export meanwhile. */
static void start_closing(struct export *export)
{
	export->state = EXPORT_CLOSING;
	list_remove(&export->node);
	export->server->closing_export_count++;
	timer_stop(&export->patrol);
	export_run_job(export, &export->upkeep, close_work, close_done);
}

static bool has_busy_peer(struct export *export)
{
	list_for_each(peer, &export->peers, struct peer, export_node)
		if (!peer_is_quiet(peer))
			return true;
	return false;
}

static void announce_stop(struct export *export)
{
	struct error error;
	int code = error_set_reason(&error, REASON_EXPORT_CLOSED,
				    "the server has synced and closed the export; start it again");

	list_for_each(peer, &export->peers, struct peer, export_node)
		peer_dismiss(peer, code, &error);
}

static void advance_retirement(struct export *export)
{
	if (export->state == EXPORT_FINISHING && !has_busy_peer(export)) {
		export->state = EXPORT_SYNCING;
		export_sync_soon(export);
	}
	/* The save may hold the last checkpoint, which the peers are to hear of. */
	if (export->wants_sync || export->upkeep.is_running || export->save.is_running)
		return;
	if (export->state == EXPORT_SYNCING) {
		export->state = EXPORT_PARTING;
		announce_stop(export);
	}
	if (export->state == EXPORT_PARTING && list_is_empty(&export->peers) &&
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
	list_for_each(peer, &export->peers, struct peer, export_node)
		peer_finish(peer);
	export_review(export);
}

/* Serving. */

static void review(struct task *task)
{
	struct export *export = container_of(task, struct export, review);

	if (export->state == EXPORT_CLOSING)
		return;
	notice_damage(export);
	notice_growth(export);
	list_for_each(peer, &export->peers, struct peer, export_node)
		session_review(peer);
	if (export->wants_sync)
		start_upkeep(export);
	schedule_patrol(export);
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
	struct lease_table *writers = &export->history.writers;
	struct error error;
	int code = explain_eviction(&error);
	bool is_found = false;

	if (export->state != EXPORT_SERVING)
		return false;
	for (unsigned i = writers->count; i-- > 0;) {
		if (id_equal(&writers->leases[i].claim.session, session)) {
			lease_remove(writers, &writers->leases[i]);
			export_save_history(export);
			is_found = true;
		}
	}
	list_for_each(peer, &export->peers, struct peer, export_node) {
		if (id_equal(&peer->claim.session, session)) {
			peer_dismiss(peer, code, &error);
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
	if (atomic_load(&export->store->damage) != STORE_INTACT)
		return export_explain_damage(export, error);
	for (unsigned i = 0; i < min_u64(export->eviction_count, EXPORT_EVICTIONS_KEPT); i++)
		if (id_equal(&export->evicted[i], session))
			return explain_eviction(error);
	return 0;
}

int export_open(struct server *server, const struct export_settings *settings, struct store *store,
		struct export **opened, struct error *error)
{
	struct export *export = allocate(sizeof(*export));
	const char *source = settings->store.source != NULL ? settings->store.source : "";

	export->server = server;
	export->store = store;
	export->instance = id_random();
	export->data_path = settings->store.data_path;
	export->cache = settings->store.cache;
	export->given_id = id_of_text(settings->store.id != NULL ? settings->store.id : "");
	export->is_read_only = store->is_read_only;
	export->origin = settings->origin;
	export->writers = settings->writers;
	export->config_writers = settings->origin == EXPORT_FROM_CONFIG ? settings->writers : 0;
	export->access = settings->access;
	export->known_size = atomic_load(&store->size);
	export->stats = allocate(server->world.worker_count * sizeof(*export->stats));
	export->review.run = review;
	export->patrol.expired = on_patrol;
	text_copy(export->name, sizeof(export->name), settings->name);
	text_copy(export->source, sizeof(export->source), source);
	export->dies_with_server = source_is_memory(source);
	list_init(&export->peers);

	int err = store->is_read_only || export->dies_with_server
			  ? 0
			  : export_open_history(export, error);

	if (err < 0) {
		close_store(export);
		export_free(export);
		return error_prefix(error, err, "%s", settings->name);
	}
	*opened = export;
	return 0;
}

void export_start(struct export *export)
{
	struct lease_table *writers = &export->history.writers;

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
