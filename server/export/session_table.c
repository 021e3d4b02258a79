#include "server/export/session_table.h"

static uint64_t now(const struct session_table *table)
{
	return loop_now(table->host.env->world.main_loop);
}

static bool has_conns(const struct session *session)
{
	return !list_is_empty(&session_info(session)->conns);
}

static bool is_held(const struct session_table *table, const struct lease *lease)
{
	return lease_time_left(lease, now(table)) > 0;
}

struct session *session_table_find(const struct session_table *table, const struct id *id)
{
	session_for_each(session, &table->sessions) {
		const struct session_info *info = session_info(session);

		if (info->state != SESSION_ENDED && id_equal(&info->claim.session, id))
			return session;
	}
	return NULL;
}

/* Eviction. */

static int explain_eviction(struct error *error)
{
	return error_set_reason(
		error, REASON_EVICTED,
		"the server's operator has evicted this client; unmount and attach afresh");
}

static int check_not_evicted(const struct session_table *table, const struct id *id,
			     struct error *error)
{
	for (unsigned i = 0; i < min_u64(table->eviction_count, EVICTIONS_KEPT); i++)
		if (id_equal(&table->evicted[i], id))
			return explain_eviction(error);
	return 0;
}

bool session_table_evict(struct session_table *table, const struct id *id)
{
	struct session *session = session_table_find(table, id);
	struct error error;

	if (session == NULL)
		return false;
	table->evicted[table->eviction_count++ % EVICTIONS_KEPT] = *id;
	explain_eviction(&error);
	session_evict(session, &error);
	return true;
}

/* Admission. */

/* A client that reconnects, or restarts with its lease token, takes no further place. */
static bool is_counted_already(const struct session_table *table,
			       const struct session_request *request)
{
	session_for_each(session, &table->sessions) {
		const struct session_info *info = session_info(session);
		bool is_same_writer = request->is_writer && info->is_writer &&
				      id_equal(&request->claim.token, &info->claim.token);

		if (has_conns(session) &&
		    (is_same_writer || id_equal(&request->claim.session, &info->claim.session)))
			return true;
	}
	return false;
}

static int check_client_limit(const struct session_table *table,
			      const struct session_request *request, struct error *error)
{
	const struct server_env *env = table->host.env;

	if (env->connected_count < env->settings.max_clients || is_counted_already(table, request))
		return 0;
	return error_set_reason(error, REASON_TOO_MANY_CLIENTS,
				"the server is at its limit of %u clients; stop one, or raise its "
				"--max-clients",
				env->settings.max_clients);
}

/* An export that is read-only or in memory has no history to compare the client's with. */
static int check_checkpoint(const struct session_table *table,
			    const struct session_request *request, struct error *error)
{
	if (!state_writer_has_file(table->state_writer) ||
	    export_state_includes(&table->state_writer->state, &request->seen))
		return 0;

	/* The lease may know a more exact cause. */
	int err = request->is_writer
			  ? lease_check_resume(table->host.leases, &request->claim, error)
			  : 0;

	if (err < 0)
		return err;
	return error_set_reason(
		error, REASON_STALE_HISTORY,
		"the server's history of this export lacks what this client has seen, as "
		"with a stale copy, a snapshot, or state that was restored or lost; check "
		"which image the server has, then unmount and attach afresh");
}

/* After a restart every lease has time left, so a reader that resumes goes by its mark instead. */
static int check_no_writer(const struct session_table *table, const struct session_request *request,
			   struct error *error)
{
	const struct lease *held = lease_find_held(table->host.leases, now(table));
	uint64_t mark = session_host_reader_mark(&table->host);

	if (wire_mark_has_risen(request->claim.epoch, mark))
		return wire_explain_risen_mark(error);
	if (held == NULL ||
	    (request->claim.epoch == mark && table->host.leases->connected_count == 0))
		return 0;
	return error_set_reason(
		error, REASON_WRITER_PRESENT,
		"%s writes to this export, so reads could mix old and new data; stop it or read a "
		"snapshot, or use --wait or --shared",
		held->claim.holder);
}

static int take_lease(struct session_table *table, struct session_request *request,
		      unsigned writers_max, struct error *error)
{
	struct state_writer *state_writer = table->state_writer;
	struct lease_table *leases = table->host.leases;
	bool is_takeover =
		request->is_takeover && lease_may_take_over(leases, &request->claim.session);
	struct lease_terms terms = {writers_max, is_takeover, now(table)};
	const struct lease *held = lease_find(leases, &request->claim);
	bool is_saved = held != NULL && held->claim.duration == request->claim.duration;
	/* Only with no writer present can a reader have been given the present mark. */
	bool is_admission =
		state_writer->branch_version == 0 || lease_find_held(leases, now(table)) == NULL;
	int err = lease_grant(leases, &request->claim, &terms, error);

	if (err < 0)
		return err;

	struct lease *lease = lease_find(leases, &request->claim);

	leases->admissions += is_admission;
	/* The first writer starts a branch of the history, which any older copy of it lacks. */
	if (state_writer->branch_version == 0)
		state_writer_add_checkpoint(state_writer, &table->host.export->instance);
	else if (!is_saved || is_admission)
		state_writer_save(state_writer);
	if (!is_saved)
		lease->version = state_writer->version;
	if (is_admission)
		table->admission_version = state_writer->version;
	request->state_version = max_u64(lease->version, table->admission_version);
	return 0;
}

int session_table_admit(struct session_table *table, struct session_request *request,
			unsigned writers_max, struct error *error)
{
	struct session *session = session_table_find(table, &request->claim.session);
	int err = check_not_evicted(table, &request->claim.session, error);

	if (err == 0 && session != NULL)
		err = session_check_request(session, request, error);
	if (err == 0)
		err = check_client_limit(table, request, error);
	if (err == 0)
		err = check_checkpoint(table, request, error);
	if (err == 0 && request->excludes_writers)
		err = check_no_writer(table, request, error);
	if (err == 0 && request->is_writer)
		err = take_lease(table, request, writers_max, error);
	if (err < 0)
		return err;
	if (session == NULL)
		session = session_create(&table->host, &table->sessions);
	session_add_conn(session, request);
	return 0;
}

/* Closes the sessions that must give way to this one. Returns true once all their I/O has ended. */
static bool fence_displaced(struct session_table *table, const struct session *session)
{
	bool are_gone = true;

	if (!session_info(session)->is_writer && !session_info(session)->excludes_writers)
		return true;
	session_for_each(other, &table->sessions)
		if (other != session && session_yield_to(other, session))
			are_gone = false;
	return are_gone;
}

void session_table_review(struct session_table *table)
{
	session_for_each(session, &table->sessions) {
		session_review(session);
		/* Durable first: a takeover that cannot be saved must not disturb anybody. */
		if (session_is_ready_to_open(session, table->state_writer->saved_version) &&
		    fence_displaced(table, session))
			session_open_conns(session);
		if (session_info(session)->state == SESSION_ENDED) {
			session_add_stats(session, &table->ended_stats, io_stats_merge);
			session_destroy(session);
		}
	}
}

int session_table_limit_writers(struct session_table *table, unsigned limit, struct error *error)
{
	struct lease_table *writers = table->host.leases;
	unsigned held_count = 0;

	for (unsigned i = 0; i < writers->count; i++)
		held_count += is_held(table, &writers->leases[i]);
	if (held_count > limit)
		return error_set(
			error, -EBUSY,
			"%u clients hold a writer's lease on '%s'; detach or evict all but "
			"%u, then use 'set --writers'",
			held_count, table->host.export->name, limit);
	/* An expired lease could still be resumed, and would then exceed the limit. */
	for (unsigned i = writers->count; i-- > 0 && writers->count > limit;) {
		if (!is_held(table, &writers->leases[i])) {
			lease_remove(writers, &writers->leases[i]);
			state_writer_save(table->state_writer);
		}
	}
	return 0;
}

/* Questions. */

bool session_table_has_conns(const struct session_table *table)
{
	session_for_each(session, &table->sessions)
		if (has_conns(session))
			return true;
	return false;
}

const char *session_table_any_user(const struct session_table *table)
{
	const struct lease *held = lease_find_held(table->host.leases, now(table));

	session_for_each(session, &table->sessions)
		if (session_info(session)->state == SESSION_CONNECTED)
			return session_info(session)->claim.holder;
	return held != NULL ? held->claim.holder : NULL;
}

uint64_t session_table_oldest_request(const struct session_table *table)
{
	uint64_t oldest = FOREVER;

	session_for_each(session, &table->sessions)
		oldest = min_u64(oldest, session_oldest_request(session));
	return oldest;
}

void session_table_add_stats(const struct session_table *table, struct io_stats *sum,
			     io_stats_adder *add)
{
	add(sum, &table->ended_stats);
	session_for_each(session, &table->sessions)
		session_add_stats(session, sum, add);
}

void session_table_start(struct session_table *table)
{
	struct lease_table *writers = table->host.leases;

	writers->confirmed_epoch = writers->epoch;
	writers->confirmed_admissions = writers->admissions;
	for (unsigned i = 0; i < writers->count; i++)
		session_restore(&table->host, &table->sessions, &writers->leases[i]);
}

void session_table_clear(struct session_table *table)
{
	session_for_each(session, &table->sessions)
		session_destroy(session);
}
