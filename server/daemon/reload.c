/* Start-up and reloads: the changes that bring the records into line with the config. */
#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "server/daemon/change.h"

/* Exports open one at a time, so that the earlier of two gets a lock or memory that both need. */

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

static int write_drop_ins(struct change *change)
{
	change_update_drop_ins(change, startup_of(change)->config);
	return 0;
}

/* The unavailable export whose failure is the likeliest to pass. NULL if any export is served. */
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
	return change_offload(change, write_drop_ins, change_end);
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

static int begin_startup(struct change *change)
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
	change_await(&startup->change, NULL, 0, begin_startup);
}

/*
 * A reload reads the files, checks them and opens the new exports. Only then does it change
 * anything, so a bad one changes nothing. While it waits for a disk, commands may use the config
 * files, so it reads them again afterwards.
 *
 * A setting that cannot change live gets a note. If applying only the rest could admit a client
 * that neither the old file nor the new one admits, the whole reload is refused.
 */

struct reload {
	struct change change;
	struct config *config; /* NULL for a server without a config file */
	struct keyring *keyring;
	bool has_waited; /* for new sources to open, and for those of dropped exports to be found */
};

static struct reload *reload_of(struct change *change)
{
	return container_of(change, struct reload, change);
}

/* The server's own settings. */

struct difference {
	const char *name;
	bool is_there;
};

static bool texts_differ(const char *a, const char *b)
{
	return a == NULL || b == NULL ? a != b : strcmp(a, b) != 0;
}

static bool addresses_differ(const struct listen_addresses *a, const struct listen_addresses *b)
{
	bool differ = a->count != b->count;

	for (unsigned i = 0; i < a->count && !differ; i++)
		differ = texts_differ(address_text(&a->addresses[i]).text,
				      address_text(&b->addresses[i]).text);
	return differ;
}

static int check_daemon(const struct daemon_settings *now, const struct daemon_settings *wish,
			struct error *error)
{
	const struct difference differences[] = {
		{"listen", addresses_differ(&now->listen, &wish->listen)},
		{"no-auth", now->security.no_auth != wish->security.no_auth},
		{"encrypt", now->security.encrypt != wish->security.encrypt},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(differences); i++)
		if (differences[i].is_there)
			return error_set(error, -EINVAL,
					 "%s has changed, and the other settings may rely on that; "
					 "restart the server, or undo the change",
					 differences[i].name);
	return 0;
}

static void apply_daemon(struct change *change, const struct daemon_settings *wish)
{
	const struct daemon_settings *now = change->manager->settings;
	const struct difference differences[] = {
		{"workers", now->worker_count != wish->worker_count},
		{"max-buffers", now->max_buffers != wish->max_buffers},
		{"pin-budget", now->pin_budget != wish->pin_budget},
		{"poll", now->poll != wish->poll},
		{"cpus", texts_differ(now->cpus, wish->cpus)},
		{"run", texts_differ(now->service.run, wish->service.run)},
		{"pidfile", texts_differ(now->service.pidfile, wish->service.pidfile)},
		{"control", texts_differ(now->service.control, wish->service.control)},
		{"state-dir", texts_differ(now->service.state_dir, wish->service.state_dir)},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(differences); i++)
		if (differences[i].is_there)
			change_note(change,
				    "%s keeps its old value; restart the server to change it",
				    differences[i].name);
	change->manager->server->env.settings.max_clients = wish->max_clients;
}

/* What the files mean for a record. */

static bool is_dropped(const struct reload *reload, const struct record *record)
{
	return record->goal == GOAL_SERVED && !record->is_added &&
	       !config_export_is_wanted(config_find_export(reload->config, record->wanted.name));
}

/* The options that were set with --temporary stay, unless the files have changed them since. */
static unsigned merge(const struct record *record, const struct export_settings *configured,
		      struct export_settings *merged)
{
	unsigned temporary = record->temporary;

	if (record->goal == GOAL_GONE)
		temporary &= export_options_with(OPTION_LIVE);
	if (temporary != 0)
		temporary &=
			~(record->kept != NULL ? export_settings_differ(record->kept, configured)
					       : export_settings_given(configured));
	*merged = *configured;
	export_settings_copy(merged, &record->wanted, temporary);
	return temporary;
}

/* Checking. */

static bool has_rule_for(const struct access_rules *access, const char *identity)
{
	for (unsigned i = 0; i < access->count; i++)
		if (strcmp(access->rules[i].identity, identity) == 0)
			return true;
	return false;
}

/* A new rule for an unknown identity is a mistake. An old one may outlast a revoked key. */
static int check_rules(struct reload *reload, const struct export_settings *settings,
		       const struct record *record)
{
	struct access_rules one = {.count = 1};

	for (unsigned i = 0; i < settings->access.count; i++) {
		one.rules[0] = settings->access.rules[i];
		if (access_check_rules(&one, reload->keyring, &reload->change.error) == 0)
			continue;
		if (!has_rule_for(&(record->kept ?: &record->wanted)->access,
				  one.rules[0].identity))
			return -EINVAL;
		if (reload->has_waited)
			change_note(
				&reload->change,
				"%s: the key of '%s' is gone, so its rule admits nobody; keep the "
				"rule unless others remain",
				settings->name, one.rules[0].identity);
	}
	return 0;
}

static int check_source(const struct export_settings *now, const struct export_settings *wish,
			struct error *error)
{
	/* After a `resize` of a memory export, the file may rightly give the new size. */
	if (strcmp(now->source, wish->source) == 0 ||
	    (source_is_memory(now->source) && source_is_memory(wish->source)))
		return 0;
	return error_set(error, -EINVAL,
			 "'%s' serves another source, %.300s; if it is the same, write it so; else "
			 "'move' it, or 'remove' it and reload, or restart the server",
			 now->name, now->source);
}

static int check_export(struct reload *reload, const struct export_settings *configured)
{
	struct error *error = &reload->change.error;
	const struct record *record = record_get(reload->change.manager, configured->name);
	struct export_settings merged;

	merge(record, configured, &merged);
	if (check_rules(reload, configured, record) < 0)
		return -EINVAL;
	if (record->goal == GOAL_OPEN && record->is_added)
		return error_set(error, -EAGAIN, "export '%s' is being added; try again after that",
				 configured->name);
	if (record->goal == GOAL_OPEN && record->state == RECORD_UNAVAILABLE)
		return error_set(error, record->result, "%s", record->problem.text);
	if (record->goal == GOAL_SERVED && record->export != NULL)
		return check_source(record_settings(record), &merged, error);
	return 0;
}

static int check_drop(const struct record *record, struct error *error)
{
	const struct export *export = record->entry.export;
	const char *user = export != NULL ? session_table_any_user(export_sessions(export)) : NULL;

	if (user != NULL && source_is_memory(record_settings(record)->source))
		return error_set(error, -EBUSY,
				 "it would erase the memory export '%s', which %s uses; detach "
				 "that client, or use 'remove --force' first",
				 record->wanted.name, user);
	if (export != NULL && !record->locating.is_running && record->place.kind == BACKEND_DELETED)
		return error_set(error, -EBUSY, "it would erase '%s': %s, and use 'remove --force'",
				 record->wanted.name, record->place.problem.text);
	return 0;
}

static int check_all(struct reload *reload)
{
	struct error *error = &reload->change.error;
	unsigned count = reload->config->wanted_count;

	config_for_each_export(export, reload->config)
		if (config_export_is_wanted(export) && check_export(reload, &export->settings) < 0)
			return config_blame(&export->place, error);
	record_for_each(record, reload->change.manager) {
		if (is_dropped(reload, record) && check_drop(record, error) < 0)
			return -EBUSY;
		/* The config has checked its own exports against each other. */
		if (record->goal == GOAL_GONE || !record->is_added)
			continue;
		if (config_check_export(reload->config, &record->wanted, error) < 0)
			return -EINVAL;
		count += !config_export_is_wanted(
			config_find_export(reload->config, record->wanted.name));
	}
	if (count <= DAEMON_EXPORTS_MAX)
		return 0;
	return error_set(error, -E2BIG, "the server would have %u exports; run a second one",
			 count);
}

/* Ending. */

static void destroy(struct change *change)
{
	config_destroy(reload_of(change)->config);
	keyring_destroy(reload_of(change)->keyring);
}

static void announce_end(struct change *change)
{
	struct manager *manager = change->manager;

	manager->obstacle.text[0] = '\0';
	if (change->result < 0) {
		error_prefix(&change->error, change->result, "not reloaded");
		log_error("%s", change->error.text);
		manager->obstacle = change->error;
	} else {
		log_info("reloaded");
	}
	if (!manager->is_stopping)
		service_notify("READY=1");
	manager->is_reloading = false;
	change_unlock_config(change);
}

/* Those that the reload has closed are held, so that it can tell how that went. */
static bool have_closed(struct change *change)
{
	record_for_each(record, change->manager)
		if (record->closer == change && record->state == RECORD_CLOSING)
			return false;
	return true;
}

static int finish(struct change *change)
{
	record_for_each(record, change->manager) {
		if (record->closer != change)
			continue;
		if (record->state == RECORD_CLOSING)
			change_note(change, "%s is still being closed; see 'status'",
				    record->wanted.name);
		else if (record->state == RECORD_CLOSED && record->result < 0 &&
			 !record->has_failed)
			change_note(change, "%s", record->problem.text);
		record->closer = NULL;
		record_release(record);
	}
	return change_end(change);
}

static void close_record(struct change *change, struct record *record)
{
	if (record->closer == NULL)
		record_hold(record);
	record->closer = change;
	record_want(record, GOAL_GONE, NULL);
}

static int await_closings(struct change *change)
{
	record_for_each(record, change->manager)
		if (record->goal == GOAL_OPEN && !record->is_added)
			close_record(change, record);
	announce_end(change);
	return change_await(change, have_closed, SOURCE_PATIENCE, finish);
}

/* Applying. It cannot fail. */

static void note_what_stays(struct change *change, const struct record *record)
{
	const char *name = record->wanted.name;
	unsigned left = export_settings_differ(record_settings(record), &record->wanted);
	struct error error;

	export_options_for_each(spec, left & export_options_with(OPTION_REOPEN))
		change_note(change,
			    "%s: %s keeps its old value; remove the export and reload, or restart "
			    "the server",
			    name, spec->name);
	if (export_check_settings(record->export, &record->wanted, left, &error) < 0)
		change_note(change, "%s", error.text);
	if (record->wanted.size > atomic_load(&export_backend(record->export)->size))
		change_note(change, "%s: size only creates a missing file; use 'resize' to grow it",
			    name);
}

static void apply_export(struct change *change, const struct config_export *export)
{
	const struct export_settings *configured = &export->settings;
	struct record *record = record_get(change->manager, configured->name);
	struct export_settings merged;

	record->temporary = merge(record, configured, &merged);
	record->is_forwarded &= (record->temporary & export_option_named("source")) != 0;
	record->is_added &= (record->temporary & export_option_named("source")) != 0;
	record->is_defined = export->definition != NULL;
	record_set_kept(record, configured);
	record_want(record, GOAL_SERVED, &merged);
	if (record->export != NULL && record->entry.export != NULL)
		note_what_stays(change, record);
	else
		change_note(change, "%s is not served yet; see 'status'", configured->name);
}

static void apply_config(struct reload *reload)
{
	struct change *change = &reload->change;

	apply_daemon(change, &reload->config->settings);
	change->manager->has_main_section = reload->config->has_main_section;
	record_for_each(record, change->manager) {
		const struct config_export *export =
			config_find_export(reload->config, record->wanted.name);

		if (config_export_is_wanted(export))
			continue;
		if (is_dropped(reload, record))
			close_record(change, record);
		record_set_kept(record, NULL);
		record->is_defined = export != NULL && export->definition != NULL;
		if (record->is_defined && record->goal == GOAL_GONE) {
			record_want(record, GOAL_GONE, &export->settings);
			log_info("%s: it stays removed; 'add' brings it back", record->wanted.name);
		}
		record_review(record);
	}
	config_for_each_export(export, reload->config)
		if (config_export_is_wanted(export))
			apply_export(change, export);
}

static int update_drop_ins(struct change *change)
{
	if (reload_of(change)->config != NULL)
		change_update_drop_ins(change, reload_of(change)->config);
	return 0;
}

static void apply_keys(struct reload *reload)
{
	struct manager *manager = reload->change.manager;

	server_recheck_clients(manager->server, reload->keyring);
	keyring_destroy(manager->keyring);
	manager->keyring = reload->keyring;
	reload->keyring = NULL;
}

static int apply(struct change *change)
{
	struct reload *reload = reload_of(change);

	if (reload->config != NULL)
		apply_config(reload);
	apply_keys(reload);
	return change_offload(change, update_drop_ins, await_closings);
}

/* Reading, and trying the new sources. */

static bool have_been_tried(struct change *change)
{
	record_for_each(record, change->manager)
		if (record->locating.is_running ||
		    (record->goal == GOAL_OPEN && !record->is_added && !record_is_settled(record)))
			return false;
	return true;
}

/* A source may have been deleted since its last check, and then its export is the only copy. */
static void try_sources(struct reload *reload)
{
	struct manager *manager = reload->change.manager;

	config_for_each_export(export, reload->config) {
		struct record *record = record_get(manager, export->settings.name);

		if (config_export_is_wanted(export) && record->goal == GOAL_GONE) {
			struct export_settings merged;

			record->is_added = record->is_forwarded = false;
			record->temporary = merge(record, &export->settings, &merged);
			record_want(record, GOAL_OPEN, &merged);
		}
	}
	record_for_each(record, manager)
		if (is_dropped(reload, record))
			record_locate(record);
}

static int read_files(struct change *change)
{
	struct reload *reload = reload_of(change);
	const struct manager *manager = change->manager;
	const struct daemon_settings *settings = manager->settings;

	keyring_destroy(reload->keyring);
	reload->keyring = NULL;
	if (manager->origin->path != NULL) {
		if (change_load_config(change, &reload->config) < 0)
			return -EINVAL;
		daemon_settings_fill_in(&reload->config->settings);
		settings = &reload->config->settings;
	}

	int err = check_daemon(manager->settings, settings, &change->error);

	return err < 0 ? err
		       : manager->ops->load_keys(&settings->security, false, &reload->keyring,
						 &change->error);
}

static int lock_files(struct change *change);

static int plan(struct change *change)
{
	struct reload *reload = reload_of(change);
	int err = manager_check_serving(change->manager, &change->error);

	if (err < 0 || reload->config == NULL)
		return err < 0 ? err : apply(change);
	err = check_all(reload);
	if (err < 0 || reload->has_waited)
		return err < 0 ? err : apply(change);
	try_sources(reload);
	reload->has_waited = true;
	change_unlock_config(change);
	return change_await(change, have_been_tried, SOURCE_PATIENCE, lock_files);
}

static int start_reading(struct change *change)
{
	return change_offload(change, read_files, plan);
}

static int lock_files(struct change *change)
{
	return change_lock_config(change, start_reading);
}

static bool may_begin(struct change *change)
{
	const struct manager *manager = change->manager;

	return manager->is_stopping || (manager->is_ready && !manager->is_reloading);
}

static int begin(struct change *change)
{
	char state[64];

	if (manager_check_serving(change->manager, &change->error) < 0)
		return -EAGAIN;
	change->manager->is_reloading = true;
	change->undo = await_closings;
	text_format(state, sizeof(state), "RELOADING=1\nMONOTONIC_USEC=%" PRIu64,
		    clock_now() / MICROSECOND);
	service_notify(state);
	return lock_files(change);
}

void manager_reload(struct manager *manager, change_done_fn *done, void *context)
{
	/* Signals need no answer, so one reload that has yet to begin serves them all. */
	list_for_each(other, &manager->changes, struct change, node)
		if (done == NULL && other->next == begin)
			return;

	struct reload *reload = change_create(manager, sizeof(*reload), done, context);

	reload->change.destroy = destroy;
	change_await(&reload->change, may_begin, FOREVER, begin);
}

/* The key file alone. Neither a faulty config nor a stalled disk may hold up a revocation. */

static int read_keys(struct change *change)
{
	const struct security_settings settings = {.key = keyring_path(change->manager->keyring)};

	return change->manager->ops->load_keys(&settings, false, &reload_of(change)->keyring,
					       &change->error);
}

static int take_keys(struct change *change)
{
	apply_keys(reload_of(change));
	log_info("reloaded the keys");
	return change_end(change);
}

static int start_reading_keys(struct change *change)
{
	return change_offload(change, read_keys, take_keys);
}

void manager_reload_keys(struct manager *manager, change_done_fn *done, void *context)
{
	struct reload *reload = change_create(manager, sizeof(*reload), done, context);

	reload->change.destroy = destroy;
	change_lock_config(&reload->change, start_reading_keys);
}
