/*
 * A reload reads the files, checks them and opens the new exports. Only then does it change
 * anything, so a bad one changes nothing. Reloads run one at a time.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "server/admin/absent.h"
#include "server/admin/admin.h"
#include "server/admin/adopt.h"

struct reload {
	struct change change;
	struct list node;
	bool has_begun;
	struct config *config; /* NULL for a server without a config file */
	struct keyring *keyring;
};

static struct reload *reload_of(struct change *change)
{
	return container_of(change, struct reload, change);
}

static void finish(struct change *change)
{
	struct reload *reload = reload_of(change);
	struct daemon *daemon = change->daemon;

	daemon->obstacle.text[0] = '\0';
	if (change->result < 0) {
		error_prefix(&change->error, change->result, "not reloaded");
		log_error("%s", change->error.text);
		daemon->obstacle = change->error;
	} else {
		log_info("reloaded");
	}
	if (daemon->server.stopped == NULL)
		service_notify("READY=1");
	change_end(change);
	list_remove(&reload->node);
	config_destroy(reload->config);
	keyring_destroy(reload->keyring);
	free(reload);
	daemon_resume_reloads(daemon);
}

/* An export that `add` made was never in the file, and stays. */
static bool is_dropped(const struct reload *reload, const struct export *export)
{
	return export->state == EXPORT_SERVING && export->origin == EXPORT_FROM_CONFIG &&
	       config_find_export(reload->config, export->name) == NULL;
}

static void adopt_config(struct reload *reload)
{
	struct change *change = &reload->change;
	struct daemon *daemon = change->daemon;

	adopt_daemon_settings(change, &reload->config->settings);
	list_for_each(export, &daemon->server.exports, struct export, node) {
		const struct export_settings *settings =
			config_find_export(reload->config, export->name);

		if (is_dropped(reload, export)) {
			log_info("%s: removing the export", export->name);
			change_retire(change, export);
		} else if (settings != NULL && export->state == EXPORT_SERVING) {
			adopt_export_settings(change, export, settings);
		}
	}
	absent_adopt(daemon, reload->config);
	list_for_each(absent, &daemon->server.absent_exports, struct absent_export, node)
		change_note(change, "%s is not served yet; see 'status'", absent->settings.name);
}

static void commit(struct change *change)
{
	struct reload *reload = reload_of(change);

	if (change->result == 0) {
		if (reload->config != NULL)
			adopt_config(reload);
		adopt_keyring(change->daemon, reload->keyring);
		reload->keyring = NULL;
		change_start_arrivals(change);
	}
	change_await_retirements(change, finish);
}

static bool has_rule_for(const struct access_rules *access, const char *identity)
{
	for (unsigned i = 0; access != NULL && i < access->count; i++)
		if (strcmp(access->rules[i].identity, identity) == 0)
			return true;
	return false;
}

/* A new rule for nobody is a slip. An old one must not keep a key from being withdrawn. */
static int check_rules(struct reload *reload, const struct export_settings *settings,
		       const struct access_rules *old)
{
	struct access_rules one = {.count = 1};
	struct error *error = &reload->change.error;

	for (unsigned i = 0; i < settings->access.count; i++) {
		one.rules[0] = settings->access.rules[i];
		if (access_check_rules(&one, reload->keyring, error) == 0)
			continue;
		if (!has_rule_for(old, one.rules[0].identity))
			return -EINVAL;
		change_note(&reload->change,
			    "%s: the key of '%s' is gone; remove its rule, or the next start fails",
			    settings->name, one.rules[0].identity);
	}
	return 0;
}

static int plan_export(struct reload *reload, const struct export_settings *settings)
{
	struct change *change = &reload->change;
	struct server *server = &change->daemon->server;
	const struct absent_export *absent = server_find_absent(server, settings->name);
	const struct export *export = server_find_export(server, settings->name);

	if (absent != NULL)
		return check_rules(reload, settings, &absent->settings.access);
	if (check_rules(reload, settings, export != NULL ? &export->access : NULL) < 0)
		return -EINVAL;
	if (export == NULL || export->state != EXPORT_SERVING)
		return change_plan_arrival(change, settings);
	return adopt_check_export(export, settings, &change->error);
}

/* Any other export can be put back. */
static int check_drop(const struct export *export, struct error *error)
{
	if (export->place.kind == STORE_DELETED)
		return error_set(error, -EBUSY, "it would erase '%s': %s, and use 'remove --force'",
				 export->name, export->place.trouble.text);
	if (export->dies_with_server && export_any_user(export) != NULL)
		return error_set(error, -EBUSY,
				 "it would erase the memory export '%s', which %s uses; detach "
				 "that client, or use 'remove --force' first",
				 export->name, export_any_user(export));
	return 0;
}

static int plan_exports(struct reload *reload)
{
	struct change *change = &reload->change;
	struct server *server = &change->daemon->server;
	const struct config *config = reload->config;

	for (unsigned i = 0; i < config->export_count; i++)
		if (plan_export(reload, &config->exports[i]) < 0)
			return config_blame(&config->export_places[i], &change->error);
	list_for_each(export, &server->exports, struct export, node)
		if (is_dropped(reload, export) && check_drop(export, &change->error) < 0)
			return -EBUSY;
	return 0;
}

static void read_work(struct job *job)
{
	struct change *change = container_of(job, struct change, job);
	struct reload *reload = reload_of(change);
	const struct daemon_settings *settings = &change->daemon->settings;

	if (reload->config != NULL) {
		settings = &reload->config->settings;
		change->result = config_load(reload->config, &change->error);
	}
	if (change->result == 0)
		change->result = adopt_check_daemon(change->daemon, settings, &change->error);
	if (change->result == 0)
		change->result =
			security_load(&settings->security, false, &reload->keyring, &change->error);
}

static void read_done(struct job *job)
{
	struct change *change = container_of(job, struct change, job);

	if (change->result == 0)
		change->result = daemon_check_serving(change->daemon, &change->error);
	if (change->result == 0 && reload_of(change)->config != NULL)
		change->result = plan_exports(reload_of(change));
	change_open_arrivals(change, commit);
}

static void notify_reloading(void)
{
	char state[64];

	text_format(state, sizeof(state), "RELOADING=1\nMONOTONIC_USEC=%" PRIu64,
		    clock_now() / MICROSECOND);
	service_notify(state);
}

void daemon_resume_reloads(struct daemon *daemon)
{
	struct reload *reload = list_first(&daemon->reloads, struct reload, node);

	if (reload == NULL || reload->has_begun || !daemon->is_ready)
		return;
	if (daemon->server.stopped == NULL)
		notify_reloading();
	reload->has_begun = true;
	reload->config = daemon->origin != NULL ? config_create(daemon->origin) : NULL;
	reload->change.job = (struct job){.work = read_work, .done = read_done};
	loop_offload(daemon->service.main_loop, &reload->change.job);
}

static bool has_waiting_reload(struct daemon *daemon)
{
	list_for_each(reload, &daemon->reloads, struct reload, node)
		if (!reload->has_begun)
			return true;
	return false;
}

void daemon_reload(struct daemon *daemon, struct control_call *call)
{
	struct error error;

	if (call != NULL && daemon_check_serving(daemon, &error) < 0) {
		control_refuse(call, &error);
		return;
	}
	if (call == NULL && (daemon->server.stopped != NULL || has_waiting_reload(daemon)))
		return;

	struct reload *reload = allocate(sizeof(*reload));

	change_begin(&reload->change, daemon, call);
	list_append(&daemon->reloads, &reload->node);
	daemon_resume_reloads(daemon);
}
