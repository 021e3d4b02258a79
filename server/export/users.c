/* Who uses an export, and how many may write to it. */
#include "common/base/log.h"
#include "server/session/conn.h"

static bool is_held(const struct export *export, const struct lease *lease)
{
	return lease_time_left(lease, loop_now(export->server->world.main_loop)) > 0;
}

const char *export_any_user(const struct export *export)
{
	const struct lease_table *writers = &export->export_state.writers;

	list_for_each(conn, &export->conns, struct conn, export_node)
		if (conn->state < CONN_PARTING)
			return conn_name(conn);
	for (unsigned i = 0; i < writers->count; i++)
		if (is_held(export, &writers->leases[i]))
			return writers->leases[i].claim.holder;
	return NULL;
}

bool export_has_session(const struct export *export, const struct id *session)
{
	list_for_each(conn, &export->conns, struct conn, export_node)
		if (id_equal(&conn->claim.session, session))
			return true;
	return false;
}

int export_set_writers(struct export *export, unsigned limit, struct error *error)
{
	struct lease_table *writers = &export->export_state.writers;
	unsigned held_count = 0;

	for (unsigned i = 0; i < writers->count; i++)
		held_count += is_held(export, &writers->leases[i]);
	if (held_count > limit)
		return error_set(
			error, -EBUSY,
			"%u clients hold a writer's lease on '%s'; detach or evict all but "
			"%u, then use 'set --writers'",
			held_count, export->name, limit);
	/* A lease that has run out could still be resumed, beside the others. */
	for (unsigned i = writers->count; i-- > 0 && writers->count > limit;) {
		if (!is_held(export, &writers->leases[i])) {
			lease_remove(writers, &writers->leases[i]);
			export_save_state(export);
		}
	}
	if (limit != export->writers)
		log_info("%s: the limit of writers is now %u", export->name, limit);
	export->writers = limit;
	return 0;
}
