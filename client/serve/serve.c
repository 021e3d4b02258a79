#include "client/serve/serve.h"

#include <ctype.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/cli/log_output.h"
#include "common/report.h"

static struct serve *serve_of(struct client *client)
{
	return container_of(client, struct serve, client);
}

static struct volume *volume_of(const struct serve *serve)
{
	return client_session_volume(serve->client.session);
}

static void format_uri(char *uri, size_t size, const char *path)
{
	text_copy(uri, size, "nbd+unix:///?socket=");
	for (const unsigned char *next = (const unsigned char *)path; *next != '\0'; next++)
		text_append(uri, size, isalnum(*next) || strchr("/-._~", *next) ? "%c" : "%%%02X",
			    *next);
}

/*
 * With one connection and no time-out the kernel waits through any outage. With several it gives a
 * connection up after -t, so that must be longer than we wait ourselves.
 */
static void log_nbd_client_lines(const struct serve *serve, const char *path)
{
	struct client_session *session = serve->client.session;
	uint64_t seconds =
		min_u64(client_session_status(session).reconnect_timeout / SECOND + 60, 2000000);
	uint32_t sector_bytes = serve->client.settings.sector_bytes ?: SECTOR_SIZE_DEFAULT;
	char block_size[16] = "";

	if (sector_bytes != SECTOR_SIZE_DEFAULT)
		text_format(block_size, sizeof(block_size), " -b %u", sector_bytes);
	sector_size_check(client_session_volume(session), sector_bytes);
	log_info("attach it with: nbd-client -u %s /dev/nbd0%s", shell_word(path).text, block_size);
	if (client_session_volume(session)->queue_count > 1)
		log_info("or, to use every queue: nbd-client -u %s /dev/nbd0%s -C %u -t %u",
			 shell_word(path).text, block_size,
			 client_session_volume(session)->queue_count, (unsigned)seconds);
}

/* Empty for an activated socket that has no name in the file system. */
static const char *socket_path(const struct serve *serve)
{
	return serve->real_socket[0] != '\0' ? serve->real_socket : serve->socket.path;
}

static void find_devices(const struct serve *serve, struct served_devices *found)
{
	struct nbd_peer_list peers = {0};

	if (serve->listener != NULL)
		nbd_listener_list_peers(serve->listener, &peers);
	served_devices_find(&peers, found);
}

/* The steps, and what follows each. An on_*() function takes the outcome and picks the next state.
 */

static int tune(struct serve *serve, struct error *error)
{
	served_devices_tune(&serve->devices);
	return 0;
}

static int grow(struct serve *serve, struct error *error)
{
	served_devices_grow(&serve->devices, serve->old_size, serve->size);
	return 0;
}

static enum serve_state on_devices_changed(struct serve *serve, int result,
					   const struct error *error)
{
	return SERVE_SERVING;
}

static int check_successor(struct serve *serve, struct error *error)
{
	return restart_check_successor(&serve->client, &serve->process, error);
}

static enum serve_state on_successor_checked(struct serve *serve, int result,
					     const struct error *cause)
{
	struct error error = *cause;
	bool is_refused = result < 0 || restart_check_session(&serve->client, &error) < 0;

	restart_requests_answer(&serve->restart, is_refused ? &error : NULL);
	return is_refused ? SERVE_SERVING : SERVE_HANDING_OVER;
}

static int warn_of_stop(struct serve *serve, struct error *error)
{
	served_devices_warn_of_stop(&serve->devices);
	return 0;
}

static enum serve_state on_warned(struct serve *serve, int result, const struct error *error)
{
	return SERVE_STOPPED;
}

/* The state machine. */

static void hand_over(struct serve *serve)
{
	nbd_listener_hand_over(serve->listener, &serve->inheritance.connections,
			       &serve->handed_over);
	serve->listener = NULL;
}

static void stop_listener(struct serve *serve)
{
	nbd_listener_stop(serve->listener, serve->stopped);
	serve->listener = NULL;
}

static const struct state_spec {
	unsigned may_follow;
	/* May be NULL. Runs on the main loop when the state is entered. */
	void (*begin)(struct serve *serve);
	/* May be NULL. The state lasts until the step has run, and then done() picks the next. */
	int (*step)(struct serve *serve, struct error *error);
	enum serve_state (*done)(struct serve *serve, int result, const struct error *error);
} states[SERVE_STATE_COUNT] = {
	/* clang-format off */
	[SERVE_STARTING] = {
		.may_follow = BIT(SERVE_SERVING)},
	[SERVE_SERVING] = {
		.may_follow = BIT(SERVE_TUNING) | BIT(SERVE_GROWING) |
			BIT(SERVE_CHECKING_SUCCESSOR) | BIT(SERVE_WARNING_OF_STOP) |
			BIT(SERVE_STOPPED)},
	[SERVE_TUNING] = {
		.may_follow = BIT(SERVE_SERVING),
		.step = tune, .done = on_devices_changed},
	[SERVE_GROWING] = {
		.may_follow = BIT(SERVE_SERVING),
		.step = grow, .done = on_devices_changed},
	[SERVE_CHECKING_SUCCESSOR] = {
		.may_follow = BIT(SERVE_HANDING_OVER) | BIT(SERVE_SERVING),
		.step = check_successor, .done = on_successor_checked},
	[SERVE_HANDING_OVER] = {
		.begin = hand_over},
	[SERVE_WARNING_OF_STOP] = {
		.may_follow = BIT(SERVE_STOPPED),
		.step = warn_of_stop, .done = on_warned},
	[SERVE_STOPPED] = {
		.begin = stop_listener},
	/* clang-format on */
};

static int run_step(struct blocking_call *call, struct error *error)
{
	struct serve *serve = container_of(call, struct serve, step);

	return states[serve->state].step(serve, error);
}

static void on_step_done(struct blocking_call *call, int result, const struct error *error);

static void enter(struct serve *serve, enum serve_state next)
{
	assert(states[serve->state].may_follow & BIT(next));
	serve->state = next;
	if (states[next].begin != NULL)
		states[next].begin(serve);
	if (states[next].step != NULL)
		blocking_call_start(&serve->step, serve->client.service.main_loop, run_step,
				    on_step_done);
}

/* Called after every event. During a step it does nothing, and the step's end calls it again. */
static void review(struct serve *serve)
{
	struct error refusal;

	if (serve->restart.is_pending && serve->state != SERVE_CHECKING_SUCCESSOR &&
	    restart_check_session(&serve->client, &refusal) < 0)
		restart_requests_answer(&serve->restart, &refusal);
	if (serve->state != SERVE_SERVING)
		return;
	if (serve->stopped != NULL) {
		find_devices(serve, &serve->devices);
		enter(serve, serve->devices.count > 0 ? SERVE_WARNING_OF_STOP : SERVE_STOPPED);
	} else if (serve->untuned.count > 0) {
		serve->devices = serve->untuned;
		serve->untuned.count = 0;
		enter(serve, SERVE_TUNING);
	} else if (serve->restart.is_pending) {
		enter(serve, SERVE_CHECKING_SUCCESSOR);
	} else if (volume_of(serve)->size > serve->size) {
		serve->old_size = serve->size;
		serve->size = volume_of(serve)->size;
		find_devices(serve, &serve->devices);
		enter(serve, SERVE_GROWING);
	}
}

/* Events. */

static void on_step_done(struct blocking_call *call, int result, const struct error *error)
{
	struct serve *serve = container_of(call, struct serve, step);

	enter(serve, states[serve->state].done(serve, result, error));
	review(serve);
}

static void on_new_peers(struct task *task)
{
	struct serve *serve = container_of(task, struct serve, new_peers);

	if (serve->listener == NULL)
		return;
	served_devices_welcome(serve->listener, &serve->untuned);
	review(serve);
}

static void on_handed_over(struct task *task)
{
	struct serve *serve = container_of(task, struct serve, handed_over);

	client_session_announce_restart(serve->client.session, &serve->announced);
}

static void on_announced(struct task *task)
{
	struct serve *serve = container_of(task, struct serve, announced);
	struct client_session_status session = client_session_status(serve->client.session);
	struct serve_inheritance *inheritance = &serve->inheritance;
	struct handover handover;

	/* A failed session must stay failed, and the successor would not know of the failure. */
	if (session.state == CLIENT_SESSION_FAILED) {
		log_error("not restarting: %s", session.last_error->text);
		unix_socket_close(&serve->listening);
		log_flush();
		_exit(EXIT_FAILED);
	}
	/* The signal is blocked, so it stays pending until the successor reads it. */
	if (serve->stopped != NULL)
		kill(getpid(), SIGTERM);
	inheritance->listening_fd = serve->listening.fd;
	inheritance->owns_socket_name = nbd_socket_owns_name(&serve->listening);
	inheritance->export = volume_of(serve)->id;
	inheritance->epoch = session.epoch;
	inheritance->size = serve->size;
	serve_inheritance_pack(inheritance, &handover);
	restart_exec(&serve->client, &serve->process, &handover);
}

static void plan_resume(struct serve *serve, struct client_session_settings *settings)
{
	settings->resume = serve->inheritance.export;
	settings->resume_epoch = serve->inheritance.epoch;
	settings->resume_size = serve->inheritance.size;
	settings->is_takeover = false;
	settings->wait = max_u64(settings->wait, settings->reconnect_timeout);
	/* A stop must still flush what the predecessor has written, and answer what was sent. */
	serve->client.holds_stop = true;
}

/* Checks the socket now: it is created only after --takeover has ended another client's lease. */
static int prepare(struct client *client, struct client_session_settings *settings,
		   struct error *error)
{
	struct serve *serve = serve_of(client);

	if (serve->is_restarted)
		plan_resume(serve, settings);
	return serve->listening.fd >= 0 ? 0 : nbd_socket_check(&serve->socket, error);
}

static void announce_ready(struct serve *serve, bool is_new_socket)
{
	char uri[512];

	if (realpath(serve->socket.path, serve->real_socket) == NULL)
		serve->real_socket[0] = '\0';
	format_uri(uri, sizeof(uri), socket_path(serve));
	log_info("serving %s",
		 socket_path(serve)[0] != '\0' ? uri : "the socket that was passed in");
	if (is_new_socket)
		log_nbd_client_lines(serve, socket_path(serve));
	client_ready(&serve->client, "uri", uri);
	serve->is_ready = !serve->client.is_stopping;
	if (serve->is_ready && serve->is_background)
		process_enter_background(&serve->process);
}

static int start(struct client *client, struct error *error)
{
	struct serve *serve = serve_of(client);
	const struct nbd_peer_list *inherited = &serve->inheritance.connections;
	bool is_new_socket = serve->listening.fd < 0;
	int err = is_new_socket ? nbd_socket_open(&serve->listening, &serve->socket, error) : 0;

	if (err < 0)
		return err;
	serve->size = serve->is_restarted ? serve->inheritance.size : volume_of(serve)->size;
	serve->listener =
		nbd_listener_start(client->service.main_loop, volume_of(serve), &serve->listening);
	nbd_listener_report_new_peers(serve->listener, &serve->new_peers);
	for (unsigned i = 0; i < inherited->count; i++)
		nbd_listener_adopt(serve->listener, inherited->peers[i].fd,
				   &inherited->peers[i].negotiated, i);
	enter(serve, SERVE_SERVING);
	announce_ready(serve, is_new_socket);
	client_release_stop(client);
	review(serve);
	return 0;
}

static void on_session_changed(struct client *client)
{
	review(serve_of(client));
}

static void stop(struct client *client, struct task *stopped)
{
	serve_of(client)->stopped = stopped;
	review(serve_of(client));
}

static void restart(struct client *client, struct control_call *call)
{
	struct serve *serve = serve_of(client);

	restart_requests_add(&serve->restart, call);
	if (serve->state == SERVE_HANDING_OVER)
		restart_requests_answer(&serve->restart, NULL);
	review(serve);
}

static void describe(struct client *client, json_object *report)
{
	struct serve *serve = serve_of(client);
	json_object *list = report_add_list(report, "nbd_devices");
	struct served_devices found;

	report_put_text(report, "socket", socket_path(serve));
	report_put_flag(report, "ready", serve->is_ready && serve->state != SERVE_HANDING_OVER);
	find_devices(serve, &found);
	for (unsigned i = 0; i < found.count; i++)
		report_put_text(report_add_item(list), "device",
				device_path(found.devices[i]).text);
}

int serve_run(struct serve *serve)
{
	static const struct front_end front_end = {
		.pool_bytes = CLIENT_POOL_BYTES_DEFAULT,
		.prepare = prepare,
		.start = start,
		.changed = on_session_changed,
		.describe = describe,
		.stop = stop,
		.restart = restart,
	};

	serve->client.front_end = &front_end;
	serve->new_peers.run = on_new_peers;
	serve->handed_over.run = on_handed_over;
	serve->announced.run = on_announced;

	int status = client_run(&serve->client);

	if (serve->state == SERVE_STARTING)
		unix_socket_close(&serve->listening);
	return status;
}
