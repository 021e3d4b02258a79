#include "server/admin/apply_config.h"

#include <string.h>

#include "server/session/conn.h"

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

int apply_config_check_daemon(const struct daemon *daemon, const struct daemon_settings *settings,
			      struct error *error)
{
	const struct daemon_settings *now = &daemon->settings;
	struct daemon_settings wish = *settings;

	daemon_fill_in_defaults(&wish);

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
	const char *source = settings->backend.source;

	/* Memory of another size is what the file says after a `resize`. */
	if (!texts_differ(export->source, source) ||
	    (export->dies_with_server && source_is_memory(source)))
		return 0;
	return error_set(error, -EINVAL,
			 "'%s' serves another source, %s; if it is the same, write it so; else "
			 "'remove' it and reload, or restart the server",
			 export->name, export->source);
}

void apply_config_daemon(struct admin_op *op, const struct daemon_settings *settings)
{
	const struct daemon_settings *now = &op->daemon->settings;
	struct daemon_settings wish = *settings;

	daemon_fill_in_defaults(&wish);

	const struct difference differences[] = {
		{"workers", now->worker_count != wish.worker_count},
		{"max-buffers", now->max_buffers != wish.max_buffers},
		{"poll", now->poll != wish.poll},
		{"run", texts_differ(now->service.run, wish.service.run)},
		{"pidfile", texts_differ(now->service.pidfile, wish.service.pidfile)},
		{"control", texts_differ(now->service.control, wish.service.control)},
		{"state-dir", texts_differ(now->service.state_dir, wish.service.state_dir)},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(differences); i++)
		if (differences[i].is_there)
			admin_op_note(op, "%s keeps its old value; restart the server to change it",
				      differences[i].name);
	op->daemon->server.settings.max_clients = wish.max_clients;
}

/* A reload for another reason must not undo `set` in the middle of a migration. */
static void apply_writers(struct admin_op *op, struct export *export, unsigned writers)
{
	struct error error;

	if (writers == export->config_writers)
		return;
	if (export_set_writers(export, writers, &error) == 0)
		export->config_writers = writers;
	else
		admin_op_note(op, "%s", error.text);
}

void apply_config_export(struct admin_op *op, struct export *export,
			 const struct export_settings *settings)
{
	const struct backend_settings *wish = &settings->backend;
	struct id given_id = id_of_text(wish->id != NULL ? wish->id : "");
	const struct difference differences[] = {
		{"source", texts_differ(export->source, wish->source)},
		{"id", !id_equal(&export->given_id, &given_id)},
		{"data-path", export->data_path != wish->data_path},
		{"cache", export->cache != wish->cache},
		{"read-only", export->backend->is_read_only && !wish->is_read_only},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(differences); i++)
		if (differences[i].is_there)
			admin_op_note(
				op,
				"%s: %s keeps its old value; remove the export and reload, or "
				"restart the server",
				export->name, differences[i].name);
	if (wish->size > atomic_load(&export->backend->size))
		admin_op_note(op, "%s: size only creates a missing file; use 'resize' to grow it",
			      export->name);
	export->access = settings->access;
	export->is_read_only = export->backend->is_read_only || wish->is_read_only;
	export->origin = EXPORT_FROM_CONFIG;
	apply_writers(op, export, settings->writers);
}

static bool keeps_key(const struct keyring *before, const struct keyring *after,
		      const char *identity)
{
	const struct key *was = keyring_find(before, identity, strlen(identity));
	const struct key *is = keyring_find(after, identity, strlen(identity));

	return was != NULL && is != NULL && was->secret_size == is->secret_size &&
	       memcmp(was->secret, is->secret, was->secret_size) == 0;
}

static int check_conn(const struct conn *conn, const struct keyring *before,
		      const struct keyring *after, struct error *error)
{
	if (conn->state == CONN_AUTHENTICATING)
		return error_set_reason(error, REASON_KEYS_RELOADED,
					"the server has read its keys anew; try again");
	if (conn->state > CONN_AUTHENTICATING && after != NULL &&
	    !keeps_key(before, after, conn->identity))
		return error_set_reason(
			error, REASON_KEY_REJECTED,
			"the server no longer accepts this key; get a new one from it");
	if (conn->export != NULL &&
	    conn_access_grade(conn, conn->export) < (conn->is_writer ? ACCESS_WRITE : ACCESS_READ))
		return error_set_reason(
			error, REASON_NOT_ALLOWED,
			"this client may no longer %s '%s'; check the server's read-only "
			"and allow",
			conn->is_writer ? "write to" : "open", conn->export->name);
	return 0;
}

void apply_config_keyring(struct daemon *daemon, struct keyring *keyring)
{
	struct error error;

	list_for_each(conn, &daemon->server.conns, struct conn, server_node) {
		int err = conn->state < CONN_PARTING
				  ? check_conn(conn, daemon->keyring, keyring, &error)
				  : 0;

		if (err < 0)
			conn_dismiss(conn, err, &error);
	}
	keyring_destroy(daemon->keyring);
	daemon->keyring = keyring;
	daemon->server.settings.keyring = keyring;
}
