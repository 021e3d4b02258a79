#include "client/lib/session.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/quantity.h"

#define IDLE_FLUSH_TICK SECOND
#define LEAVE_TIMEOUT (2 * SECOND)

static_assert((int)VOLUME_QUEUES_MAX <= (int)WIRE_QUEUES_MAX, "each queue needs a lane");

void remote_review(struct remote *remote)
{
	loop_defer(remote->world.home, &remote->review);
}

unsigned remote_paths_up(const struct remote *remote)
{
	unsigned count = 0;

	for (unsigned i = 0; i < remote->settings.path_count; i++)
		count += path_is_up(&remote->paths[i]);
	return count;
}

bool remote_may_connect(const struct remote *remote)
{
	return remote->state != REMOTE_FAILED && remote->stop_step <= STOP_FLUSHING;
}

static void announce_change(struct remote *remote)
{
	if (remote->world.events->changed != NULL)
		remote->world.events->changed(remote->world.context);
}

void remote_note_failure(struct remote *remote, int code, const struct error *error)
{
	if (remote->state == REMOTE_FAILED)
		return;
	remote->last_code = code;
	remote->last_error = *error;
}

void remote_note_size(struct remote *remote, uint64_t size)
{
	if (size <= remote->continuity.size || size > INT64_MAX)
		return;
	remote->continuity.size = size;
	atomic_store(&remote->volume.size, size);
	if (remote->state == REMOTE_STARTING)
		return;
	log_limited(LOG_LEVEL_INFO, "%s has grown to %s", remote->volume.name,
		    size_text(size).text);
	announce_change(remote);
}

void remote_note_lease_free(struct remote *remote)
{
	remote->is_lease_free = true;
	remote_review(remote);
}

/* States. */

static void announce_start(struct remote *remote)
{
	for (unsigned i = 0; i < remote->settings.path_count; i++)
		path_log_start(&remote->paths[i]);
	remote->world.events->started(remote->world.context,
				      remote->state == REMOTE_FAILED ? remote->last_code : 0,
				      &remote->last_error);
}

static void enter(struct remote *remote, enum remote_state state)
{
	bool is_start = remote->state == REMOTE_STARTING;

	remote->state = state;
	remote->since = loop_now(remote->world.home);
	timer_stop(&remote->give_up);
	if (state == REMOTE_RECONNECTING)
		timer_start(&remote->give_up, remote->world.home,
			    remote->settings.reconnect_timeout);
	if (!is_start)
		announce_change(remote);
	else if (remote->stop_step == STOP_NOT_ASKED)
		announce_start(remote);
}

static void stop_paths(struct remote *remote)
{
	survey_end(remote);
	for (unsigned i = 0; i < remote->settings.path_count; i++)
		path_stop(&remote->paths[i]);
}

void remote_fail(struct remote *remote, int code, const struct error *error)
{
	if (remote->state == REMOTE_FAILED || remote->stop_step == STOP_QUEUES)
		return;
	remote_note_failure(remote, code, error);
	if (remote->state != REMOTE_STARTING)
		log_error("%s: I/O fails from now on: %s", remote->volume.name, error->text);
	for (unsigned i = 0; i < remote->settings.queue_count; i++)
		queue_fail(&remote->queues[i]);
	stop_paths(remote);
	remote_review(remote);
	enter(remote, REMOTE_FAILED);
}

static void on_give_up(struct timer *timer)
{
	struct remote *remote = container_of(timer, struct remote, give_up);
	struct error error;

	if (remote->state == REMOTE_STARTING || remote_paths_up(remote) > 0) {
		remote_review(remote);
		return;
	}
	error_set(
		&error, -ETIMEDOUT,
		"no path came back within the reconnect time-out of %s; unmount and attach afresh. "
		"The last failure was %s",
		duration_text(remote->settings.reconnect_timeout).text, remote->last_error.text);
	remote_fail(remote, -ETIMEDOUT, &error);
}

void remote_set_reconnect_timeout(struct remote *remote, uint64_t timeout)
{
	uint64_t now = loop_now(remote->world.home);
	uint64_t end = time_add(remote->since, timeout);

	remote->settings.reconnect_timeout = timeout;
	if (remote->state == REMOTE_RECONNECTING)
		timer_start(&remote->give_up, remote->world.home, end - min_u64(end, now));
	remote_review(remote);
}

/* Every path has failed, and either --wait is over or waiting could not help. */
static bool start_is_hopeless(const struct remote *remote)
{
	bool is_waiting = timer_is_running(&remote->give_up);

	for (unsigned i = 0; i < remote->settings.path_count; i++) {
		int code = remote->paths[i].last_code;

		if (code == 0 || (is_waiting && code != -EACCES && code != -ESTALE))
			return false;
	}
	return true;
}

static void review_state(struct remote *remote)
{
	bool is_up = remote_paths_up(remote) > 0;

	if (!remote_may_connect(remote))
		return;
	if (is_up && remote->state != REMOTE_LIVE) {
		if (remote->state == REMOTE_RECONNECTING)
			log_limited(
				LOG_LEVEL_INFO, "%s: reconnected after %s", remote->volume.name,
				duration_text(loop_now(remote->world.home) - remote->since).text);
		remote->reconnect_count += remote->state == REMOTE_RECONNECTING;
		enter(remote, REMOTE_LIVE);
	} else if (!is_up && remote->state == REMOTE_LIVE) {
		log_limited(remote->last_code == -ESHUTDOWN ? LOG_LEVEL_INFO : LOG_LEVEL_WARNING,
			    "%s: reconnecting for up to %s, while I/O waits: %s",
			    remote->volume.name,
			    duration_text(remote->settings.reconnect_timeout).text,
			    remote->last_error.text);
		enter(remote, REMOTE_RECONNECTING);
	} else if (remote->state == REMOTE_STARTING && start_is_hopeless(remote)) {
		struct error error = remote->last_error;

		remote_fail(remote, remote->last_code, &error);
	}
}

/* The ticket. */

bool remote_may_open(const struct remote *remote)
{
	return !remote->survey.is_open && (remote->volume.is_read_only || remote->has_ticket);
}

static void take_ticket_work(struct job *job)
{
	struct remote *remote = container_of(job, struct remote, ticket_job);
	const struct keeper *keeper = remote->world.keeper;
	const struct id *export = &remote->volume.id;

	if (id_is_set(&remote->settings.resume))
		remote->ticket_result =
			ticket_resume(&remote->ticket, keeper, export,
				      remote->settings.resume_epoch, &remote->ticket_error);
	else
		remote->ticket_result =
			ticket_take(&remote->ticket, keeper, export, &remote->ticket_error);
}

static void take_ticket_done(struct job *job)
{
	struct remote *remote = container_of(job, struct remote, ticket_job);

	remote->is_ticket_busy = false;
	remote->has_ticket = remote->ticket_result == 0;
	remote_review(remote);
	if (!remote->has_ticket) {
		remote_fail(remote, remote->ticket_result, &remote->ticket_error);
	} else if (id_is_set(&remote->settings.resume)) {
		/* Nobody knows whether the earlier client had flushed. */
		atomic_store(&remote->continuity.ledger.written, 1);
		remote->continuity.epoch = remote->ticket.epoch;
		remote->continuity.cache = remote->ticket.cache;
		remote->continuity.checkpoint = remote->ticket.checkpoint;
	}
}

static void save_ticket_work(struct job *job)
{
	struct remote *remote = container_of(job, struct remote, ticket_job);

	/* A ticket that is out of date refuses a resume, so it is safe to go on. */
	if (ticket_save(&remote->ticket, &remote->ticket_error) < 0)
		log_warning("%s", remote->ticket_error.text);
}

static void save_ticket_done(struct job *job)
{
	struct remote *remote = container_of(job, struct remote, ticket_job);

	remote->is_ticket_busy = false;
	remote_review(remote);
}

/* An old checkpoint still resumes, so a new serial alone is saved only for a successor. */
static bool is_ticket_out_of_date(const struct remote *remote)
{
	const struct continuity *continuity = &remote->continuity;
	const struct ticket *ticket = &remote->ticket;

	return ticket->epoch != continuity->epoch ||
	       !id_equal(&ticket->cache, &continuity->cache) ||
	       !id_equal(&ticket->checkpoint.branch, &continuity->checkpoint.branch) ||
	       (remote->keeps_lease && ticket->checkpoint.serial != continuity->checkpoint.serial);
}

static void review_ticket(struct remote *remote)
{
	const struct continuity *continuity = &remote->continuity;
	struct ticket *ticket = &remote->ticket;

	if (remote->is_ticket_busy || !remote_may_connect(remote) || remote->survey.is_open ||
	    !id_is_set(&remote->volume.id) || remote->volume.is_read_only)
		return;
	if (!remote->has_ticket) {
		remote->ticket_job =
			(struct job){.work = take_ticket_work, .done = take_ticket_done};
	} else if (id_is_set(&continuity->instance) && is_ticket_out_of_date(remote)) {
		ticket->epoch = continuity->epoch;
		ticket->cache = continuity->cache;
		ticket->checkpoint = continuity->checkpoint;
		remote->ticket_job =
			(struct job){.work = save_ticket_work, .done = save_ticket_done};
	} else {
		return;
	}
	remote->is_ticket_busy = true;
	loop_offload(remote->world.home, &remote->ticket_job);
}

/* Our own flushes: after an idle second, and at the end. */

static void on_send_flush(struct task *task)
{
	struct remote *remote = container_of(task, struct remote, send_flush);

	disk_submit(&remote->queues[0].disk, &remote->flush);
}

static void on_flushed(struct disk_op *op, int result)
{
	struct remote *remote = container_of(op, struct remote, flush);

	remote->flush_result = result;
	loop_post(remote->world.home, &remote->flush_done);
}

static void on_flush_done(struct task *task)
{
	struct remote *remote = container_of(task, struct remote, flush_done);
	struct error error;

	remote->is_flushing = false;
	remote_review(remote);
	if (remote->flush_result < 0 && remote->stop_step == STOP_FLUSHING)
		remote_fail(
			remote,
			error_set(&error, -EIO, "the last flush failed; check the server's log"),
			&error);
}

static void start_flush(struct remote *remote)
{
	if (remote->is_flushing)
		return;
	remote->is_flushing = true;
	loop_post(remote->queues[0].loop, &remote->send_flush);
}

static void on_flush_tick(struct timer *timer)
{
	struct remote *remote = container_of(timer, struct remote, flush_timer);
	uint64_t written = atomic_load(&remote->continuity.ledger.written);

	if (remote->state == REMOTE_LIVE && written == remote->written_at_last_tick &&
	    continuity_is_dirty(&remote->continuity))
		start_flush(remote);
	remote->written_at_last_tick = written;
	timer_start(timer, remote->world.home, IDLE_FLUSH_TICK);
}

/* Stopping. */

static void on_leave_timeout(struct timer *timer)
{
	remote_review(container_of(timer, struct remote, leave_timer));
}

static void say_goodbye(struct remote *remote)
{
	struct wire_header close = wire_header(WIRE_CLOSE, 0);

	for (unsigned i = 0; i < remote->settings.path_count && !remote->keeps_lease; i++) {
		if (path_is_up(&remote->paths[i])) {
			channel_send(&remote->paths[i].connection->dialogue.channel, &close,
				     sizeof(close));
			timer_start(&remote->leave_timer, remote->world.home, LEAVE_TIMEOUT);
			return;
		}
	}
}

static bool paths_have_ended(const struct remote *remote)
{
	for (unsigned i = 0; i < remote->settings.path_count; i++)
		if (remote->paths[i].connection != NULL)
			return false;
	return true;
}

/* One queue after the other, since they share the task. */
static void stop_next_queue(struct task *task)
{
	struct remote *remote = container_of(task, struct remote, queue_stopped);

	if (remote->stopped_queue_count < remote->settings.queue_count)
		queue_stop(&remote->queues[remote->stopped_queue_count++], task);
	else
		loop_defer(remote->world.home, remote->stopped);
}

static void review_stop(struct remote *remote)
{
	bool is_working = remote->state == REMOTE_LIVE || remote->state == REMOTE_RECONNECTING;

	if (remote->stop_step == STOP_FLUSHING) {
		if (is_working && continuity_is_dirty(&remote->continuity)) {
			start_flush(remote);
			return;
		}
		remote->stop_step = STOP_LEAVING;
		timer_stop(&remote->give_up);
		say_goodbye(remote);
	}
	if (remote->stop_step == STOP_LEAVING &&
	    (remote->is_lease_free || !timer_is_running(&remote->leave_timer) ||
	     remote_paths_up(remote) == 0)) {
		remote->stop_step = STOP_CLOSING;
		timer_stop(&remote->leave_timer);
		stop_paths(remote);
		queue_fail(&remote->queues[0]); /* an idle flush may still be waiting */
	}
	if (remote->stop_step == STOP_CLOSING && paths_have_ended(remote) &&
	    list_is_empty(&remote->unfenced) && !remote->is_flushing && !remote->is_ticket_busy) {
		remote->stop_step = STOP_QUEUES;
		stop_next_queue(&remote->queue_stopped);
	}
}

void remote_stop(struct remote *remote, bool keeps_lease, struct task *stopped)
{
	assert(remote->stop_step == STOP_NOT_ASKED);
	remote->stop_step = STOP_FLUSHING;
	remote->keeps_lease = keeps_lease;
	remote->stopped = stopped;
	timer_stop(&remote->flush_timer);
	remote_review(remote);
}

static void review(struct task *task)
{
	struct remote *remote = container_of(task, struct remote, review);

	survey_review(remote);
	review_state(remote);
	review_ticket(remote);
	for (unsigned i = 0; i < remote->settings.path_count; i++)
		if (remote->paths[i].connection != NULL)
			connection_review(remote->paths[i].connection);
	review_stop(remote);
	/* With nothing more to be sent, no fence is needed. */
	if (remote->state == REMOTE_FAILED || remote->stop_step == STOP_CLOSING) {
		list_for_each(closed, &remote->unfenced, struct connection, unfenced_node) {
			connection_release(closed);
			remote_review(remote);
		}
	}
}

int remote_destroy(struct remote *remote, struct error *error)
{
	int result = remote->state == REMOTE_FAILED ? remote->last_code : 0;
	bool never_had_lease = remote->ticket.is_new && remote->continuity.epoch == 0;

	if (result < 0)
		*error = remote->last_error;
	ticket_put_back(&remote->ticket, remote->is_lease_free || never_had_lease);
	for (unsigned i = 0; i < remote->settings.queue_count; i++)
		queue_destroy(&remote->queues[i]);
	task_cancel(&remote->review);
	free(remote);
	return result;
}

static int create_queues(struct remote *remote, struct error *error)
{
	const struct remote_settings *settings = &remote->settings;

	for (unsigned i = 0; i < settings->queue_count; i++) {
		struct queue *queue = &remote->queues[i];
		int err = queue_init(queue, remote->world.home, remote->world.workers[i],
				     settings->pool_bytes, settings->queue_depth, error);

		if (err < 0)
			return err;
		queue->policy = settings->policy;
		queue->ledger = &remote->continuity.ledger;
		remote->volume.queues[i] = (struct volume_queue){queue->loop, &queue->disk,
								 queue->pool, queue->pool_bytes};
	}
	remote->volume.queue_count = settings->queue_count;
	remote->volume.queue_depth = settings->queue_depth;
	return 0;
}

int remote_start(const struct remote_settings *settings, const struct remote_world *world,
		 struct remote **started, struct error *error)
{
	struct remote *remote = allocate(sizeof(*remote));

	assert(settings->queue_depth <= WIRE_DEPTH_MAX);
	remote->settings = *settings;
	remote->world = *world;
	remote->since = loop_now(world->home);
	remote->session = id_random();
	remote->continuity.export = settings->resume;
	remote->continuity.size = settings->resume_size;
	remote->volume.size = settings->resume_size;
	remote->flush = (struct disk_op){.command = DISK_FLUSH, .done = on_flushed};
	remote->give_up.expired = on_give_up;
	remote->flush_timer.expired = on_flush_tick;
	remote->leave_timer.expired = on_leave_timeout;
	remote->review.run = review;
	remote->send_flush.run = on_send_flush;
	remote->flush_done.run = on_flush_done;
	remote->queue_stopped.run = stop_next_queue;
	list_init(&remote->unfenced);

	int err = create_queues(remote, error);

	if (err < 0) {
		remote_destroy(remote, error);
		return err;
	}
	if (settings->wait > 0)
		timer_start(&remote->give_up, world->home, settings->wait);
	timer_start(&remote->flush_timer, world->home, IDLE_FLUSH_TICK);
	survey_start(remote);
	for (unsigned i = 0; i < settings->path_count; i++)
		path_start(&remote->paths[i], remote, i);
	*started = remote;
	return 0;
}
