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
#include "server/admin/apply_config.h"

/* An export that the file no longer has, held open while its source is looked for. */
struct drop {
	struct list node;
	struct export *export;
};

struct reload {
	struct admin_op op;
	struct config *config; /* NULL for a server without a config file */
	struct keyring *keyring;
	struct list drops;
};

static struct reload *reload_of(struct admin_op *op)
{
	return container_of(op, struct reload, op);
}

static void finish(struct admin_op *op)
{
	struct reload *reload = reload_of(op);
	struct daemon *daemon = op->daemon;

	daemon->obstacle.text[0] = '\0';
	if (op->result < 0) {
		error_prefix(&op->error, op->result, "not reloaded");
		log_error("%s", op->error.text);
		daemon->obstacle = op->error;
	} else {
		log_info("reloaded");
	}
	if (!server_is_stopping(&daemon->server))
		service_notify("READY=1");
	admin_op_end(op);
	config_destroy(reload->config);
	keyring_destroy(reload->keyring);
	free(reload);
}

/* An export that `add` made was never in the file, and stays. */
static bool is_dropped(const struct reload *reload, const struct export *export)
{
	return export_is_serving(export) && export_info(export)->origin == EXPORT_FROM_CONFIG &&
	       config_find_export(reload->config, export_name(export)) == NULL;
}

static void apply_config(struct reload *reload)
{
	struct admin_op *op = &reload->op;
	struct daemon *daemon = op->daemon;

	apply_config_daemon(op, &reload->config->settings);
	export_table_for_each(export, &daemon->server.exports) {
		const struct export_settings *settings =
			config_find_export(reload->config, export_name(export));

		if (is_dropped(reload, export)) {
			log_info("%s: removing the export", export_name(export));
			admin_op_retire(op, export);
		} else if (settings != NULL && export_is_serving(export)) {
			apply_config_export(op, export, settings);
		}
	}
	absent_apply_config(daemon, reload->config);
	export_table_for_each_absent(absent, &daemon->server.exports)
		admin_op_note(op, "%s is not served yet; see 'status'", absent->settings.name);
}

static void commit(struct admin_op *op)
{
	struct reload *reload = reload_of(op);

	if (op->result == 0) {
		if (reload->config != NULL)
			apply_config(reload);
		apply_config_keyring(op->daemon, reload->keyring);
		reload->keyring = NULL;
		admin_op_start_arrivals(op);
	}
	admin_op_await_retirements(op, finish);
}

static bool has_rule_for(const struct access_rules *access, const char *identity)
{
	for (unsigned i = 0; access != NULL && i < access->count; i++)
		if (strcmp(access->rules[i].identity, identity) == 0)
			return true;
	return false;
}

/*
 * A new rule for an unknown identity is a mistake. An old one gets only a note, since it must not
 * prevent withdrawing that identity's key.
 */
static int check_rules(struct reload *reload, const struct export_settings *settings,
		       const struct access_rules *old)
{
	struct access_rules one = {.count = 1};
	struct error *error = &reload->op.error;

	for (unsigned i = 0; i < settings->access.count; i++) {
		one.rules[0] = settings->access.rules[i];
		if (access_check_rules(&one, reload->keyring, error) == 0)
			continue;
		if (!has_rule_for(old, one.rules[0].identity))
			return -EINVAL;
		admin_op_note(
			&reload->op,
			"%s: the key of '%s' is gone; remove its rule, or the next start fails",
			settings->name, one.rules[0].identity);
	}
	return 0;
}

static const struct access_rules *old_rules(const struct export *export)
{
	const struct export_info *info = export_info(export);

	return info->origin == EXPORT_FROM_CONFIG ? &info->configured.access : &info->access;
}

static int plan_export(struct reload *reload, const struct export_settings *settings)
{
	struct admin_op *op = &reload->op;
	struct server *server = &op->daemon->server;
	const struct absent_export *absent =
		export_table_find_absent(&server->exports, settings->name);
	const struct export *export = export_table_find(&server->exports, settings->name);

	if (absent != NULL)
		return check_rules(reload, settings, &absent->settings.access);
	if (check_rules(reload, settings, export != NULL ? old_rules(export) : NULL) < 0)
		return -EINVAL;
	if (export == NULL || !export_is_serving(export))
		return admin_op_plan_arrival(op, settings);
	return apply_config_check_export(export, settings, &op->error);
}

static int check_memory_drop(const struct export *export, struct error *error)
{
	const char *user = session_table_any_user(export_sessions(export));

	if (export_info(export)->is_memory && user != NULL)
		return error_set(error, -EBUSY,
				 "it would erase the memory export '%s', which %s uses; detach "
				 "that client, or use 'remove --force' first",
				 export_name(export), user);
	return 0;
}

static int plan_exports(struct reload *reload)
{
	struct admin_op *op = &reload->op;
	struct server *server = &op->daemon->server;
	const struct config *config = reload->config;

	for (unsigned i = 0; i < config->export_count; i++)
		if (plan_export(reload, &config->exports[i]) < 0)
			return config_blame(&config->export_places[i], &op->error);
	export_table_for_each(export, &server->exports)
		if (is_dropped(reload, export) && check_memory_drop(export, &op->error) < 0)
			return -EBUSY;
	return 0;
}

static void plan(struct admin_op *op)
{
	if (op->result == 0)
		op->result = daemon_check_serving(op->daemon, &op->error);
	if (op->result == 0 && reload_of(op)->config != NULL)
		op->result = plan_exports(reload_of(op));
	if (op->result == 0)
		admin_op_open_arrivals(op, commit);
	else
		finish(op);
}

/* A source may have been deleted since its last check, and then its export is the only copy. */
static int locate_work(struct blocking_call *call, struct error *error)
{
	struct source_place place;

	list_for_each(drop, &reload_of(admin_op_of(call))->drops, struct drop, node) {
		source_locate(export_backend(drop->export), &place);
		if (place.kind == BACKEND_DELETED)
			return error_set(error, -EBUSY,
					 "it would erase '%s': %s, and use 'remove --force'",
					 export_name(drop->export), place.problem.text);
	}
	return 0;
}

static void locate_done(struct blocking_call *call, int result, const struct error *error)
{
	struct admin_op *op = admin_op_of(call);

	list_for_each(drop, &reload_of(op)->drops, struct drop, node) {
		export_release(drop->export);
		free(drop);
	}
	admin_op_take_result(op, result, error);
	plan(op);
}

static void locate_drops(struct reload *reload)
{
	struct daemon *daemon = reload->op.daemon;

	list_init(&reload->drops);
	export_table_for_each(export, &daemon->server.exports) {
		if (!is_dropped(reload, export))
			continue;

		struct drop *drop = allocate(sizeof(*drop));

		drop->export = export;
		export_hold(export);
		list_append(&reload->drops, &drop->node);
	}
	blocking_call_start(&reload->op.blocking, daemon->service.main_loop, locate_work,
			    locate_done);
}

static int read_work(struct blocking_call *call, struct error *error)
{
	struct reload *reload = reload_of(admin_op_of(call));
	const struct daemon *daemon = reload->op.daemon;
	const struct daemon_settings *settings = &daemon->settings;
	int err = 0;

	if (reload->config != NULL) {
		settings = &reload->config->settings;
		err = config_load(reload->config, error);
	}
	if (err == 0)
		err = apply_config_check_daemon(daemon, settings, error);
	if (err == 0)
		err = security_load(&settings->security, false, &reload->keyring, error);
	return err;
}

static void read_done(struct blocking_call *call, int result, const struct error *error)
{
	struct admin_op *op = admin_op_of(call);

	admin_op_take_result(op, result, error);
	if (op->result == 0 && reload_of(op)->config != NULL)
		locate_drops(reload_of(op));
	else
		plan(op);
}

static void notify_reloading(void)
{
	char state[64];

	text_format(state, sizeof(state), "RELOADING=1\nMONOTONIC_USEC=%" PRIu64,
		    clock_now() / MICROSECOND);
	service_notify(state);
}

static void start_reload(struct admin_op *op)
{
	struct daemon *daemon = op->daemon;

	if (!server_is_stopping(&daemon->server))
		notify_reloading();
	reload_of(op)->config = daemon->origin != NULL ? config_create(daemon->origin) : NULL;
	blocking_call_start(&op->blocking, daemon->service.main_loop, read_work, read_done);
}

static bool has_waiting_reload(struct daemon *daemon)
{
	list_for_each(op, &daemon->config_ops, struct admin_op, queue_node)
		if (op->start == start_reload)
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
	if (call == NULL && (server_is_stopping(&daemon->server) || has_waiting_reload(daemon)))
		return;

	struct reload *reload = allocate(sizeof(*reload));

	admin_op_begin(&reload->op, daemon, call);
	admin_op_enqueue(&reload->op, start_reload);
}
