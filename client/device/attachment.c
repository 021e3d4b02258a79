#include "client/device/attachment.h"

#include <stdio.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/log_output.h"
#include "common/report.h"

#define USER_CHECK_INTERVAL (500 * MILLISECOND)
/* In a forced detach, the time that a healthy server gets to flush and free the lease. */
#define FORCE_TIMEOUT SECOND

static struct attachment *attachment_of(struct client *client)
{
	return container_of(client, struct attachment, client);
}

static struct device_text path_of(const struct attachment *attachment)
{
	return device_path(attachment->kdev.device);
}

static uint64_t usable_size(const struct attachment *attachment)
{
	return round_down(attachment->kdev.volume->size, attachment->kdev.sector_bytes);
}

static bool has_session_failed(const struct attachment *attachment)
{
	return client_session_status(attachment->client.session).state == CLIENT_SESSION_FAILED;
}

static void give_up(struct attachment *attachment, const struct error *error)
{
	service_fail(&attachment->client.service, error);
	attachment->is_forced = true;
	client_stop(&attachment->client);
}

/* The steps, and what follows each. An on_*() function takes the outcome and picks the next state.
 */

static enum attachment_state on_bound(struct attachment *attachment, int result,
				      const struct error *error)
{
	struct kernel_device *kdev = &attachment->kdev;

	/* The device must stay for another try, and only our exit frees it without removing it. */
	if (result < 0 && kdev->is_taken_back && kdev->state != NULL) {
		log_error("%s", error->text);
		workers_stop(&attachment->client.workers);
		log_flush();
		_exit(EXIT_FAILED);
	}
	if (kdev->state != NULL) {
		client_own_lease(&attachment->client);
		kdev->device.driver->serve(kdev);
	}
	if (result == 0)
		return ATTACHMENT_PUBLISHING;
	give_up(attachment, error);
	return kdev->state != NULL ? ATTACHMENT_REMOVING : ATTACHMENT_UNBOUND;
}

static void announce_ready(struct attachment *attachment)
{
	struct device_text path = path_of(attachment);

	attachment->is_ready = true;
	log_info("%s %s", attachment->kdev.is_taken_back ? "took back" : "attached", path.text);
	if (!attachment->is_restarted)
		dprintf(STDOUT_FILENO, "%s\n", path.text);
	if (attachment->is_background)
		process_enter_background(&attachment->process);
	client_release_stop(&attachment->client);
}

static enum attachment_state on_published(struct attachment *attachment, int result,
					  const struct error *error)
{
	if (result < 0) {
		give_up(attachment, error);
		return ATTACHMENT_REMOVING;
	}
	attachment->is_published = true;
	attachment->device_size = attachment->requested_size;
	client_ready(&attachment->client, "device", path_of(attachment).text);
	if (!attachment->client.is_stopping)
		announce_ready(attachment);
	return ATTACHMENT_SERVING;
}

static int grow(struct attachment *attachment, struct error *error)
{
	return attachment->kdev.device.driver->grow(&attachment->kdev, attachment->requested_size,
						    error);
}

static enum attachment_state on_grown(struct attachment *attachment, int result,
				      const struct error *error)
{
	if (result < 0) {
		log_warning("%s", error->text);
		return ATTACHMENT_SERVING;
	}
	attachment->device_size = attachment->requested_size;
	log_info("%s has grown to %s", path_of(attachment).text,
		 size_text(attachment->device_size).text);
	return ATTACHMENT_SERVING;
}

static int set_timeout(struct attachment *attachment, struct error *error)
{
	return attachment->kdev.device.driver->update_timeout(&attachment->kdev, error);
}

static enum attachment_state on_timeout_set(struct attachment *attachment, int result,
					    const struct error *error)
{
	if (result < 0)
		log_warning("%s", error->text);
	return ATTACHMENT_SERVING;
}

static int check_successor(struct attachment *attachment, struct error *error)
{
	return restart_check_successor(&attachment->client, &attachment->process, error);
}

static enum attachment_state on_successor_checked(struct attachment *attachment, int result,
						  const struct error *cause)
{
	struct error error = *cause;

	if (result < 0 || restart_check_session(&attachment->client, &error) < 0) {
		restart_requests_answer(&attachment->restart, &error);
		return ATTACHMENT_SERVING;
	}
	restart_requests_answer(&attachment->restart, NULL);
	return ATTACHMENT_SUSPENDING;
}

static enum attachment_state on_removed(struct attachment *attachment, int result,
					const struct error *error)
{
	if (result < 0)
		service_fail(&attachment->client.service, error);
	else
		log_info("detached %s", path_of(attachment).text);
	return ATTACHMENT_RELEASED;
}

static enum attachment_state on_removed_if_unused(struct attachment *attachment, int result,
						  const struct error *error)
{
	if (result != -EBUSY && result != -EAGAIN)
		return on_removed(attachment, result, error);
	if (result == -EBUSY && !attachment->has_logged_user) {
		log_warning("%s, so the stop waits; release it, or use 'detach --force'",
			    error->text);
		attachment->has_logged_user = true;
	}
	timer_start(&attachment->user_timer, attachment->kdev.main_loop, USER_CHECK_INTERVAL);
	return ATTACHMENT_AWAITING_USERS;
}

/* The state machine. */

static void suspend(struct attachment *attachment)
{
	attachment->kdev.device.driver->suspend(&attachment->kdev, &attachment->suspended);
}

static void release(struct attachment *attachment)
{
	struct kernel_device *kdev = &attachment->kdev;

	if (kdev->state != NULL)
		kdev->device.driver->release(kdev, attachment->stopped);
	else
		loop_post(kdev->main_loop, attachment->stopped);
}

static const struct state_spec {
	unsigned may_follow;
	/* May be NULL. Runs on the main loop when the state is entered. */
	void (*begin)(struct attachment *attachment);
	/* May be NULL. The state lasts until the step has run, and then done() picks the next. */
	int (*step)(struct attachment *attachment, struct error *error);
	enum attachment_state (*done)(struct attachment *attachment, int result,
				      const struct error *error);
} states[ATTACHMENT_STATE_COUNT] = {
	/* clang-format off */
	[ATTACHMENT_UNBOUND] = {
		.may_follow = BIT(ATTACHMENT_BINDING) | BIT(ATTACHMENT_RELEASED)},
	[ATTACHMENT_BINDING] = {
		.may_follow = BIT(ATTACHMENT_PUBLISHING) | BIT(ATTACHMENT_UNBOUND) |
			BIT(ATTACHMENT_REMOVING),
		.step = attachment_bind, .done = on_bound},
	[ATTACHMENT_PUBLISHING] = {
		.may_follow = BIT(ATTACHMENT_SERVING) | BIT(ATTACHMENT_REMOVING),
		.step = attachment_publish, .done = on_published},
	[ATTACHMENT_SERVING] = {
		.may_follow = BIT(ATTACHMENT_GROWING) | BIT(ATTACHMENT_SETTING_TIMEOUT) |
			BIT(ATTACHMENT_CHECKING_SUCCESSOR) |
			BIT(ATTACHMENT_REMOVING_IF_UNUSED) | BIT(ATTACHMENT_REMOVING)},
	[ATTACHMENT_GROWING] = {
		.may_follow = BIT(ATTACHMENT_SERVING),
		.step = grow, .done = on_grown},
	[ATTACHMENT_SETTING_TIMEOUT] = {
		.may_follow = BIT(ATTACHMENT_SERVING),
		.step = set_timeout, .done = on_timeout_set},
	[ATTACHMENT_CHECKING_SUCCESSOR] = {
		.may_follow = BIT(ATTACHMENT_SUSPENDING) | BIT(ATTACHMENT_SERVING),
		.step = check_successor, .done = on_successor_checked},
	[ATTACHMENT_SUSPENDING] = {
		.begin = suspend},
	[ATTACHMENT_REMOVING_IF_UNUSED] = {
		.may_follow = BIT(ATTACHMENT_RELEASED) | BIT(ATTACHMENT_AWAITING_USERS),
		.step = attachment_remove_if_unused, .done = on_removed_if_unused},
	[ATTACHMENT_AWAITING_USERS] = {
		.may_follow = BIT(ATTACHMENT_REMOVING_IF_UNUSED) | BIT(ATTACHMENT_REMOVING)},
	[ATTACHMENT_REMOVING] = {
		.may_follow = BIT(ATTACHMENT_RELEASED),
		.step = attachment_remove, .done = on_removed},
	[ATTACHMENT_RELEASED] = {
		.begin = release},
	/* clang-format on */
};

static int run_step(struct blocking_call *call, struct error *error)
{
	struct attachment *attachment = container_of(call, struct attachment, step);

	return states[attachment->state].step(attachment, error);
}

static void on_step_done(struct blocking_call *call, int result, const struct error *error);

static void enter(struct attachment *attachment, enum attachment_state next)
{
	assert(states[attachment->state].may_follow & BIT(next));
	attachment->state = next;
	if (states[next].begin != NULL)
		states[next].begin(attachment);
	if (states[next].step != NULL)
		blocking_call_start(&attachment->step, attachment->kdev.main_loop, run_step,
				    on_step_done);
}

static void review_stop(struct attachment *attachment)
{
	struct error refusal;

	if (attachment->restart.is_pending &&
	    restart_check_session(&attachment->client, &refusal) < 0)
		restart_requests_answer(&attachment->restart, &refusal);
	if (attachment->is_forced || has_session_failed(attachment))
		enter(attachment, ATTACHMENT_REMOVING);
	else if (!timer_is_running(&attachment->user_timer))
		enter(attachment, ATTACHMENT_REMOVING_IF_UNUSED);
}

static void review_serving(struct attachment *attachment)
{
	uint64_t timeout = attachment->client.settings.reconnect_timeout;

	if (attachment->kdev.timeout != timeout) {
		attachment->kdev.timeout = timeout;
		enter(attachment, ATTACHMENT_SETTING_TIMEOUT);
	} else if (attachment->restart.is_pending) {
		enter(attachment, ATTACHMENT_CHECKING_SUCCESSOR);
	} else if (usable_size(attachment) > attachment->requested_size) {
		attachment->requested_size = usable_size(attachment);
		enter(attachment, ATTACHMENT_GROWING);
	}
}

/* Called after every event. During a step it does nothing, and the step's end calls it again. */
static void review(struct attachment *attachment)
{
	enum attachment_state state = attachment->state;

	if (attachment->stopped == NULL && state == ATTACHMENT_SERVING)
		review_serving(attachment);
	else if (state == ATTACHMENT_SERVING || state == ATTACHMENT_AWAITING_USERS)
		review_stop(attachment);
	else if (attachment->stopped != NULL && state == ATTACHMENT_UNBOUND)
		enter(attachment, ATTACHMENT_RELEASED);
}

/* Events. */

static void on_step_done(struct blocking_call *call, int result, const struct error *error)
{
	struct attachment *attachment = container_of(call, struct attachment, step);

	enter(attachment, states[attachment->state].done(attachment, result, error));
	review(attachment);
}

static void on_suspended(struct task *task)
{
	struct attachment *attachment = container_of(task, struct attachment, suspended);

	client_session_announce_restart(attachment->client.session, &attachment->announced);
}

static void on_announced(struct task *task)
{
	struct attachment *attachment = container_of(task, struct attachment, announced);
	const struct kernel_device *kdev = &attachment->kdev;
	struct handover handover = {.lockfile_fd = attachment->lockfile_fd,
				    .socket_count = kdev->socket_count};
	struct error error;

	/* A failed session must stay failed, and the successor would not know of the failure. */
	if (has_session_failed(attachment)) {
		log_error("not restarting: %s",
			  client_session_status(attachment->client.session).last_error->text);
		attachment_remove(attachment, &error);
		log_flush();
		_exit(EXIT_FAILED);
	}
	/* The signal is blocked, so it stays pending until the successor reads it. */
	if (attachment->stopped != NULL)
		kill(getpid(), attachment->is_forced ? SIGNAL_FORCE_DETACH : SIGTERM);
	text_copy(handover.subject, sizeof(handover.subject), path_of(attachment).text);
	memcpy(handover.socket_fds, kdev->socket_fds, sizeof(kdev->socket_fds));
	restart_exec(&attachment->client, &attachment->process, &handover);
}

static void on_user_timer(struct timer *timer)
{
	review(container_of(timer, struct attachment, user_timer));
}

static void stop_by_force(struct attachment *attachment)
{
	attachment->is_forced = true;
	client_stop(&attachment->client);
	review(attachment);
}

static void on_device_ended(struct task *task)
{
	stop_by_force(container_of(task, struct attachment, kdev.ended));
}

static void on_force_timer(struct timer *timer)
{
	struct attachment *attachment = container_of(timer, struct attachment, force_timer);
	struct error error;

	error_set(&error, -ECANCELED,
		  "detached by force, so writes may be lost; check the file system");
	client_session_fail(attachment->client.session, -ECANCELED, &error);
}

static void force_detach(struct client *client)
{
	struct attachment *attachment = attachment_of(client);

	timer_start(&attachment->force_timer, attachment->kdev.main_loop, FORCE_TIMEOUT);
	stop_by_force(attachment);
}

static void restart(struct client *client, struct control_call *call)
{
	struct attachment *attachment = attachment_of(client);

	restart_requests_add(&attachment->restart, call);
	if (attachment->state == ATTACHMENT_SUSPENDING)
		restart_requests_answer(&attachment->restart, NULL);
	review(attachment);
}

static void on_signals(struct watch *watch, unsigned events)
{
	struct attachment *attachment = container_of(watch, struct attachment, signals);
	struct signalfd_siginfo info;

	while (read(attachment->signal_fd, &info, sizeof(info)) == sizeof(info)) {
		bool is_restart = info.ssi_signo == SIGNAL_RESTART;

		log_info("SIG%s asks for a %s", sigabbrev_np((int)info.ssi_signo),
			 is_restart ? "restart" : "forced detach");
		if (is_restart)
			restart(&attachment->client, NULL);
		else
			force_detach(&attachment->client);
	}
}

static int catch_signals(struct attachment *attachment, struct error *error)
{
	sigset_t caught;

	sigemptyset(&caught);
	sigaddset(&caught, SIGNAL_RESTART);
	sigaddset(&caught, SIGNAL_FORCE_DETACH);
	pthread_sigmask(SIG_BLOCK, &caught, NULL);
	attachment->signal_fd = signalfd(-1, &caught, SFD_NONBLOCK | SFD_CLOEXEC);
	if (attachment->signal_fd < 0)
		return error_set(error, -errno, "cannot catch signals: %s; check 'ulimit -n'",
				 strerror(errno));
	watch_start(&attachment->signals, attachment->kdev.main_loop, attachment->signal_fd,
		    POLLIN);
	return 0;
}

static int prepare(struct client *client, struct client_session_settings *settings,
		   struct error *error)
{
	struct attachment *attachment = attachment_of(client);

	attachment->kdev.main_loop = client->service.main_loop;
	attachment->kdev.timeout = settings->reconnect_timeout;

	int err = catch_signals(attachment, error);

	return err < 0 ? err : attachment_plan(attachment, settings, error);
}

static int start(struct client *client, struct error *error)
{
	struct attachment *attachment = attachment_of(client);

	attachment->kdev.volume = client_session_volume(client->session);
	attachment->epoch = client_session_status(client->session).epoch;
	enter(attachment, ATTACHMENT_BINDING);
	return 0;
}

static void on_session_changed(struct client *client)
{
	attachment_of(client)->kdev.is_in_outage =
		client_session_status(client->session).state != CLIENT_SESSION_LIVE;
	review(attachment_of(client));
}

static void describe(struct client *client, json_object *report)
{
	struct attachment *attachment = attachment_of(client);

	report_put_flag(report, "ready",
			attachment->is_ready && attachment->state != ATTACHMENT_SUSPENDING);
	if (!attachment->is_published)
		return;
	report_put_text(report, "device", path_of(attachment).text);
	state_json_put_number(report, "device_size_bytes", attachment->device_size);
	state_json_put_number(report, "sector_bytes", attachment->kdev.sector_bytes);
	if (attachment->linked_name.text[0] != '\0')
		report_put_text(report, "name", attachment->linked_name.text);
}

static void stop(struct client *client, struct task *stopped)
{
	attachment_of(client)->stopped = stopped;
	review(attachment_of(client));
}

/* For a successor that was stopped before it could serve. The device's users would wait forever. */
static void remove_unserved(struct attachment *attachment)
{
	struct error error;

	for (unsigned i = 0; i < attachment->kdev.socket_count; i++)
		fd_close(&attachment->kdev.socket_fds[i]);
	if (attachment_remove(attachment, &error) < 0)
		log_error("%s", error.text);
	else
		log_info("detached %s", path_of(attachment).text);
}

int attachment_run(struct attachment *attachment)
{
	const struct client_settings *settings = &attachment->client.settings;

	attachment->front_end = (struct front_end){
		.pool_bytes = attachment->kdev.device.driver->pool_bytes(
			client_settings_queue_count(settings), settings->queue_depth),
		.prepare = prepare,
		.start = start,
		.changed = on_session_changed,
		.describe = describe,
		.stop = stop,
		.restart = restart,
		.force_detach = force_detach,
	};
	attachment->client.front_end = &attachment->front_end;
	attachment->kdev.ended.run = on_device_ended;
	attachment->suspended.run = on_suspended;
	attachment->announced.run = on_announced;
	attachment->signals.ready = on_signals;
	attachment->user_timer.expired = on_user_timer;
	attachment->force_timer.expired = on_force_timer;

	int status = client_run(&attachment->client);

	if (attachment->is_restarted && attachment->client.is_abandoned &&
	    attachment->stopped == NULL)
		remove_unserved(attachment);
	return status;
}
