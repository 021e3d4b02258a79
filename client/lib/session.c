#include "client/lib/session.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/quantity.h"

#define IDLE_FLUSH_TICK SECOND
#define LEAVE_TIMEOUT (2 * SECOND)

static_assert((int)VOLUME_QUEUES_MAX <= (int)WIRE_QUEUES_MAX, "each queue needs a lane");

void client_session_review(struct client_session *session)
{
	loop_defer(session->world.main_loop, &session->review);
}

unsigned client_session_paths_up(const struct client_session *session)
{
	unsigned count = 0;

	for (unsigned i = 0; i < session->settings.path_count; i++)
		count += path_is_up(&session->paths[i]);
	return count;
}

bool client_session_may_connect(const struct client_session *session)
{
	return session->state != CLIENT_SESSION_FAILED && session->stop_step <= STOP_FLUSHING;
}

static void announce_change(struct client_session *session)
{
	if (session->world.events->changed != NULL)
		session->world.events->changed(session->world.context);
}

void client_session_note_failure(struct client_session *session, int code,
				 const struct error *error)
{
	if (session->state == CLIENT_SESSION_FAILED)
		return;
	session->last_code = code;
	session->last_error = *error;
}

void client_session_note_size(struct client_session *session, uint64_t size)
{
	if (size <= session->resume_check.size || size > INT64_MAX)
		return;
	session->resume_check.size = size;
	atomic_store(&session->volume.size, size);
	if (session->state == CLIENT_SESSION_STARTING)
		return;
	log_limited(LOG_LEVEL_INFO, "%s has grown to %s", session->volume.name,
		    size_text(size).text);
	announce_change(session);
}

void client_session_note_lease_free(struct client_session *session)
{
	session->is_lease_free = true;
	client_session_review(session);
}

/* States. */

static void announce_start(struct client_session *session)
{
	for (unsigned i = 0; i < session->settings.path_count; i++)
		path_log_start(&session->paths[i]);
	session->world.events->started(session->world.context,
				       session->state == CLIENT_SESSION_FAILED ? session->last_code
									       : 0,
				       &session->last_error);
}

static void enter(struct client_session *session, enum client_session_state state)
{
	bool is_start = session->state == CLIENT_SESSION_STARTING;

	session->state = state;
	session->since = loop_now(session->world.main_loop);
	timer_stop(&session->give_up);
	if (state == CLIENT_SESSION_RECONNECTING)
		timer_start(&session->give_up, session->world.main_loop,
			    session->settings.reconnect_timeout);
	if (!is_start)
		announce_change(session);
	else if (session->stop_step == STOP_NOT_ASKED)
		announce_start(session);
}

static void stop_paths(struct client_session *session)
{
	survey_end(session);
	for (unsigned i = 0; i < session->settings.path_count; i++)
		path_stop(&session->paths[i]);
}

void client_session_fail(struct client_session *session, int code, const struct error *error)
{
	if (session->state == CLIENT_SESSION_FAILED || session->stop_step == STOP_QUEUES)
		return;
	client_session_note_failure(session, code, error);
	if (session->state != CLIENT_SESSION_STARTING)
		log_error("%s: I/O fails from now on: %s", session->volume.name, error->text);
	for (unsigned i = 0; i < session->settings.queue_count; i++)
		queue_fail(&session->queues[i]);
	stop_paths(session);
	client_session_review(session);
	enter(session, CLIENT_SESSION_FAILED);
}

static void on_give_up(struct timer *timer)
{
	struct client_session *session = container_of(timer, struct client_session, give_up);
	struct error error;

	if (session->state == CLIENT_SESSION_STARTING || client_session_paths_up(session) > 0) {
		client_session_review(session);
		return;
	}
	error_set_reason(
		&error, REASON_RECONNECT_TIMEOUT,
		"no path came back within the reconnect time-out of %s; unmount and attach afresh. "
		"The last failure was %s",
		duration_text(session->settings.reconnect_timeout).text, session->last_error.text);
	client_session_fail(session, -ETIMEDOUT, &error);
}

void client_session_set_reconnect_timeout(struct client_session *session, uint64_t timeout)
{
	uint64_t now = loop_now(session->world.main_loop);
	uint64_t end = time_add(session->since, timeout);

	session->settings.reconnect_timeout = timeout;
	if (session->state == CLIENT_SESSION_RECONNECTING)
		timer_start(&session->give_up, session->world.main_loop, end - min_u64(end, now));
	client_session_review(session);
}

/* Every path has failed, and either --wait is over or waiting could not help. */
static bool start_is_hopeless(const struct client_session *session)
{
	bool is_waiting = timer_is_running(&session->give_up);

	for (unsigned i = 0; i < session->settings.path_count; i++) {
		int code = session->paths[i].last_code;

		if (code == 0 || (is_waiting && code != -EACCES && code != -ESTALE))
			return false;
	}
	return true;
}

static void review_state(struct client_session *session)
{
	bool is_up = client_session_paths_up(session) > 0;

	if (!client_session_may_connect(session))
		return;
	if (is_up && session->state != CLIENT_SESSION_LIVE) {
		if (session->state == CLIENT_SESSION_RECONNECTING)
			log_limited(
				LOG_LEVEL_INFO, "%s: reconnected after %s", session->volume.name,
				duration_text(loop_now(session->world.main_loop) - session->since)
					.text);
		session->reconnect_count += session->state == CLIENT_SESSION_RECONNECTING;
		enter(session, CLIENT_SESSION_LIVE);
	} else if (!is_up && session->state == CLIENT_SESSION_LIVE) {
		log_limited(session->last_code == -ESHUTDOWN ? LOG_LEVEL_INFO : LOG_LEVEL_WARNING,
			    "%s: reconnecting for up to %s, while I/O waits: %s",
			    session->volume.name,
			    duration_text(session->settings.reconnect_timeout).text,
			    session->last_error.text);
		enter(session, CLIENT_SESSION_RECONNECTING);
	} else if (session->state == CLIENT_SESSION_STARTING && start_is_hopeless(session)) {
		struct error error = session->last_error;

		client_session_fail(session, session->last_code, &error);
	}
}

/* The lease state. */

bool client_session_may_open(const struct client_session *session)
{
	return !session->survey.is_open &&
	       (session->volume.is_read_only || session->has_lease_state);
}

static void take_lease_state_work(struct job *job)
{
	struct client_session *session = container_of(job, struct client_session, lease_state_job);
	const struct state_store *state_store = session->world.state_store;
	const struct id *export = &session->volume.id;

	if (id_is_set(&session->settings.resume))
		session->lease_state_result = lease_state_resume(
			&session->lease_state, state_store, export, session->settings.resume_epoch,
			&session->lease_state_error);
	else
		session->lease_state_result = lease_state_take(&session->lease_state, state_store,
							       export, &session->lease_state_error);
}

static void take_lease_state_done(struct job *job)
{
	struct client_session *session = container_of(job, struct client_session, lease_state_job);

	session->is_lease_state_busy = false;
	session->has_lease_state = session->lease_state_result == 0;
	client_session_review(session);
	if (!session->has_lease_state) {
		client_session_fail(session, session->lease_state_result,
				    &session->lease_state_error);
	} else if (id_is_set(&session->settings.resume)) {
		/* Nobody knows whether the earlier client had flushed. */
		atomic_store(&session->resume_check.flush_tracker.written, 1);
		session->resume_check.epoch = session->lease_state.epoch;
		session->resume_check.cache = session->lease_state.cache;
		session->resume_check.checkpoint = session->lease_state.checkpoint;
	}
}

static void save_lease_state_work(struct job *job)
{
	struct client_session *session = container_of(job, struct client_session, lease_state_job);

	/* A lease state that is out of date refuses a resume, so it is safe to go on. */
	if (lease_state_save(&session->lease_state, &session->lease_state_error) < 0)
		log_warning("%s", session->lease_state_error.text);
}

static void save_lease_state_done(struct job *job)
{
	struct client_session *session = container_of(job, struct client_session, lease_state_job);

	session->is_lease_state_busy = false;
	client_session_review(session);
}

/* An old checkpoint still resumes, so a new serial alone is saved only for a successor. */
static bool is_lease_state_out_of_date(const struct client_session *session)
{
	const struct resume_check *resume_check = &session->resume_check;
	const struct lease_state *lease_state = &session->lease_state;

	return lease_state->epoch != resume_check->epoch ||
	       !id_equal(&lease_state->cache, &resume_check->cache) ||
	       !id_equal(&lease_state->checkpoint.branch, &resume_check->checkpoint.branch) ||
	       (session->keeps_lease &&
		lease_state->checkpoint.serial != resume_check->checkpoint.serial);
}

static void review_lease_state(struct client_session *session)
{
	const struct resume_check *resume_check = &session->resume_check;
	struct lease_state *lease_state = &session->lease_state;

	if (session->is_lease_state_busy || !client_session_may_connect(session) ||
	    session->survey.is_open || !id_is_set(&session->volume.id) ||
	    session->volume.is_read_only)
		return;
	if (!session->has_lease_state) {
		session->lease_state_job =
			(struct job){.work = take_lease_state_work, .done = take_lease_state_done};
	} else if (id_is_set(&resume_check->instance) && is_lease_state_out_of_date(session)) {
		lease_state->epoch = resume_check->epoch;
		lease_state->cache = resume_check->cache;
		lease_state->checkpoint = resume_check->checkpoint;
		session->lease_state_job =
			(struct job){.work = save_lease_state_work, .done = save_lease_state_done};
	} else {
		return;
	}
	session->is_lease_state_busy = true;
	loop_offload(session->world.main_loop, &session->lease_state_job);
}

/* Our own flushes: after an idle second, and at the end. */

static void on_send_flush(struct task *task)
{
	struct client_session *session = container_of(task, struct client_session, send_flush);

	disk_submit(&session->queues[0].disk, &session->flush);
}

static void on_flushed(struct disk_op *op, int result)
{
	struct client_session *session = container_of(op, struct client_session, flush);

	session->flush_result = result;
	loop_post(session->world.main_loop, &session->flush_done);
}

static void on_flush_done(struct task *task)
{
	struct client_session *session = container_of(task, struct client_session, flush_done);
	struct error error;

	session->is_flushing = false;
	client_session_review(session);
	if (session->flush_result < 0 && session->stop_step == STOP_FLUSHING)
		client_session_fail(
			session,
			error_set(&error, -EIO, "the last flush failed; check the server's log"),
			&error);
}

static void start_flush(struct client_session *session)
{
	if (session->is_flushing)
		return;
	session->is_flushing = true;
	loop_post(session->queues[0].loop, &session->send_flush);
}

static void on_flush_tick(struct timer *timer)
{
	struct client_session *session = container_of(timer, struct client_session, flush_timer);
	uint64_t written = atomic_load(&session->resume_check.flush_tracker.written);

	if (session->state == CLIENT_SESSION_LIVE && written == session->written_at_last_tick &&
	    resume_check_is_dirty(&session->resume_check))
		start_flush(session);
	session->written_at_last_tick = written;
	timer_start(timer, session->world.main_loop, IDLE_FLUSH_TICK);
}

/* Stopping. */

static void on_leave_timeout(struct timer *timer)
{
	client_session_review(container_of(timer, struct client_session, leave_timer));
}

static void say_goodbye(struct client_session *session)
{
	struct wire_header close = wire_header(WIRE_CLOSE, 0);

	for (unsigned i = 0; i < session->settings.path_count && !session->keeps_lease; i++) {
		if (path_is_up(&session->paths[i])) {
			ctrl_msg_send(&session->paths[i].conn->ctrl.msgs, &close, sizeof(close));
			timer_start(&session->leave_timer, session->world.main_loop, LEAVE_TIMEOUT);
			return;
		}
	}
}

static bool paths_have_ended(const struct client_session *session)
{
	for (unsigned i = 0; i < session->settings.path_count; i++)
		if (session->paths[i].conn != NULL)
			return false;
	return true;
}

/* One queue after the other, since they share the task. */
static void stop_next_queue(struct task *task)
{
	struct client_session *session = container_of(task, struct client_session, queue_stopped);

	if (session->stopped_queue_count < session->settings.queue_count)
		queue_stop(&session->queues[session->stopped_queue_count++], task);
	else
		loop_defer(session->world.main_loop, session->stopped);
}

static void review_stop(struct client_session *session)
{
	bool is_working = session->state == CLIENT_SESSION_LIVE ||
			  session->state == CLIENT_SESSION_RECONNECTING;

	if (session->stop_step == STOP_FLUSHING) {
		if (is_working && resume_check_is_dirty(&session->resume_check)) {
			start_flush(session);
			return;
		}
		session->stop_step = STOP_LEAVING;
		timer_stop(&session->give_up);
		say_goodbye(session);
	}
	if (session->stop_step == STOP_LEAVING &&
	    (session->is_lease_free || !timer_is_running(&session->leave_timer) ||
	     client_session_paths_up(session) == 0)) {
		session->stop_step = STOP_CLOSING;
		timer_stop(&session->leave_timer);
		stop_paths(session);
		queue_fail(&session->queues[0]); /* an idle flush may still be waiting */
	}
	if (session->stop_step == STOP_CLOSING && paths_have_ended(session) &&
	    list_is_empty(&session->unfenced) && !session->is_flushing &&
	    !session->is_lease_state_busy) {
		session->stop_step = STOP_QUEUES;
		stop_next_queue(&session->queue_stopped);
	}
}

void client_session_stop(struct client_session *session, bool keeps_lease, struct task *stopped)
{
	assert(session->stop_step == STOP_NOT_ASKED);
	session->stop_step = STOP_FLUSHING;
	session->keeps_lease = keeps_lease;
	session->stopped = stopped;
	timer_stop(&session->flush_timer);
	client_session_review(session);
}

static void review(struct task *task)
{
	struct client_session *session = container_of(task, struct client_session, review);

	survey_review(session);
	review_state(session);
	review_lease_state(session);
	for (unsigned i = 0; i < session->settings.path_count; i++)
		if (session->paths[i].conn != NULL)
			client_conn_review(session->paths[i].conn);
	review_stop(session);
	/* With nothing more to be sent, no fence is needed. */
	if (session->state == CLIENT_SESSION_FAILED || session->stop_step == STOP_CLOSING) {
		list_for_each(closed, &session->unfenced, struct client_conn, unfenced_node) {
			client_conn_release(closed);
			client_session_review(session);
		}
	}
}

int client_session_destroy(struct client_session *session, struct error *error)
{
	int result = session->state == CLIENT_SESSION_FAILED ? session->last_code : 0;
	bool never_had_lease = session->lease_state.is_new && session->resume_check.epoch == 0;

	if (result < 0)
		*error = session->last_error;
	lease_state_put_back(&session->lease_state, session->is_lease_free || never_had_lease);
	for (unsigned i = 0; i < session->settings.queue_count; i++)
		queue_destroy(&session->queues[i]);
	task_cancel(&session->review);
	free(session);
	return result;
}

static int create_queues(struct client_session *session, struct error *error)
{
	const struct client_session_settings *settings = &session->settings;

	for (unsigned i = 0; i < settings->queue_count; i++) {
		struct queue *queue = &session->queues[i];
		int err = queue_init(queue, session->world.main_loop, session->world.workers[i],
				     settings->pool_bytes, settings->queue_depth, error);

		if (err < 0)
			return err;
		queue->policy = settings->policy;
		queue->flush_tracker = &session->resume_check.flush_tracker;
		session->volume.queues[i] = (struct volume_queue){
			queue->loop, &queue->disk, queue->pool, queue->pool_bytes, &queue->backlog};
	}
	session->volume.queue_count = settings->queue_count;
	session->volume.queue_depth = settings->queue_depth;
	return 0;
}

int client_session_start(const struct client_session_settings *settings,
			 const struct client_session_world *world, struct client_session **started,
			 struct error *error)
{
	struct client_session *session = allocate(sizeof(*session));

	assert(settings->queue_depth <= WIRE_DEPTH_MAX);
	session->settings = *settings;
	session->world = *world;
	session->since = loop_now(world->main_loop);
	session->id = id_random();
	session->resume_check.export = settings->resume;
	session->resume_check.size = settings->resume_size;
	session->volume.size = settings->resume_size;
	session->flush = (struct disk_op){.command = DISK_FLUSH, .done = on_flushed};
	session->give_up.expired = on_give_up;
	session->flush_timer.expired = on_flush_tick;
	session->leave_timer.expired = on_leave_timeout;
	session->review.run = review;
	session->send_flush.run = on_send_flush;
	session->flush_done.run = on_flush_done;
	session->queue_stopped.run = stop_next_queue;
	list_init(&session->unfenced);

	int err = create_queues(session, error);

	if (err < 0) {
		client_session_destroy(session, error);
		return err;
	}
	if (settings->wait > 0)
		timer_start(&session->give_up, world->main_loop, settings->wait);
	timer_start(&session->flush_timer, world->main_loop, IDLE_FLUSH_TICK);
	survey_start(session);
	for (unsigned i = 0; i < settings->path_count; i++)
		path_start(&session->paths[i], session, i);
	*started = session;
	return 0;
}
