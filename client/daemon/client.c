#include "client/daemon/client.h"

#include <string.h>
#include <unistd.h>

#include "client/daemon/targets.h"
#include "common/base/log.h"
#include "common/cli/log_output.h"
#include "common/link/rdma/cm.h"

/* How long a stop waits for a server that is away, once no user is left. */
#define STOP_TIMEOUT (10 * SECOND)
/* In a forced stop, the time that a healthy server gets to flush and free the lease. */
#define FORCE_TIMEOUT SECOND
#define CLAIM_INTERVAL (500 * MILLISECOND)
/* How long `stop` gives a user that is just leaving. */
#define STOP_CALL_PATIENCE SECOND

static struct loop *loop_of(const struct client *client)
{
	return client->service.main_loop;
}

static enum client_session_state session_state(const struct client *client)
{
	return client_session_status(client->session).state;
}

/* Event handlers only record what has happened. review() then picks the next state. */
static void review_soon(struct client *client)
{
	loop_defer(loop_of(client), &client->review);
}

static void add_call(struct waiting_calls *waiting, struct control_call *call)
{
	if (call == NULL)
		return;
	assert(waiting->count < ARRAY_LENGTH(waiting->calls));
	waiting->calls[waiting->count++] = call;
}

/* `refusal` is NULL for success. */
static void answer_calls(struct waiting_calls *waiting, const struct error *refusal)
{
	for (unsigned i = 0; i < waiting->count; i++) {
		if (refusal != NULL)
			control_refuse(waiting->calls[i], refusal);
		else
			control_answer(waiting->calls[i], NULL);
	}
	waiting->count = 0;
}

/* Stopping. */

static void limit_timeout(struct client *client)
{
	struct client_session_status status = client_session_status(client->session);
	uint64_t outage =
		status.state == CLIENT_SESSION_LIVE ? 0 : loop_now(loop_of(client)) - status.since;

	if (outage + STOP_TIMEOUT < status.reconnect_timeout)
		client_session_set_reconnect_timeout(client->session, outage + STOP_TIMEOUT);
}

/* The earlier client's users wait for a later one, which must still be able to resume. */
static bool keeps_lease(const struct client *client)
{
	return client->is_resumed && !client->has_started;
}

void client_stop(struct client *client)
{
	if (!client->is_stopping && !client->is_resumed && !client->is_published)
		limit_timeout(client);
	client->is_stopping = true;
	review_soon(client);
}

void client_abort(struct client *client, const struct error *error)
{
	if (error != NULL)
		service_fail(&client->service, error);
	if (!client->is_forced && !keeps_lease(client))
		limit_timeout(client);
	client->is_forced = true;
	client_stop(client);
}

static void fail_io(struct client *client, const char *cause)
{
	struct error error;

	error_set(&error, -ECANCELED, "%s, so writes may be lost; check the file system", cause);
	client_session_fail(client->session, -ECANCELED, &error);
}

static void on_force_timer(struct timer *timer)
{
	fail_io(container_of(timer, struct client, force_timer), "detached by force");
}

void client_ask_stop(struct client *client, bool is_forced, struct control_call *call)
{
	bool is_unserved = client->is_successor && !client->is_connected;

	add_call(&client->stop_calls, call);
	client->stop_calls_deadline = loop_now(loop_of(client)) + STOP_CALL_PATIENCE;
	review_soon(client);
	if (!is_forced)
		return;
	client->is_stop_asked = true;
	client_abort(client, NULL);
	if (is_unserved)
		on_force_timer(&client->force_timer);
	else
		timer_start(&client->force_timer, loop_of(client), FORCE_TIMEOUT);
}

static void on_stop_signal(struct service *service)
{
	struct client *client = container_of(service, struct client, service);

	client->is_stop_asked = true;
	client_stop(client);
	if (service->stop_count > 1) {
		fail_io(client, "told again to stop before all was flushed");
		client_abort(client, NULL);
	}
}

static void on_claim_timer(struct timer *timer)
{
	review_soon(container_of(timer, struct client, claim_timer));
}

/* Restarting. */

static int check_restart(const struct client *client, struct error *error)
{
	if (client->front_end->suspend == NULL)
		return error_set(error, -EOPNOTSUPP,
				 "this client serves nothing; stop it, and start another");
	if (client->is_stopping)
		return error_set(error, -EBUSY, "the client is stopping; start another after that");
	if (client->settings.service.run != NULL)
		return error_set(error, -EBUSY,
				 "the client has a --run command; wait for that to end");
	if (session_state(client) != CLIENT_SESSION_LIVE)
		return error_set(error, -ENOTCONN,
				 "the client has lost its server; bring that back first");
	if (abandoned_connects_exist())
		return error_set(
			error, -EBUSY,
			"an iWARP connect on another path is unanswered, and a restart would "
			"pause I/O until it ends; bring that path back first");
	return 0;
}

static void refuse_restart(struct client *client, const struct error *refusal)
{
	log_warning("not restarting: %s", refusal->text);
	client->is_successor_proven = false;
	trial_cancel(&client->trial);
	answer_calls(&client->restart_calls, refusal);
}

static bool is_restart_pending(const struct client *client)
{
	return client->is_successor_proven || trial_is_running(&client->trial);
}

static bool is_handing_over(const struct client *client)
{
	return client->state == CLIENT_SUSPENDING || client->state == CLIENT_ANNOUNCING;
}

static void on_trial_done(struct trial *trial, int result, const struct error *cause)
{
	struct client *client = container_of(trial, struct client, trial);
	struct error error = *cause;

	client->is_successor_proven = result == 0;
	if (result < 0) {
		error_prefix(&error, result, "the old client carries on");
		refuse_restart(client, &error);
	}
	review_soon(client);
}

void client_ask_restart(struct client *client, struct control_call *call)
{
	struct error error;

	add_call(&client->restart_calls, call);
	if (is_handing_over(client))
		answer_calls(&client->restart_calls, NULL);
	else if (is_restart_pending(client))
		return;
	else if (check_restart(client, &error) < 0 ||
		 trial_start(&client->trial, &client->settings, client->session, &client->service,
			     &error) < 0)
		refuse_restart(client, &error);
}

static void finish(struct client *client, bool has_ended)
{
	bool is_unused = client->has_record && !client->is_resumed && !client->has_started;

	if (is_unused || (client->has_record && client->has_started && has_ended))
		unlink(client->record_path);
	if (client->front_end->finish != NULL)
		client->front_end->finish(client, has_ended);
}

static int close_front_end(struct client *client, struct error *error);

static _Noreturn void run_successor(struct client *client)
{
	struct handover handover = {.lockfile_fd = -1};
	struct error error;

	client->snapshot = client_session_status(client->session);
	/* A failed session must stay failed, and the successor would not know of the failure. */
	if (client->snapshot.state == CLIENT_SESSION_FAILED) {
		log_error("not restarting: %s", client->snapshot.last_error->text);
		close_front_end(client, &error);
		finish(client, false);
		log_flush();
		_exit(EXIT_FAILED);
	}
	/* The signal is blocked, so it stays pending until the successor reads it. */
	if (client->is_stopping)
		kill(getpid(), client->is_forced ? SIGNAL_FORCE_STOP : SIGTERM);
	error_set(&error, -EBUSY, "the client is restarting; try again");
	answer_calls(&client->stop_calls, &error);
	client->front_end->save(client, &handover);
	/*
	 * execve() may cancel the workers' ublk commands before it ends their threads. A request
	 * that one of them then completed would be both reissued and freed, which crashes the
	 * kernel.
	 */
	workers_stop(&client->workers);
	/* Removes the socket's name, so that the successor finds that name free. */
	control_close(&client->service.control);
	successor_run(&client->settings, client->session, &handover);
}

/* The states. An after_*() function takes a step's outcome, and picks the next state. */

static int open_front_end(struct client *client, struct error *error)
{
	return client->front_end->open != NULL ? client->front_end->open(client, error) : 0;
}

static enum client_state after_open(struct client *client, int result, const struct error *error)
{
	if (result < 0) {
		client_abort(client, error);
		return CLIENT_CLOSING;
	}
	client->has_started = true;
	client->is_claimed = false;
	client->front_end->start(client);
	return CLIENT_PUBLISHING;
}

static int publish(struct client *client, struct error *error)
{
	return client->front_end->publish != NULL ? client->front_end->publish(client, error) : 0;
}

static enum client_state after_publish(struct client *client, int result, const struct error *cause)
{
	struct error error = *cause;

	client->is_published = result == 0;
	if (result == 0 && (!client->is_stopping || client->is_successor))
		result = process_ready(&client->process, &client->service,
				       client->front_end->variable, client->address, &error);
	if (result < 0)
		client_abort(client, &error);
	return CLIENT_SERVING;
}

static void begin_growing(struct client *client)
{
	client->offered_size = client->volume->size;
}

static int grow(struct client *client, struct error *error)
{
	return client->front_end->grow(client, client->offered_size, error);
}

static void begin_tuning(struct client *client)
{
	client->needs_tuning = false;
}

static int tune(struct client *client, struct error *error)
{
	return client->front_end->tune(client, error);
}

static enum client_state after_change(struct client *client, int result, const struct error *error)
{
	if (result < 0)
		log_warning("%s", error->text);
	else if (client->state == CLIENT_GROWING)
		client->size = client->offered_size;
	if (client->state == CLIENT_TUNING)
		client->tuned_epoch = client->snapshot.epoch;
	return CLIENT_SERVING;
}

static void begin_claiming(struct client *client)
{
	if (client->stop_cause != STOP_BY_SHUTDOWN && client->is_stopping)
		client->stop_cause =
			client->service.is_stopped_by_init ? STOP_BY_SYSTEMD : STOP_BY_SIGNAL;
}

static int claim(struct client *client, struct error *error)
{
	/* The time-out must be limited before an unmount, which may wait for the server. */
	if (client->stop_cause == STOP_BY_SYSTEMD && process_host_is_shutting_down()) {
		client->stop_cause = STOP_BY_SHUTDOWN;
		return -EAGAIN;
	}
	if (client->front_end->claim == NULL)
		return 0;

	int err = client->front_end->claim(client, client->stop_cause, error);

	if (err == -EBUSY && client->stop_cause == STOP_BY_SYSTEMD)
		process_escape_kill();
	return err;
}

static void report_user(struct client *client, const struct error *user)
{
	struct error refusal;

	if (client->is_stopping && !client->has_logged_user) {
		log_warning("%s, so the stop waits; release it, or use 'stop --force'", user->text);
		client->has_logged_user = true;
	}
	error_set(&refusal, -EBUSY, "%s; release it first, or give --force", user->text);
	if (loop_now(loop_of(client)) >= client->stop_calls_deadline)
		answer_calls(&client->stop_calls, &refusal);
}

static enum client_state after_claim(struct client *client, int result, const struct error *error)
{
	if (result == 0 || client->stop_cause == STOP_BY_SHUTDOWN)
		limit_timeout(client);
	if (result == 0) {
		client->is_claimed = client->is_stop_asked = true;
		client_stop(client);
	} else {
		timer_start(&client->claim_timer, loop_of(client), CLAIM_INTERVAL);
	}
	if (result == -EBUSY)
		report_user(client, error);
	return client->has_started ? CLIENT_SERVING : CLIENT_CONNECTING;
}

static void suspend(struct client *client)
{
	client->is_successor_proven = false;
	answer_calls(&client->restart_calls, NULL);
	client->front_end->suspend(client, &client->state_done);
}

static void announce_restart(struct client *client)
{
	client_session_announce_restart(client->session, &client->state_done);
}

static int close_front_end(struct client *client, struct error *error)
{
	return client->front_end->close != NULL ? client->front_end->close(client, error) : 0;
}

static enum client_state after_close(struct client *client, int result, const struct error *error)
{
	if (result < 0) {
		service_fail(&client->service, error);
		answer_calls(&client->stop_calls, error);
	}
	return CLIENT_DRAINING;
}

static void drain(struct client *client)
{
	client->front_end->stop(client, &client->state_done);
}

static void leave(struct client *client)
{
	client_session_stop(client->session, keeps_lease(client), &client->state_done);
}

#define TO(state) BIT(CLIENT_##state)

static const struct {
	unsigned may_follow;
	/* May be NULL. Runs on the main loop. Without a step, `state_done` ends the state. */
	void (*begin)(struct client *client);
	int (*step)(struct client *client, struct error *error);
	enum client_state (*after)(struct client *client, int result, const struct error *error);
} states[CLIENT_STATE_COUNT] = {
	[CLIENT_CONNECTING] = {.may_follow = TO(OPENING) | TO(CLAIMING) | TO(CLOSING)},
	[CLIENT_OPENING] = {TO(PUBLISHING) | TO(CLOSING), NULL, open_front_end, after_open},
	[CLIENT_PUBLISHING] = {TO(SERVING), NULL, publish, after_publish},
	[CLIENT_SERVING] = {.may_follow = TO(GROWING) | TO(TUNING) | TO(CLAIMING) | TO(SUSPENDING) |
					  TO(CLOSING)},
	[CLIENT_GROWING] = {TO(SERVING), begin_growing, grow, after_change},
	[CLIENT_TUNING] = {TO(SERVING), begin_tuning, tune, after_change},
	[CLIENT_CLAIMING] = {TO(SERVING) | TO(CONNECTING), begin_claiming, claim, after_claim},
	[CLIENT_SUSPENDING] = {TO(ANNOUNCING), .begin = suspend},
	[CLIENT_ANNOUNCING] = {.begin = announce_restart},
	[CLIENT_CLOSING] = {TO(DRAINING), NULL, close_front_end, after_close},
	[CLIENT_DRAINING] = {TO(LEAVING), .begin = drain},
	[CLIENT_LEAVING] = {.begin = leave},
};

static int run_step(struct blocking_call *call, struct error *error)
{
	struct client *client = container_of(call, struct client, step);

	return states[client->state].step(client, error);
}

static void on_step_done(struct blocking_call *call, int result, const struct error *error);

static void enter(struct client *client, enum client_state next)
{
	assert(states[client->state].may_follow & BIT(next));
	client->state = next;
	client->snapshot = client_session_status(client->session);
	if (states[next].begin != NULL)
		states[next].begin(client);
	if (states[next].step != NULL)
		blocking_call_start(&client->step, loop_of(client), run_step, on_step_done);
}

static void on_step_done(struct blocking_call *call, int result, const struct error *error)
{
	struct client *client = container_of(call, struct client, step);

	enter(client, states[client->state].after(client, result, error));
	review_soon(client);
}

static void on_state_done(struct task *task)
{
	struct client *client = container_of(task, struct client, state_done);

	if (client->state == CLIENT_SUSPENDING)
		enter(client, CLIENT_ANNOUNCING);
	else if (client->state == CLIENT_ANNOUNCING)
		run_successor(client);
	else if (client->state == CLIENT_DRAINING)
		enter(client, CLIENT_LEAVING);
	else
		loop_stop(loop_of(client));
}

/* Deciding. */

static bool should_claim(const struct client *client)
{
	return (client->is_stopping || client->stop_calls.count > 0) && !client->is_claimed &&
	       !timer_is_running(&client->claim_timer);
}

/* A successor's users already wait for it, so a stop lets it connect and serve them first. */
static void review_connecting(struct client *client)
{
	if (client->stop_calls.count > 0 && !client->is_successor)
		client_stop(client);
	if (client->is_stopping && (client->is_forced || !client->is_successor))
		enter(client, CLIENT_CLOSING);
	else if (client->is_connected)
		enter(client, CLIENT_OPENING);
	else if (should_claim(client))
		enter(client, CLIENT_CLAIMING);
}

static void review_serving(struct client *client)
{
	const struct front_end *front_end = client->front_end;

	if (client->is_stopping && (client->is_forced || client->is_claimed ||
				    session_state(client) == CLIENT_SESSION_FAILED))
		enter(client, CLIENT_CLOSING);
	else if (client->needs_tuning && front_end->tune != NULL)
		enter(client, CLIENT_TUNING);
	else if (client->volume->size > client->offered_size && front_end->grow != NULL)
		enter(client, CLIENT_GROWING);
	else if (should_claim(client))
		enter(client, CLIENT_CLAIMING);
	else if (client->is_successor_proven)
		enter(client, CLIENT_SUSPENDING);
}

/* The front end saves the new lease before the first write, so that a later client can resume it.
 */
static void review_incoming(struct client *client)
{
	struct client_session_status status = client_session_status(client->session);
	bool is_settled = client->tuned_epoch != 0 || client->state >= CLIENT_SUSPENDING;

	if (status.state == CLIENT_SESSION_FAILED || (status.epoch != 0 && is_settled))
		incoming_release_writes(&client->incoming);
}

static void review(struct task *task)
{
	struct client *client = container_of(task, struct client, review);
	struct error refusal;

	if (is_restart_pending(client) && check_restart(client, &refusal) < 0)
		refuse_restart(client, &refusal);
	if (client->state == CLIENT_CONNECTING)
		review_connecting(client);
	else if (client->state == CLIENT_SERVING)
		review_serving(client);
	if (incoming_holds_writes(&client->incoming))
		review_incoming(client);
}

/* Events. */

void client_tune(struct client *client)
{
	client->needs_tuning = true;
	review_soon(client);
}

void client_set_reconnect_timeout(struct client *client, uint64_t timeout)
{
	client->settings.reconnect_timeout = timeout;
	client_session_set_reconnect_timeout(client->session, timeout);
	client_tune(client);
}

static void on_session_changed(void *context)
{
	struct client *client = context;
	struct client_session_status status = client_session_status(client->session);
	struct error text = {.text = "connected"};

	if (status.state != CLIENT_SESSION_LIVE)
		text_format(text.text, sizeof(text.text), "%s: %s",
			    status.state == CLIENT_SESSION_FAILED ? "failed" : "reconnecting",
			    status.last_error->text);
	service_show_status(&client->service, text.text);
	client->needs_tuning |= status.state == CLIENT_SESSION_FAILED ||
				(incoming_holds_writes(&client->incoming) && status.epoch != 0);
	if (client->front_end->changed != NULL)
		client->front_end->changed(client);
	review_soon(client);
}

static void on_session_started(void *context, int result, const struct error *cause)
{
	struct client *client = context;
	struct error error = *cause;

	if (result < 0 && client->start_context.text[0] != '\0')
		error_prefix(&error, result, "%s", client->start_context.text);
	if (result == 0 && !client->is_resumed)
		result = targets_check_answers(&client->settings, client->session, &error);
	client->has_failed_to_resume = result < 0 && client->is_resumed &&
				       error.class == ERROR_LOST &&
				       client->front_end->reports_failed_resume;
	if (client->has_failed_to_resume) {
		service_fail(&client->service, &error);
	} else if (result < 0) {
		client_abort(client, &error);
		return;
	}
	if (!client->is_resumed)
		client->size = client->offered_size = client->volume->size;
	/* A later client gets no right to take over, since it cannot tell when that right expires.
	 */
	if (result == 0 && client->settings.incoming_time > 0 && !client->volume->is_read_only &&
	    client_session_status(client->session).epoch == 0)
		incoming_start(&client->incoming, client->session, loop_of(client),
			       client->is_resumed ? 0 : client->settings.incoming_time);
	client->is_connected = true;
	client_session_log_start(client->session);
	on_session_changed(client);
}

static void on_other_signal(struct service *service, int number)
{
	struct client *client = container_of(service, struct client, service);

	log_info("SIG%s asks for a %s", sigabbrev_np(number),
		 number == SIGNAL_RESTART ? "restart" : "forced stop");
	if (number == SIGNAL_RESTART)
		client_ask_restart(client, NULL);
	else
		client_ask_stop(client, true, NULL);
}

/* Starting. */

int client_spare_successor(const struct client *client, int err, const struct error *error)
{
	if (err == 0 || !client->is_successor)
		return err;
	log_warning("%s", error->text);
	return 0;
}

static int plan(struct client *client, struct client_session_settings *settings,
		struct error *error)
{
	int err = security_load(&client->settings.route.security, &client->keyring, error);

	if (err == 0)
		err = client_settings_plan(&client->settings, client->keyring, client->pool_bytes,
					   settings, error);
	if (err == 0 && client->front_end->prepare != NULL)
		err = client->front_end->prepare(client, settings, error);
	if (err == 0 && !id_is_set(&settings->resume))
		err = targets_check_takeover(&client->settings, error);
	if (err < 0)
		return err;
	client->is_resumed = id_is_set(&settings->resume);
	client->size = client->offered_size = settings->resume_size;
	settings->is_takeover &= !client->is_resumed;
	settings->is_successor = client->is_successor;
	settings->defers_lease = client->settings.incoming_time > 0 && settings->resume_epoch == 0;
	if (client->record_path[0] != '\0')
		err = client_session_settings_keep_record(settings, client->record_path, error);
	client->has_record = settings->record != NULL;
	return client_spare_successor(client, err, error);
}

static int start(struct client *client, struct error *error)
{
	static const struct service_events service_events = {.stop = on_stop_signal};
	static const struct client_session_events session_events = {.started = on_session_started,
								    .changed = on_session_changed};
	struct client_session_settings settings = {0};
	int err = service_open(&client->service, &client->settings.service, &service_events, error);

	if (err < 0)
		return err;
	client->service.other_signal = on_other_signal;
	service_catch_signal(&client->service, SIGNAL_RESTART);
	service_catch_signal(&client->service, SIGNAL_FORCE_STOP);
	/* Check the pid file now: by the time it is written, --takeover has ended another lease. */
	err = service_check_pidfile(&client->settings.service, error);
	if (err == 0)
		err = service_listen(&client->service, "client", client_handlers, client, error);
	if (err == 0)
		err = plan(client, &settings, error);
	if (err == 0)
		err = workers_start(&client->workers, settings.queue_count,
				    spin_policy_of(client->settings.poll), error);
	if (err < 0)
		return err;

	struct client_session_world world = {
		.main_loop = loop_of(client),
		.workers = client->workers.loops,
		.state_store = &client->service.state.state_store,
		.events = &session_events,
		.context = client,
	};

	err = client_session_start(&settings, &world, &client->session, error);
	if (err < 0)
		return err;
	client->volume = client_session_volume(client->session);
	if (client->earlier_failure.text[0] != '\0')
		client_session_fail(client->session, -ESTALE, &client->earlier_failure);
	return 0;
}

/* A migration ends the old host's session, but that is no failure unless a user has noticed. */
static bool is_handed_over(const struct client *client)
{
	struct queue_totals totals;

	client_session_sum_io(client->session, &totals);
	return error_has_reason(client->snapshot.last_error, REASON_HANDED_OVER) &&
	       !client->has_failed_to_resume && !client->snapshot.is_dirty &&
	       counter_get(&totals.stats.error_count) == 0;
}

int client_run(struct client *client)
{
	struct error error;

	client->review.run = review;
	client->state_done.run = on_state_done;
	client->claim_timer.expired = on_claim_timer;
	client->force_timer.expired = on_force_timer;
	client->trial.done = on_trial_done;
	client_settings_place(&client->settings);

	int err = start(client, &error);
	bool has_failed = true;

	if (err == 0) {
		loop_run(loop_of(client));
		timer_stop(&client->claim_timer);
		timer_stop(&client->force_timer);
		task_cancel(&client->review);
		client->snapshot = client_session_status(client->session);
		has_failed =
			client->snapshot.state == CLIENT_SESSION_FAILED && !is_handed_over(client);
	}
	finish(client, !has_failed && !keeps_lease(client));
	if (err == 0)
		err = client_session_destroy(client->session, &error);
	if (!has_failed)
		err = 0;
	if (err < 0 && client->service.exit_status == EXIT_OK)
		service_fail(&client->service, &error);
	answer_calls(&client->stop_calls, err < 0 ? &error : NULL);
	workers_stop(&client->workers);
	keyring_destroy(client->keyring);
	return service_close(&client->service);
}
