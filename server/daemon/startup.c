/* Exports open one at a time, so that the earlier of two gets a lock or memory that both need. */
#include "server/daemon/changes.h"

#include "common/base/log.h"

/* For a server that has just been killed to let go of its files and its port. */
#define HANDOVER_TIME SECOND
/* If its writes have outlived it, it gives up its locks first and an exclusive device later. */
#define LATE_HANDOVER_TIME (3 * SECOND)

struct startup {
	struct change change; /* its record is the one that is being opened */
	struct config *config;
	struct config_export *export;
	uint64_t began;
	struct patience patience;
};

static struct startup *startup_of(struct change *change)
{
	return container_of(change, struct startup, change);
}

static uint64_t now_of(const struct manager *manager)
{
	return loop_now(manager->server->env.world.main_loop);
}

uint64_t patience_limit(const struct manager *manager, int code)
{
	uint64_t wait = manager->settings->service.wait;

	switch (code) {
	case -EINPROGRESS:
		return FOREVER;
	case -EBUSY:
	case -EADDRINUSE:
		return max_u64(wait, HANDOVER_TIME);
	case -EADDRNOTAVAIL:
	case -ENODEV:
	case -ENXIO:
	case -ENOMEDIUM:
		return wait;
	case -ENOENT: /* with a config file, a missing source is waited for after the start */
		return manager->origin->path == NULL ? wait : 0;
	default:
		return 0;
	}
}

bool patience_lasts(struct manager *manager, struct patience *patience, uint64_t limit, int code,
		    const struct error *error)
{
	uint64_t now = clock_now();

	if (code == -EINPROGRESS)
		patience->busy_until = now + LATE_HANDOVER_TIME;
	if (now - patience->began >= limit && (code != -EBUSY || now >= patience->busy_until))
		return false;
	if (limit > HANDOVER_TIME && !patience->has_said_why) {
		log_info("waiting: %s", error->text);
		patience->has_said_why = true;
	}
	manager->obstacle = *error;
	return true;
}

/* Once each export has been tried. */

static int update_drop_ins(struct change *change)
{
	change_update_drop_ins(change, startup_of(change)->config);
	return 0;
}

/* The unavailable export that is worth the longest wait. NULL if any export is being served. */
static const struct record *most_hopeful(const struct manager *manager)
{
	const struct record *best = NULL;

	record_for_each(record, manager) {
		if (record->state == RECORD_SERVING)
			return NULL;
		if (record->goal == GOAL_SERVED &&
		    (best == NULL || patience_limit(manager, record->result) >
					     patience_limit(manager, best->result)))
			best = record;
	}
	return best;
}

/* With nothing to serve the start fails, unless --wait says that things may come late. */
static int await_an_export(struct change *change)
{
	struct manager *manager = change->manager;
	const struct record *best = most_hopeful(manager);

	if (manager->is_stopping)
		return -ECANCELED;
	if (best != NULL &&
	    patience_lasts(manager, &startup_of(change)->patience,
			   patience_limit(manager, best->result), best->result, &best->problem))
		return change_await(change, NULL, START_RETRY_PAUSE, await_an_export);
	if (manager->settings->service.wait > 0)
		best = NULL;
	record_for_each(record, manager)
		if (record->goal == GOAL_SERVED && record->export == NULL && record != best)
			record_log_unavailable(record);
	if (best != NULL)
		return error_set(&change->error, best->result, "%s", best->problem.text);
	return change_offload(change, update_drop_ins, change_end);
}

/* Each export. */

static struct record *want_next(struct startup *startup)
{
	struct list *exports = &startup->config->exports;
	struct config_export *export = startup->export =
		list_after(exports, startup->export != NULL ? &startup->export->node : exports,
			   struct config_export, node);

	if (export == NULL)
		return NULL;

	struct record *record = record_get(startup->change.manager, export->settings.name);
	bool is_wanted = config_export_is_wanted(export);

	record_set_kept(record, is_wanted ? &export->settings : NULL);
	record->is_defined = export->definition != NULL || startup->config->origin->path == NULL;
	record_want(record, is_wanted ? GOAL_SERVED : GOAL_GONE, &export->settings);
	return record;
}

static bool has_been_tried(struct change *change)
{
	const struct record *record = change->record;

	return change->manager->is_stopping ||
	       (record_is_settled(record) && record->state != RECORD_OPEN);
}

static bool have_all_been_tried(struct change *change)
{
	record_for_each(record, change->manager)
		if (!record_is_settled(record))
			return change->manager->is_stopping;
	return true;
}

static int judge_try(struct change *change);

static int try_record(struct change *change)
{
	record_retry(change->record);
	return change_await(change, has_been_tried,
			    change->manager->origin->path != NULL ? SOURCE_PATIENCE : FOREVER,
			    judge_try);
}

static int open_next(struct change *change)
{
	struct startup *startup = startup_of(change);
	bool has_config = change->manager->origin->path != NULL;

	change_hold_record(change, want_next(startup));
	startup->patience =
		(struct patience){.began = has_config ? startup->began : now_of(change->manager)};
	return change->record != NULL ? try_record(change) : await_an_export(change);
}

/* After one open has hung, others on the same mount may hang too. They share a single wait. */
static int open_the_rest(struct change *change)
{
	while (want_next(startup_of(change)) != NULL)
		continue;
	return change_await(change, have_all_been_tried, SOURCE_PATIENCE, await_an_export);
}

/* An export from the command line must open. One from a config file must not hold up the others. */
static int judge_try(struct change *change)
{
	struct manager *manager = change->manager;
	const struct record *record = change->record;
	bool is_required = manager->origin->path == NULL;
	uint64_t limit = patience_limit(manager, record->result);

	if (manager->is_stopping)
		return -ECANCELED;
	if (!has_been_tried(change))
		return open_the_rest(change);
	if (record->state != RECORD_UNAVAILABLE)
		return open_next(change);
	if (patience_lasts(manager, &startup_of(change)->patience,
			   is_required ? limit : min_u64(limit, HANDOVER_TIME), record->result,
			   &record->problem))
		return change_await(change, NULL, START_RETRY_PAUSE, try_record);
	if (is_required)
		return error_set(&change->error, record->result, "%s", record->problem.text);
	return open_next(change);
}

static int begin(struct change *change)
{
	config_for_each_export(export, startup_of(change)->config)
		if (config_export_is_wanted(export) &&
		    access_check_old_rules(&export->settings.access, change->manager->keyring,
					   export->settings.name, &change->error) < 0)
			return -EINVAL;
	return open_next(change);
}

void manager_start(struct manager *manager, struct config *config, change_done_fn *done,
		   void *context)
{
	struct startup *startup = change_create(manager, sizeof(*startup), done, context);

	startup->config = config;
	startup->began = loop_update_now(manager->server->env.world.main_loop);
	manager->has_main_section = config->has_main_section;
	change_await(&startup->change, NULL, 0, begin);
}
