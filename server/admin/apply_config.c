#include "server/admin/apply_config.h"

#include <string.h>

struct difference {
	const char *name;
	bool is_there;
};

static bool addresses_differ(const struct listen_addresses *a, const struct listen_addresses *b)
{
	bool differ = a->count != b->count;

	for (unsigned i = 0; i < a->count && !differ; i++)
		differ = texts_differ(address_text(&a->addresses[i]).text,
				      address_text(&b->addresses[i]).text);
	return differ;
}

int apply_config_check_daemon(const struct daemon *daemon, const struct daemon_settings *settings,
			      struct error *error)
{
	const struct daemon_settings *now = &daemon->settings;
	struct daemon_settings wish = *settings;

	daemon_settings_fill_in(&wish);

	const struct difference differences[] = {
		{"listen", addresses_differ(&now->listen, &wish.listen)},
		{"no-auth", now->security.no_auth != wish.security.no_auth},
		{"encrypt", now->security.encrypt != wish.security.encrypt},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(differences); i++)
		if (differences[i].is_there)
			return error_set(error, -EINVAL,
					 "%s has changed, and the other settings may rely on that; "
					 "restart the server, or undo the change",
					 differences[i].name);
	return 0;
}

int apply_config_check_export(const struct export *export, const struct export_settings *settings,
			      struct error *error)
{
	const struct export_info *info = export_info(export);
	const char *source = settings->backend.source;

	/* After a `resize` of a memory export, the file may rightly give the new size. */
	if (!texts_differ(info->source, source) || (info->is_memory && source_is_memory(source)))
		return 0;
	return error_set(error, -EINVAL,
			 "'%s' serves another source, %s; if it is the same, write it so; else "
			 "'remove' it and reload, or restart the server",
			 info->name, info->source);
}

void apply_config_daemon(struct admin_op *op, const struct daemon_settings *settings)
{
	const struct daemon_settings *now = &op->daemon->settings;
	struct daemon_settings wish = *settings;

	daemon_settings_fill_in(&wish);

	const struct difference differences[] = {
		{"workers", now->worker_count != wish.worker_count},
		{"max-buffers", now->max_buffers != wish.max_buffers},
		{"pin-budget", now->pin_budget != wish.pin_budget},
		{"poll", now->poll != wish.poll},
		{"cpus", texts_differ(now->cpus, wish.cpus)},
		{"run", texts_differ(now->service.run, wish.service.run)},
		{"pidfile", texts_differ(now->service.pidfile, wish.service.pidfile)},
		{"control", texts_differ(now->service.control, wish.service.control)},
		{"state-dir", texts_differ(now->service.state_dir, wish.service.state_dir)},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(differences); i++)
		if (differences[i].is_there)
			admin_op_note(op, "%s keeps its old value; restart the server to change it",
				      differences[i].name);
	op->daemon->server.env.settings.max_clients = wish.max_clients;
}

/*
 * Applies only what the file has changed, so that a reload for another reason does not undo `set`.
 * What fails keeps its old configured value, so that the next reload tries it again.
 */
static void apply_live_settings(struct admin_op *op, struct export *export,
				const struct export_settings *settings)
{
	const struct configured_settings *before = &export_info(export)->configured;
	bool is_new_in_file = export_info(export)->origin != EXPORT_FROM_CONFIG;
	struct export_settings taken = *settings;
	struct error error;

	if (is_new_in_file || !access_rules_equal(&settings->access, &before->access))
		export_set_access(export, &settings->access);
	if (!rate_limits_equal(&settings->limits, &before->limits) &&
	    export_set_limits(export, &settings->limits, &error) < 0) {
		admin_op_note(op, "%s", error.text);
		taken.limits = before->limits;
	}
	if (settings->writers != before->writers &&
	    export_set_writers(export, settings->writers, &error) < 0) {
		admin_op_note(op, "%s", error.text);
		taken.writers = before->writers;
	}
	export_note_config(export, &taken);
}

void apply_config_export(struct admin_op *op, struct export *export,
			 const struct export_settings *settings)
{
	const struct backend_settings *wish = &settings->backend;
	const struct export_info *info = export_info(export);
	const struct backend *backend = export_backend(export);
	const struct difference differences[] = {
		{"source", texts_differ(info->source, wish->source)},
		{"id", texts_differ(info->given_id, wish->id)},
		{"data-path", info->data_path != wish->data_path},
		{"cache", info->cache != wish->cache},
		{"read-only", backend->is_read_only && !wish->is_read_only},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(differences); i++)
		if (differences[i].is_there)
			admin_op_note(
				op,
				"%s: %s keeps its old value; remove the export and reload, or "
				"restart the server",
				info->name, differences[i].name);
	if (wish->size > atomic_load(&backend->size))
		admin_op_note(op, "%s: size only creates a missing file; use 'resize' to grow it",
			      info->name);
	export_set_read_only(export, wish->is_read_only);
	apply_live_settings(op, export, settings);
}

void apply_config_keyring(struct daemon *daemon, struct keyring *keyring)
{
	server_recheck_clients(&daemon->server, keyring);
	keyring_destroy(daemon->keyring);
	daemon->keyring = keyring;
}
