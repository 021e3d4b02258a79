#include "client/device/attachment.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/log_output.h"
#include "common/link/rdma/abandoned.h"
#include "common/report.h"

#define USER_CHECK_INTERVAL (500 * MILLISECOND)
/* In a forced detach, the time that a healthy server gets to flush and free the lease. */
#define FORCE_TIMEOUT SECOND

static void advance(struct attachment *attachment);

static struct attachment *attachment_of(struct client *client)
{
	return container_of(client, struct attachment, client);
}

static struct device_text path_of(const struct attachment *attachment)
{
	return device_path(attachment->kdev.device);
}

static void step_work(struct job *job)
{
	struct attachment *attachment = container_of(job, struct attachment, job);

	attachment->step_result = attachment->step->work(attachment, &attachment->step_error);
}

static void step_done(struct job *job)
{
	struct attachment *attachment = container_of(job, struct attachment, job);

	attachment->state =
		attachment->kdev.state != NULL ? ATTACHMENT_SERVING : ATTACHMENT_UNBOUND;
	attachment->step->done(attachment, attachment->step_result, &attachment->step_error);
	advance(attachment);
}

static void take_step(struct attachment *attachment, const struct attachment_step *step)
{
	attachment->state = ATTACHMENT_BUSY;
	attachment->step = step;
	attachment->job = (struct job){.work = step_work, .done = step_done};
	loop_offload(attachment->kdev.main_loop, &attachment->job);
}

static void give_up(struct attachment *attachment, const struct error *error)
{
	service_fail(&attachment->client.service, error);
	attachment->is_forced = true;
	client_stop(&attachment->client);
}

/* For a `restart` command that waits. NULL means that we have come up. */
static void answer(struct attachment *attachment, const struct error *refusal)
{
	struct error error;

	attachment->lockfile.answer_count++;
	text_copy(attachment->lockfile.refusal, sizeof(attachment->lockfile.refusal),
		  refusal != NULL ? refusal->text : "");
	if (refusal != NULL)
		log_warning("not restarting: %s", refusal->text);
	if (lockfile_write(attachment->lockfile_fd, &attachment->lockfile, &error) < 0)
		log_warning("%s", error.text);
}

static void on_published(struct attachment *attachment, int result, const struct error *error)
{
	struct device_text path = path_of(attachment);

	if (result < 0) {
		give_up(attachment, error);
		return;
	}
	attachment->is_published = true;
	attachment->device_size = attachment->size;
	client_ready(&attachment->client, "device", path.text);
	if (attachment->client.is_stopping)
		return;
	log_info("%s %s", attachment->kdev.is_taken_back ? "took back" : "attached", path.text);
	if (!attachment->is_restarted)
		dprintf(STDOUT_FILENO, "%s\n", path.text);
	if (attachment->is_background)
		process_enter_background(&attachment->process);
	answer(attachment, NULL);
	client_release_stop(&attachment->client);
}

static void on_bound(struct attachment *attachment, int result, const struct error *error)
{
	static const struct attachment_step publish = {attachment_publish, on_published};
	struct kernel_device *kdev = &attachment->kdev;

	/* Only our end makes the driver let go of a device without removing it. */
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
	if (result < 0)
		give_up(attachment, error);
	else
		take_step(attachment, &publish);
}

static int grow(struct attachment *attachment, struct error *error)
{
	return attachment->kdev.device.driver->grow(&attachment->kdev, attachment->size, error);
}

static void on_grown(struct attachment *attachment, int result, const struct error *error)
{
	if (result < 0) {
		log_warning("%s", error->text);
		return;
	}
	attachment->device_size = attachment->size;
	log_info("%s has grown to %s", path_of(attachment).text, size_text(attachment->size).text);
}

static int update_timeout(struct attachment *attachment, struct error *error)
{
	return attachment->kdev.device.driver->update_timeout(&attachment->kdev, error);
}

static void on_timeout_updated(struct attachment *attachment, int result, const struct error *error)
{
	if (result < 0)
		log_warning("%s", error->text);
}

/* As flags, which a successor of any release understands. */
static void pass_on_settings(struct attachment *attachment)
{
	uint64_t timeout = attachment->client.settings.reconnect_timeout;
	char text[32] = "forever";

	if (timeout != FOREVER)
		text_format(text, sizeof(text), "%" PRIu64 "ms", timeout / MILLISECOND);
	process_set_option(&attachment->process, "reconnect-timeout", text);
}

/* To the server, the successor is a client that was killed and has come back. */
static void on_suspended(struct task *task)
{
	struct attachment *attachment = container_of(task, struct attachment, suspended);
	struct handover handover = {.lockfile_fd = attachment->lockfile_fd,
				    .handover_fd = attachment->kdev.handover_fd};
	struct error error;

	/* A failure must stay one, and the successor would not know of it. */
	if (client_session_status(attachment->client.session).state == CLIENT_SESSION_FAILED) {
		log_error("not restarting: %s",
			  client_session_status(attachment->client.session).last_error->text);
		attachment_remove(attachment, &error);
		log_flush();
		_exit(EXIT_FAILED);
	}
	if (attachment->stopped != NULL)
		kill(getpid(), attachment->is_forced ? SIGNAL_FORCE_DETACH : SIGTERM);
	text_copy(handover.device, sizeof(handover.device), path_of(attachment).text);
	pass_on_settings(attachment);
	log_info("restarting as %s", attachment->process.binary);
	/*
	 * execve() may cancel the workers' ublk commands before it ends their threads. A request
	 * that one of them then completed would be both reissued and freed, which crashes the
	 * kernel.
	 */
	workers_stop(&attachment->client.workers);
	process_replace(&attachment->process, &handover);
}

static int check_restartable(const struct attachment *attachment, struct error *error)
{
	const struct client *client = &attachment->client;

	if (client->is_stopping)
		return error_set(error, -EBUSY, "the client is stopping; attach again after that");
	if (client->settings.service.run != NULL)
		return error_set(error, -EBUSY,
				 "the client has a --run command; wait for that to end");
	if (client_session_status(client->session).state != CLIENT_SESSION_LIVE)
		return error_set(error, -ENOTCONN,
				 "the client has lost its server; bring that back first");
	if (abandoned_connects_exist())
		return error_set(
			error, -EBUSY,
			"an iWARP connect on another path is unanswered, and a restart would "
			"hold up I/O for as long; bring that path back first");
	return 0;
}

static void on_successor_checked(struct attachment *attachment, int result,
				 const struct error *cause)
{
	struct error error = *cause;

	if (result < 0 || check_restartable(attachment, &error) < 0) {
		answer(attachment, &error);
		return;
	}
	attachment->state = ATTACHMENT_BUSY;
	attachment->kdev.device.driver->suspend(&attachment->kdev, &attachment->suspended);
}

static void on_removed(struct attachment *attachment, int result, const struct error *error)
{
	struct kernel_device *kdev = &attachment->kdev;

	if (result == -EBUSY || result == -EAGAIN) {
		if (result == -EBUSY && !attachment->has_reported_user)
			log_warning("%s, so the stop waits; release it, or use 'detach --force'",
				    error->text);
		attachment->has_reported_user |= result == -EBUSY;
		timer_start(&attachment->user_timer, kdev->main_loop, USER_CHECK_INTERVAL);
		return;
	}
	if (result < 0)
		service_fail(&attachment->client.service, error);
	else
		log_info("detached %s", path_of(attachment).text);
	attachment->state = ATTACHMENT_RELEASED;
	kdev->device.driver->release(kdev, attachment->stopped);
}

static void advance_stop(struct attachment *attachment)
{
	static const struct attachment_step forced = {attachment_remove, on_removed};
	static const struct attachment_step gentle = {attachment_remove_if_unused, on_removed};

	if (attachment->state == ATTACHMENT_UNBOUND) {
		attachment->state = ATTACHMENT_RELEASED;
		loop_post(attachment->kdev.main_loop, attachment->stopped);
	} else if (attachment->is_forced ||
		   client_session_status(attachment->client.session).state ==
			   CLIENT_SESSION_FAILED) {
		take_step(attachment, &forced);
	} else if (!timer_is_running(&attachment->user_timer)) {
		take_step(attachment, &gentle);
	}
}

static uint64_t usable_size(const struct attachment *attachment)
{
	return round_down(attachment->kdev.volume->size, attachment->kdev.sector_bytes);
}

static void advance(struct attachment *attachment)
{
	static const struct attachment_step restart = {attachment_check_successor,
						       on_successor_checked};
	static const struct attachment_step growth = {grow, on_grown};
	static const struct attachment_step new_timeout = {update_timeout, on_timeout_updated};
	uint64_t timeout = attachment->client.settings.reconnect_timeout;
	bool is_serving = attachment->state == ATTACHMENT_SERVING;

	if (attachment->state == ATTACHMENT_BUSY || attachment->state == ATTACHMENT_RELEASED)
		return;
	if (is_serving && attachment->stopped == NULL && attachment->kdev.timeout != timeout) {
		attachment->kdev.timeout = timeout;
		take_step(attachment, &new_timeout);
	} else if (is_serving && attachment->should_restart) {
		attachment->should_restart = false;
		take_step(attachment, &restart);
	} else if (attachment->stopped != NULL) {
		advance_stop(attachment);
	} else if (is_serving && usable_size(attachment) > attachment->size) {
		attachment->size = usable_size(attachment);
		take_step(attachment, &growth);
	}
}

static void on_user_timer(struct timer *timer)
{
	advance(container_of(timer, struct attachment, user_timer));
}

static void stop_by_force(struct attachment *attachment)
{
	attachment->is_forced = true;
	client_stop(&attachment->client);
	advance(attachment);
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

static void on_signals(struct watch *watch, unsigned events)
{
	struct attachment *attachment = container_of(watch, struct attachment, signals);
	struct signalfd_siginfo info;

	while (read(attachment->signal_fd, &info, sizeof(info)) == sizeof(info)) {
		if (info.ssi_signo == SIGNAL_RESTART) {
			attachment->should_restart = true;
			advance(attachment);
		} else {
			timer_start(&attachment->force_timer, watch->loop, FORCE_TIMEOUT);
			stop_by_force(attachment);
		}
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
	static const struct attachment_step bind = {attachment_bind, on_bound};

	attachment_of(client)->kdev.volume = client_session_volume(client->session);
	attachment_of(client)->epoch = client_session_status(client->session).epoch;
	take_step(attachment_of(client), &bind);
	return 0;
}

static void on_session_changed(struct client *client)
{
	advance(attachment_of(client));
}

static void describe(struct client *client, json_object *report)
{
	struct attachment *attachment = attachment_of(client);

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
	advance(attachment_of(client));
}

/* A stop during a restart has ended us before we could serve, and nobody else is going to. */
static void remove_unserved(struct attachment *attachment)
{
	struct error error;

	fd_close(&attachment->kdev.handover_fd);
	if (attachment_remove(attachment, &error) < 0)
		log_error("%s", error.text);
	else
		log_info("detached %s", path_of(attachment).text);
}

int attachment_run(struct attachment *attachment)
{
	attachment->front_end = (struct front_end){
		.pool_bytes = attachment->kdev.device.driver->pool_bytes,
		.prepare = prepare,
		.start = start,
		.changed = on_session_changed,
		.describe = describe,
		.stop = stop,
	};
	attachment->client.front_end = &attachment->front_end;
	attachment->kdev.ended.run = on_device_ended;
	attachment->suspended.run = on_suspended;
	attachment->signals.ready = on_signals;
	attachment->user_timer.expired = on_user_timer;
	attachment->force_timer.expired = on_force_timer;

	int status = client_run(&attachment->client);

	if (attachment->is_restarted && attachment->client.is_abandoned &&
	    attachment->stopped == NULL)
		remove_unserved(attachment);
	return status;
}
