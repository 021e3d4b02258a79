#include "client/session/session.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/session/resume.h"
#include "client/session/volume.h"
#include "common/base/log.h"
#include "common/base/quantity.h"

/* Settings. */

enum {
	/* Below this, a queue fewer costs less speed than a smaller pool. */
	POOL_BYTES_AMPLE = 4 << 20,
};

void client_session_settings_init(struct client_session_settings *settings)
{
	char host[HOST_NAME_MAX + 1] = "";

	*settings = (struct client_session_settings){
		.reconnect_timeout = RECONNECT_TIMEOUT_DEFAULT,
		.queue_count = 1,
		.queue_depth = QUEUE_DEPTH_DEFAULT,
		.queue_params = wire_io_queue_params,
	};
	gethostname(host, sizeof(host) - 1);
	text_format(settings->holder, sizeof(settings->holder), "%s (pid %d)", host, getpid());
}

static int resolve_source(const char *text, struct sockaddr_storage *socket, struct error *error)
{
	struct address address = {0};
	size_t length = strlen(text);
	int bracket = text[0] == '[' && text[length - 1] == ']';

	text_format(address.host, sizeof(address.host), "%.*s", (int)length - 2 * bracket,
		    text + bracket);
	return address_resolve(&address, socket, error);
}

int destination_init(struct destination *destination, const struct address *address,
		     const char *source, int tos, const struct keyring *keyring,
		     struct error *error)
{
	*destination = (struct destination){
		.address = *address,
		.transport = transport_of(address->kind),
		.keyring = keyring,
		.route.tos = tos,
	};
	return source != NULL ? resolve_source(source, &destination->route.source, error) : 0;
}

/* Each RDMA path pins its own messages, and every pool once more. */
static uint64_t pinned_bytes(const struct client_session_settings *settings)
{
	uint64_t queue_bytes = settings->pool_bytes + QUEUE_SCRATCH_BYTES +
			       queue_params_pinned_bytes(&settings->queue_params);
	uint64_t total = 0;

	for (unsigned i = 0; i < settings->path_count; i++)
		if (settings->destinations[i].transport->pins_memory)
			total += queue_params_pinned_bytes(&wire_control_params) +
				 settings->queue_count * queue_bytes;
	return total;
}

static bool shrink_buffers(struct client_session_settings *settings)
{
	bool is_lean = settings->pool_bytes <= POOL_BYTES_AMPLE;

	if (is_lean && settings->queue_count > 1 && !settings->needs_all_queues)
		settings->queue_count--;
	else if (is_lean &&
		 settings->queue_params.message_bytes > wire_io_queue_params_min.message_bytes)
		settings->queue_params = wire_io_queue_params_min;
	else if (settings->pool_bytes / 2 >= VOLUME_POOL_BYTES_MIN)
		settings->pool_bytes /= 2;
	else
		return false;
	return true;
}

int client_session_settings_fit_memlock(struct client_session_settings *settings,
					struct error *error)
{
	uint64_t others_bytes = host_pinned_bytes();
	uint64_t limit = host_pinnable_bytes() - min_u64(host_pinnable_bytes(), others_bytes);
	uint64_t extra_bytes = others_bytes + MEMLOCK_RESERVE_BYTES;
	uint64_t wished_bytes = pinned_bytes(settings);

	if (wished_bytes <= limit)
		return 0;
	while (pinned_bytes(settings) > limit)
		if (!shrink_buffers(settings))
			return error_set(error, -ENOMEM,
					 "RDMA needs %s of locked memory and the memlock limit is "
					 "%s; " MEMLOCK_ADVICE,
					 size_text(pinned_bytes(settings) + extra_bytes).text,
					 size_text(host_memlock_limit()).text);
	log_warning(
		"using smaller buffers, %u x %s, since full speed needs %s and the memlock limit "
		"is %s; " MEMLOCK_ADVICE,
		settings->queue_count, size_text(settings->pool_bytes).text,
		size_text(wished_bytes + extra_bytes).text, size_text(host_memlock_limit()).text);
	return 0;
}

int client_session_settings_keep_record(struct client_session_settings *settings, const char *path,
					struct error *error)
{
	return resume_record_map(path, settings->queue_count * settings->queue_depth,
				 &settings->record, error);
}

/* The session. */

#define LEAVE_TIMEOUT (2 * SECOND)

#define TO(state) BIT(CLIENT_SESSION_##state)

static const unsigned may_follow[] = {
	[CLIENT_SESSION_STARTING] = TO(LIVE) | TO(FAILED) | TO(LEAVING) | TO(CLOSING),
	[CLIENT_SESSION_LIVE] = TO(RECONNECTING) | TO(FAILED) | TO(LEAVING) | TO(CLOSING),
	[CLIENT_SESSION_RECONNECTING] = TO(LIVE) | TO(FAILED) | TO(LEAVING) | TO(CLOSING),
	[CLIENT_SESSION_FAILED] = TO(CLOSING),
	[CLIENT_SESSION_LEAVING] = TO(FAILED) | TO(CLOSING),
	[CLIENT_SESSION_CLOSING] = TO(FAILED) | TO(DRAINING),
	[CLIENT_SESSION_DRAINING] = TO(STOPPED),
	[CLIENT_SESSION_STOPPED] = 0,
};

struct client_session {
	struct client_session_settings settings;
	struct client_session_world world;

	enum client_session_state state;
	uint64_t deadline; /* of the state */
	struct timer timer;
	struct task review;
	enum client_session_state shown_state; /* `state`, but it stays as it was during a stop */
	uint64_t since;                        /* when shown_state began */
	int last_code;
	struct error last_error;
	uint64_t reconnect_count;

	struct volume volume;
	struct queue_set queues;
	struct multipath multipath;
	struct negotiation negotiation;
	struct buffer_table buffers;
	bool is_registering;
	struct task *announced; /* while the server has yet to confirm a restart */

	struct task *stopped; /* NULL until a stop is asked for */
	bool keeps_lease;
	bool is_lease_free;
};

static uint64_t now_of(const struct client_session *session)
{
	return loop_now(session->world.main_loop);
}

/* Events only note what has happened. review() then decides, once for all events of a turn. */
static void review_soon(void *context)
{
	struct client_session *session = context;

	loop_defer(session->world.main_loop, &session->review);
}

static bool may_connect(const struct client_session *session)
{
	return session->state < CLIENT_SESSION_FAILED;
}

static bool is_up(const struct client_session *session)
{
	return multipath_up_count(&session->multipath) > 0;
}

static bool is_dirty(const struct client_session *session)
{
	return resume_check_is_dirty(&session->negotiation.resume_check);
}

static bool is_overdue(const struct client_session *session)
{
	return now_of(session) >= session->deadline;
}

/* Changing state. */

static void on_deadline(struct timer *timer)
{
	review_soon(container_of(timer, struct client_session, timer));
}

static void set_deadline(struct client_session *session, uint64_t start, uint64_t timeout)
{
	session->deadline = time_add(start, timeout);
	timer_stop(&session->timer);
	if (timeout != FOREVER)
		timer_start(&session->timer, session->world.main_loop,
			    session->deadline - min_u64(session->deadline, now_of(session)));
}

static void announce_change(struct client_session *session)
{
	if (session->world.events->changed != NULL)
		session->world.events->changed(session->world.context);
}

static void announce_start(struct client_session *session)
{
	bool has_failed = session->state == CLIENT_SESSION_FAILED;

	multipath_log_failures(&session->multipath, has_failed ? &session->last_error : NULL);
	session->world.events->started(session->world.context, has_failed ? session->last_code : 0,
				       &session->last_error);
}

static void show_state(struct client_session *session)
{
	bool is_start = session->shown_state == CLIENT_SESSION_STARTING;

	session->shown_state = session->state;
	session->since = now_of(session);
	if (!is_start)
		announce_change(session);
	else if (session->stopped == NULL)
		announce_start(session);
}

static void enter(struct client_session *session, enum client_session_state state)
{
	uint64_t timeout = FOREVER;

	assert(may_follow[session->state] & BIT(state));
	session->state = state;
	if (state == CLIENT_SESSION_RECONNECTING) {
		timeout = session->settings.reconnect_timeout;
	} else if (state == CLIENT_SESSION_LEAVING) {
		timeout = LEAVE_TIMEOUT;
		multipath_free_lease(&session->multipath);
	} else if (state == CLIENT_SESSION_FAILED || state == CLIENT_SESSION_CLOSING) {
		target_check_end(&session->negotiation.target_check);
		multipath_stop(&session->multipath);
		queue_set_fail(&session->queues);
	} else if (state == CLIENT_SESSION_DRAINING) {
		queue_set_stop(&session->queues);
	}
	set_deadline(session, now_of(session), timeout);
	if (state <= CLIENT_SESSION_FAILED)
		show_state(session);
}

static void note_failure(struct client_session *session, int code, const struct error *error)
{
	session->last_code = code;
	session->last_error = *error;
}

void client_session_fail(struct client_session *session, int code, const struct error *error)
{
	if (session->shown_state == CLIENT_SESSION_FAILED ||
	    session->state >= CLIENT_SESSION_DRAINING)
		return;
	note_failure(session, code, error);
	if (session->shown_state != CLIENT_SESSION_STARTING)
		log_error("%s: I/O fails from now on: %s", session->volume.name, error->text);
	review_soon(session);
	enter(session, CLIENT_SESSION_FAILED);
}

/* Deciding. */

static enum log_level level_of(const struct error *error)
{
	return error->class == ERROR_STOPPED ? LOG_LEVEL_INFO : LOG_LEVEL_WARNING;
}

/* A successor's users are waiting, so like a reconnect it waits for a setting to be mended. */
static bool is_start_hopeless(const struct client_session *session)
{
	unsigned passing = BIT(ERROR_RETRY) | BIT(ERROR_STOPPED) |
			   (session->settings.is_successor ? BIT(ERROR_DENIED) : 0);

	return multipath_is_hopeless(&session->multipath, is_overdue(session) ? 0 : passing);
}

static void review_starting(struct client_session *session)
{
	if (is_up(session))
		enter(session, CLIENT_SESSION_LIVE);
	else if (is_start_hopeless(session))
		client_session_fail(session, session->last_code, &session->last_error);
}

static void review_live(struct client_session *session)
{
	if (is_up(session))
		return;
	log_limited(level_of(&session->last_error),
		    "%s: reconnecting for up to %s, while I/O waits: %s", session->volume.name,
		    duration_text(session->settings.reconnect_timeout).text,
		    session->last_error.text);
	enter(session, CLIENT_SESSION_RECONNECTING);
}

static void review_reconnecting(struct client_session *session)
{
	struct error error;

	if (is_up(session)) {
		log_limited(LOG_LEVEL_INFO, "%s: reconnected after %s", session->volume.name,
			    duration_text(now_of(session) - session->since).text);
		session->reconnect_count++;
		enter(session, CLIENT_SESSION_LIVE);
	} else if (is_overdue(session)) {
		int code = error_set_reason(
			&error, REASON_RECONNECT_TIMEOUT,
			"no path came back within the reconnect time-out of %s; unmount and attach "
			"afresh. The last failure was %s",
			duration_text(session->settings.reconnect_timeout).text,
			session->last_error.text);

		client_session_fail(session, code, &error);
	}
}

static void review_buffers(struct client_session *session)
{
	struct error error;
	int result = multipath_update_buffers(&session->multipath, &error);

	if (result == -EINPROGRESS)
		return;
	session->is_registering = false;
	session->world.events->registered(session->world.context, result, &error);
}

static bool has_left(const struct client_session *session)
{
	return session->is_lease_free || !is_up(session) || is_overdue(session);
}

static void review_stop(struct client_session *session)
{
	bool has_started = session->state != CLIENT_SESSION_STARTING;

	if (may_connect(session) && has_started && is_dirty(session))
		queue_set_flush(&session->queues);
	else if (may_connect(session))
		enter(session,
		      session->keeps_lease ? CLIENT_SESSION_CLOSING : CLIENT_SESSION_LEAVING);
	if (session->state == CLIENT_SESSION_FAILED ||
	    (session->state == CLIENT_SESSION_LEAVING && has_left(session)))
		enter(session, CLIENT_SESSION_CLOSING);
}

static void review(struct task *task)
{
	struct client_session *session = container_of(task, struct client_session, review);

	if (session->state == CLIENT_SESSION_STARTING)
		review_starting(session);
	else if (session->state == CLIENT_SESSION_LIVE)
		review_live(session);
	else if (session->state == CLIENT_SESSION_RECONNECTING)
		review_reconnecting(session);
	if (may_connect(session))
		negotiation_review(&session->negotiation,
				   session->keeps_lease || session->announced != NULL);
	multipath_maintain(&session->multipath, session->settings.reconnect_timeout);
	if (session->is_registering)
		review_buffers(session);
	if (session->announced != NULL && multipath_is_restart_announced(&session->multipath) &&
	    !lease_file_is_busy(&session->negotiation.lease_file)) {
		loop_defer(session->world.main_loop, session->announced);
		session->announced = NULL;
	}
	if (session->stopped != NULL)
		review_stop(session);
	if (session->state == CLIENT_SESSION_FAILED || session->state == CLIENT_SESSION_CLOSING)
		multipath_drop_fences(&session->multipath);
	if (session->state == CLIENT_SESSION_CLOSING && multipath_is_stopped(&session->multipath) &&
	    !queue_set_is_flushing(&session->queues) &&
	    !lease_file_is_busy(&session->negotiation.lease_file))
		enter(session, CLIENT_SESSION_DRAINING);
}

/* The events of connections. */

static bool is_choosing(void *context)
{
	const struct client_session *session = context;

	return !id_is_set(&session->negotiation.resume_check.export);
}

static int on_found(void *context, unsigned index, const struct found_export *found,
		    struct error *error)
{
	struct client_session *session = context;
	int err = negotiation_note_found(&session->negotiation, index, found, error);

	review_soon(session);
	if (err < 0 && target_check_is_open(&session->negotiation.target_check))
		client_session_fail(session, err, error);
	return err;
}

static void on_size(void *context, uint64_t size)
{
	struct client_session *session = context;

	review_soon(session);
	if (!resume_check_note_size(&session->negotiation.resume_check, size))
		return;
	atomic_store(&session->volume.size, size);
	if (session->shown_state == CLIENT_SESSION_STARTING)
		return;
	log_limited(LOG_LEVEL_INFO, "%s has grown to %s", session->volume.name,
		    size_text(size).text);
	announce_change(session);
}

static void on_checkpoint(void *context, const struct checkpoint *checkpoint)
{
	struct client_session *session = context;

	resume_check_note_checkpoint(&session->negotiation.resume_check, checkpoint);
}

static int on_opened(void *context, const struct open_request *request,
		     const struct opened_export *opened, struct error *error)
{
	struct client_session *session = context;
	int err = negotiation_note_opened(&session->negotiation, request, opened, error);

	/* The server has accepted our lease, so the target itself is the right one. */
	if (err < 0 && error->class == ERROR_LOST && !is_up(session))
		client_session_fail(session, err, error);
	if (err == 0)
		on_size(session, opened->size);
	return err;
}

static void on_writer_mark(void *context, uint64_t mark)
{
	struct client_session *session = context;

	resume_check_note_writer_mark(&session->negotiation.resume_check, mark);
}

static bool plan_check(void *context, struct sample_check *reads)
{
	struct client_session *session = context;

	return resume_check_plan_reads(&session->negotiation.resume_check, reads,
				       session->settings.queue_depth);
}

static int on_checked(void *context, const struct sample_check *reads, struct error *error)
{
	struct client_session *session = context;
	int err = resume_check_accept_contents(&session->negotiation.resume_check, reads, error);

	if (err < 0 && error->class == ERROR_LOST)
		client_session_fail(session, err, error);
	return err;
}

static void on_up(void *context, unsigned index)
{
	struct client_session *session = context;
	struct path *path = &session->multipath.paths[index];

	if (session->state == CLIENT_SESSION_LIVE)
		log_limited(LOG_LEVEL_INFO, "path %s is up", path_status(path).address.text);
	path_note_up(path);
	review_soon(session);
}

static void log_path_failure(const struct client_session *session,
			     const struct path_failure *failure)
{
	const struct error *error = &failure->error;

	if (session->state == CLIENT_SESSION_STARTING) {
		if (failure->is_news && !is_overdue(session) &&
		    (error->class != ERROR_DENIED || session->settings.is_successor))
			log_limited(LOG_LEVEL_INFO, "waiting for %s", error->text);
	} else if (is_up(session)) {
		if (failure->was_up || failure->is_news)
			log_limited(level_of(error), "path down: %s", error->text);
	} else if (!failure->was_up && failure->is_news) {
		log_limited(LOG_LEVEL_INFO, "still reconnecting: %s", error->text);
	}
}

static void on_failed(void *context, unsigned index, int code, const struct error *cause)
{
	struct client_session *session = context;
	struct path *path = &session->multipath.paths[index];
	struct path_failure failure = path_note_failure(path, code, cause);

	review_soon(session);
	/* No other instance is adopted while a connection is open, so ours is the one that synced.
	 */
	if (cause->class == ERROR_STOPPED && failure.was_up)
		session->negotiation.resume_check.is_synced_by_stop = true;
	if (!may_connect(session)) {
		path_stop(path);
		return;
	}
	target_check_note_failure(&session->negotiation.target_check, index);
	note_failure(session, code, &failure.error);
	/* Not if this target has never worked, or another still does: then this one may be wrong.
	 */
	if (cause->class == ERROR_LOST &&
	    (failure.was_up || (failure.has_been_up && !is_up(session))))
		client_session_fail(session, code, &failure.error);
	else
		log_path_failure(session, &failure);
}

static void on_closed(void *context, unsigned index)
{
	struct client_session *session = context;

	multipath_note_closed(&session->multipath, index);
	review_soon(session);
}

static void on_fenced(void *context, uint64_t generation)
{
	struct client_session *session = context;

	multipath_confirm_fence(&session->multipath, generation);
	review_soon(session);
}

static void on_lease_freed(void *context)
{
	struct client_session *session = context;

	session->is_lease_free = true;
	review_soon(session);
}

static void on_writes_lost(void *context, int code, const struct error *error)
{
	client_session_fail(context, code, error);
}

/* The events of the lease file and the queues. */

static void on_lease_file_done(void *context, int result, const struct error *error)
{
	review_soon(context);
	if (result < 0)
		client_session_fail(context, result, error);
}

static void on_idle(void *context)
{
	struct client_session *session = context;

	if (session->state == CLIENT_SESSION_LIVE && is_dirty(session))
		queue_set_flush(&session->queues);
}

static void on_flushed(void *context, int result)
{
	struct client_session *session = context;
	struct error error;

	review_soon(session);
	if (result < 0 && session->stopped != NULL && may_connect(session))
		client_session_fail(
			session,
			error_set(&error, -EIO, "the last flush failed; check the server's log"),
			&error);
}

static void on_queues_stopped(void *context)
{
	struct client_session *session = context;

	enter(session, CLIENT_SESSION_STOPPED);
	loop_defer(session->world.main_loop, session->stopped);
}

/* The owner's calls. */

static void start_negotiation(struct client_session *session)
{
	struct lease_file_setup lease_setup = {
		.main_loop = session->world.main_loop,
		.state_store = session->world.state_store,
		.is_resume =
			id_is_set(&session->settings.resume) && !session->settings.defers_lease,
		.resume_epoch = session->settings.resume_epoch,
		.done = on_lease_file_done,
		.context = session,
	};

	session->negotiation.settings = &session->settings;
	session->negotiation.multipath = &session->multipath;
	session->negotiation.volume = &session->volume;
	negotiation_start(&session->negotiation, &lease_setup, &session->review);
}

static int start_queues(struct client_session *session, struct error *error)
{
	static const struct queue_set_events events = {on_idle, on_flushed, on_queues_stopped};
	const struct client_session_settings *settings = &session->settings;
	struct queue_setup setup = {
		.main_loop = session->world.main_loop,
		.pool_bytes = settings->pool_bytes,
		.depth = settings->queue_depth,
		.policy = settings->policy,
		.flush_tracker = &session->negotiation.resume_check.flush_tracker,
		.sampler.samples = &session->negotiation.resume_check.samples,
	};
	int err = 0;

	queue_set_init(&session->queues, setup.main_loop, &events, session);
	for (unsigned i = 0; i < settings->queue_count && err == 0; i++) {
		setup.loop = session->world.workers[i];
		setup.sampler.writes = &setup.sampler.samples->table->writes[i * setup.depth];
		err = queue_set_add(&session->queues, &setup, &session->volume, error);
	}
	return err;
}

static void start_paths(struct client_session *session)
{
	static const struct client_conn_events events = {
		.is_choosing = is_choosing,
		.found = on_found,
		.opened = on_opened,
		.plan_check = plan_check,
		.checked = on_checked,
		.up = on_up,
		.pong = on_size,
		.checkpoint = on_checkpoint,
		.writer_mark = on_writer_mark,
		.fenced = on_fenced,
		.lease_freed = on_lease_freed,
		.writes_lost = on_writes_lost,
		.buffers_updated = review_soon,
		.failed = on_failed,
		.closed = on_closed,
	};
	struct client_conn_setup setup = {
		.main_loop = session->world.main_loop,
		.queues = session->queues.queues,
		.buffers = &session->buffers,
		.events = &events,
		.context = session,
	};

	multipath_start(&session->multipath, &session->settings, &setup);
}

int client_session_start(const struct client_session_settings *settings,
			 const struct client_session_world *world, struct client_session **started,
			 struct error *error)
{
	struct client_session *session = allocate(sizeof(*session));

	assert(settings->queue_depth <= WIRE_DEPTH_MAX);
	session->settings = *settings;
	session->world = *world;
	session->since = now_of(session);
	session->timer.expired = on_deadline;
	session->review.run = review;
	start_negotiation(session);

	int err = start_queues(session, error);

	if (err < 0) {
		client_session_destroy(session, error);
		return err;
	}
	set_deadline(session, session->since,
		     settings->is_successor ? settings->reconnect_timeout : settings->wait);
	start_paths(session);
	review_soon(session);
	*started = session;
	return 0;
}

struct volume *client_session_volume(struct client_session *session)
{
	return &session->volume;
}

static const char *export_name_of(const struct client_session *session)
{
	const char *name = session->volume.name;

	return name[0] != '\0' ? name : session->settings.export_names[0];
}

struct client_session_status client_session_status(const struct client_session *session)
{
	const struct lease_state *lease = lease_file_state(&session->negotiation.lease_file);
	struct client_session_status status = {
		.state = session->shown_state,
		.since = session->since,
		.last_code = session->last_code,
		.last_error = &session->last_error,
		.id = session->negotiation.session_id,
		.export_name = export_name_of(session),
		.epoch = session->negotiation.resume_check.epoch,
		.lease_file = lease != NULL ? lease->file->place : NULL,
		.is_dirty = is_dirty(session),
		.is_synced_by_stop = session->negotiation.resume_check.is_synced_by_stop,
		.reconnect_timeout = session->settings.reconnect_timeout,
		.reconnect_count = session->reconnect_count,
		.policy = session->settings.policy,
		.path_count = multipath_target_count(&session->multipath),
		.paths_up = multipath_up_count(&session->multipath),
	};

	multipath_status(&session->multipath, status.paths);
	return status;
}

void client_session_sum_io(const struct client_session *session, struct queue_totals *totals)
{
	queue_set_sum(&session->queues, totals);
}

void client_session_set_reconnect_timeout(struct client_session *session, uint64_t timeout)
{
	session->settings.reconnect_timeout = timeout;
	if (session->state == CLIENT_SESSION_RECONNECTING ||
	    (session->state == CLIENT_SESSION_STARTING && session->settings.is_successor))
		set_deadline(session, session->since, timeout);
	review_soon(session);
}

/* The comparison of targets at the start counts on having them all. */
static int check_targets_may_change(const struct client_session *session, struct error *error)
{
	if (session->shown_state == CLIENT_SESSION_FAILED)
		return error_set(error, -EIO, "I/O has failed for good already: %s",
				 session->last_error.text);
	if (!may_connect(session) ||
	    (session->state == CLIENT_SESSION_STARTING && !id_is_set(&session->settings.resume)))
		return error_set(error, -EBUSY,
				 "the client is %s; start another with the right targets",
				 may_connect(session) ? "still starting" : "stopping");
	return 0;
}

int client_session_add_target(struct client_session *session, const struct target *target,
			      const struct transport *transport, struct error *error)
{
	struct target named = *target;
	int err = check_targets_may_change(session, error);

	if (named.export_name[0] == '\0')
		text_copy(named.export_name, sizeof(named.export_name), export_name_of(session));
	review_soon(session);
	return err < 0 ? err : multipath_add(&session->multipath, &named, transport, error);
}

int client_session_remove_target(struct client_session *session, const struct target *target,
				 struct error *error)
{
	bool was_up = is_up(session);
	int err = check_targets_may_change(session, error);

	if (err == 0)
		err = multipath_remove(&session->multipath, target, error);
	if (was_up && !is_up(session))
		session->last_code =
			error_set(&session->last_error, -ENOTCONN, "the target %s was removed",
				  address_text(&target->address).text);
	review_soon(session);
	return err;
}

static int begin_registering(struct client_session *session, int result)
{
	assert(!session->is_registering && session->stopped == NULL);
	session->is_registering = result == 0;
	review_soon(session);
	return result;
}

int client_session_register(struct client_session *session, struct buffer buffer,
			    struct error *error)
{
	return begin_registering(session, buffer_table_add(&session->buffers, buffer, error));
}

int client_session_unregister(struct client_session *session, const void *base, struct error *error)
{
	return begin_registering(session, buffer_table_remove(&session->buffers, base, error));
}

void client_session_take_lease(struct client_session *session, bool is_takeover)
{
	struct error cause = {.class = ERROR_STOPPED};

	if (!may_connect(session))
		return;
	text_format(cause.text, sizeof(cause.text), "the guest has arrived, and needs the lease%s",
		    is_takeover ? "" : "; --incoming has expired, so stop any other writer");
	note_failure(session, -ENOTCONN, &cause);
	session->settings.is_takeover = is_takeover;
	negotiation_become_writer(&session->negotiation);
	review_soon(session);
}

void client_session_announce_restart(struct client_session *session, struct task *announced)
{
	session->announced = announced;
	multipath_announce_restart(&session->multipath);
	review_soon(session);
}

void client_session_stop(struct client_session *session, bool keeps_lease, struct task *stopped)
{
	assert(session->stopped == NULL);
	session->stopped = stopped;
	session->keeps_lease = keeps_lease;
	review_soon(session);
}

int client_session_destroy(struct client_session *session, struct error *error)
{
	int result = session->shown_state == CLIENT_SESSION_FAILED ? session->last_code : 0;

	if (result < 0)
		*error = session->last_error;
	lease_file_close(&session->negotiation.lease_file, session->is_lease_free);
	queue_set_destroy(&session->queues);
	resume_check_destroy(&session->negotiation.resume_check);
	task_cancel(&session->review);
	free(session);
	return result;
}

/* Reports. */

static const char *first_path_error(const struct client_session_status *status)
{
	for (unsigned i = 0; i < status->path_count; i++)
		if (!status->paths[i].is_up)
			return status->paths[i].last_error;
	return "";
}

static void put_state(json_object *report, const struct client_session_status *status,
		      bool is_stopping)
{
	static const char *const names[] = {
		[CLIENT_SESSION_STARTING] = "starting",
		[CLIENT_SESSION_LIVE] = "live",
		[CLIENT_SESSION_RECONNECTING] = "reconnecting",
		[CLIENT_SESSION_FAILED] = "failed",
	};
	unsigned down_count = status->path_count - status->paths_up;
	bool is_live = status->state == CLIENT_SESSION_LIVE;
	struct error reason = *status->last_error;

	if (is_live && is_stopping)
		text_format(reason.text, sizeof(reason.text), "it has been asked to stop");
	else if (is_live && down_count > 0)
		text_format(reason.text, sizeof(reason.text), "%u of %u paths down: %s", down_count,
			    status->path_count, first_path_error(status));
	else if (is_live)
		reason.text[0] = '\0';
	report_put_flag(report, "healthy", is_live && reason.text[0] == '\0');
	report_put_state(report, names[status->state], status->since, reason.text);
	report_put_flag(report, "stopping", is_stopping);
	report_put_text(report, "last_error", status->last_error->text);
}

static void put_timeouts(json_object *report, const struct client_session_status *status)
{
	uint64_t timeout = status->reconnect_timeout;
	uint64_t spent = min_u64(clock_now() - status->since, timeout);
	bool is_counting = status->state == CLIENT_SESSION_RECONNECTING && timeout != FOREVER;

	report_put_duration(report, "reconnect_timeout_seconds", timeout);
	report_put_duration(report, "reconnect_left_seconds",
			    is_counting ? timeout - spent : FOREVER);
}

static void put_volume(json_object *report, const struct client_session_status *status,
		       const struct volume *volume)
{
	report_put_text(report, "export", status->export_name);
	report_put_text(report, "export_id",
			id_is_set(&volume->id) ? id_text(&volume->id).text : NULL);
	state_json_put_id(report, "session", &status->id);
	state_json_put_number(report, "size_bytes", atomic_load(&volume->size));
	report_put_flag(report, "read_only", volume->is_read_only);
	report_put_flag(report, "unflushed", status->is_dirty);
	state_json_put_number(report, "queues", volume->queue_count);
	state_json_put_number(report, "queue_depth", volume->queue_depth);
	report_put_text(report, "path_policy",
			status->policy == PATH_FAILOVER ? "failover" : "least-busy");
}

static void put_path(json_object *item, const struct path_status *path)
{
	report_put_text(item, "address", path->address.text);
	report_put_state(item, path->is_up ? "up" : "down", path->since,
			 path->is_up ? NULL : path->last_error);
	report_put_text(item, "data_path", path->conn.data_path);
	report_put_text(item, "staged_reason", path->conn.why_staged);
	report_put_flag(item, "encrypted", path->conn.is_encrypted);
	state_json_put_number(item, "queues", path->conn.queue_count);
	report_put_link(item, path->conn.link);
}

static void put_io(json_object *report, const struct client_session *session,
		   uint64_t reconnect_count)
{
	struct queue_totals totals;
	const struct io_stats *sum = &totals.stats;

	client_session_sum_io(session, &totals);

	json_object *counters = report_put_counters(report, sum);

	state_json_put_number(counters, "one_sided_transfers", counter_get(&sum->one_sided_count));
	state_json_put_number(counters, "replays", counter_get(&sum->replay_count));
	state_json_put_number(counters, "reconnects", reconnect_count);
	state_json_put_number(counters, "copied_bytes", totals.copied_bytes);
	report_put_latency(report, "total", &sum->total_time);
	report_put_latency(report, "disk", &sum->disk_time);
	report_put_latency(report, "limit", &sum->limit_time);
	report_put_latency(report, "network", &sum->network_time);
	report_put_age(report, "oldest_request_seconds", totals.oldest_request);
}

json_object *client_session_report(struct client_session *session, bool is_stopping)
{
	struct client_session_status status = client_session_status(session);
	json_object *report = report_create("client");

	put_state(report, &status, is_stopping);
	put_timeouts(report, &status);
	put_volume(report, &status, client_session_volume(session));

	json_object *paths = report_add_list(report, "paths");

	for (unsigned i = 0; i < status.path_count; i++)
		put_path(report_add_item(paths), &status.paths[i]);
	put_io(report, session, status.reconnect_count);
	return report;
}

void client_session_log_start(struct client_session *session)
{
	struct client_session_status status = client_session_status(session);
	const struct volume *volume = client_session_volume(session);

	for (unsigned i = 0; i < status.path_count; i++) {
		const struct path_status *path = &status.paths[i];

		if (path->is_up)
			log_info("%s: %s, %s, from %s, %s%s, %u queue%s", volume->name,
				 size_text(volume->size).text,
				 volume->is_read_only ? "read-only" : "read-write",
				 path->address.text, path->conn.data_path,
				 path->conn.is_encrypted ? ", encrypted" : "", volume->queue_count,
				 volume->queue_count == 1 ? "" : "s");
	}
}

struct target_text client_session_target_text(const struct client_session_status *status,
					      unsigned index)
{
	const struct path_status *path = &status->paths[index];
	struct target_text target;

	text_format(target.text, sizeof(target.text), "%s/%s", path->address.text,
		    path->export_name[0] != '\0' ? path->export_name : status->export_name);
	return target;
}
