#include "client/client.h"

#include <string.h>
#include <unistd.h>

#include "client/session/session.h"
#include "common/base/log.h"

/* How long a stop waits for a server that is away. */
#define STOP_TIMEOUT (10 * SECOND)

static void on_session_stopped(struct task *task)
{
	loop_stop(container_of(task, struct client, session_stopped)->service.main_loop);
}

static void on_front_end_stopped(struct task *task)
{
	struct client *client = container_of(task, struct client, front_end_stopped);

	client->is_serving = false;
	client_session_stop(client->session, client->keeps_lease, &client->session_stopped);
}

static void limit_timeout(struct client *client)
{
	struct client_session_status status = client_session_status(client->session);
	uint64_t now = loop_now(client->service.main_loop);
	uint64_t limit = STOP_TIMEOUT +
			 (status.state == CLIENT_SESSION_RECONNECTING ? now - status.since : 0);

	if (!client->keeps_lease && limit < status.reconnect_timeout)
		client_session_set_reconnect_timeout(client->session, limit);
}

void client_stop(struct client *client)
{
	if (client->is_stopping)
		return;
	client->is_stopping = true;
	timer_stop(&client->held_stop_timer);
	limit_timeout(client);
	if (client->is_serving)
		client->front_end->stop(client, &client->front_end_stopped);
	else
		on_front_end_stopped(&client->front_end_stopped);
}

static void abandon(struct client *client, const char *cause)
{
	struct error error;

	client->is_abandoned = true;
	client_session_fail(client->session,
			    error_set(&error, -EINTR, "%s; check the file system", cause), &error);
	client_stop(client);
}

static void on_held_stop_timer(struct timer *timer)
{
	struct client *client = container_of(timer, struct client, held_stop_timer);

	if (client_session_status(client->session).state == CLIENT_SESSION_STARTING)
		abandon(client, "told to stop while the server is away, so writes may be lost");
}

static void on_stop_asked(struct service *service)
{
	struct client *client = container_of(service, struct client, service);

	if (service->stop_count > 1)
		abandon(client, "told again to stop before all was flushed");
	else if (client->holds_stop && !client->is_stopping)
		timer_start(&client->held_stop_timer, service->main_loop, STOP_TIMEOUT);
	else
		client_stop(client);
}

void client_own_lease(struct client *client)
{
	client->keeps_lease = false;
	if (client->is_stopping)
		limit_timeout(client);
}

void client_release_stop(struct client *client)
{
	client->holds_stop = false;
	if (client->service.stop_count > 0)
		client_stop(client);
}

static void give_up(struct client *client, const struct error *error)
{
	service_fail(&client->service, error);
	client_stop(client);
}

void client_ready(struct client *client, const char *variable, const char *value)
{
	bool starts_command = client->settings.service.run != NULL;
	struct error error;

	if (client->is_stopping)
		return;
	if (starts_command)
		shield_lower(&client->shield);

	int err = service_ready(&client->service, variable, value, &error);

	if (starts_command)
		shield_raise(&client->shield);
	if (err < 0)
		give_up(client, &error);
}

static void show_state(struct client *client)
{
	struct client_session_status status = client_session_status(client->session);
	struct error text = {.text = "connected"};

	if (status.state != CLIENT_SESSION_LIVE)
		text_format(text.text, sizeof(text.text), "%s: %s",
			    status.state == CLIENT_SESSION_FAILED ? "failed" : "reconnecting",
			    status.last_error->text);
	service_show_status(&client->service, text.text);
}

/* `attach HOST EXPORT` is two targets, of which the second leads nowhere. */
static void warn_of_export_as_host(const struct client *client)
{
	struct client_session_status status = client_session_status(client->session);
	const struct target *targets = client->settings.targets;
	const char *name = status.export_name;

	for (unsigned i = 1; i < client->settings.target_count; i++)
		if (!status.paths[i].is_up && targets[i].export_name[0] == '\0' &&
		    strcmp(targets[i].address.host, name) == 0)
			log_warning("'%s' is taken for a second address of the server; if it means "
				    "the export, write %s/%s as one word",
				    name, address_text(&targets[0].address).text, name);
}

static void on_started(void *context, int result, const struct error *cause)
{
	struct client *client = context;
	struct error error = *cause;

	if (result == 0) {
		client->lease_file = client_session_status(client->session).lease_file;
		client_session_log_start(client->session);
		show_state(client);
		warn_of_export_as_host(client);
		client->is_serving = true;
		result = client->front_end->start(client, &error);
	}
	if (result < 0) {
		client->is_serving = false;
		give_up(client, &error);
	}
}

static void on_changed(void *context)
{
	struct client *client = context;

	show_state(client);
	if (client->is_serving && client->front_end->changed != NULL)
		client->front_end->changed(client);
}

void client_set_reconnect_timeout(struct client *client, uint64_t timeout)
{
	client->settings.reconnect_timeout = timeout;
	client_session_set_reconnect_timeout(client->session, timeout);
	if (client->is_serving)
		on_changed(client);
}

static int start(struct client *client, struct error *error)
{
	static const struct service_events service_events = {.stop = on_stop_asked};
	static const struct client_session_events client_session_events = {.started = on_started,
									   .changed = on_changed};
	const struct front_end *front_end = client->front_end;
	struct client_session_settings settings;
	int err = service_open(&client->service, &client->settings.service, &service_events, error);

	/* By the time that it is written, --takeover has ended another client's lease. */
	if (err == 0)
		err = service_check_pidfile(&client->settings.service, error);
	if (err == 0)
		err = service_listen(&client->service, "client", client->handlers, client, error);
	if (err == 0)
		err = security_load(&client->settings.route.security, false, &client->keyring,
				    error);
	if (err == 0)
		err = client_settings_plan(&client->settings, client->keyring,
					   front_end->pool_bytes, &settings, error);
	if (err == 0 && front_end->prepare != NULL)
		err = front_end->prepare(client, &settings, error);
	if (err == 0)
		err = workers_start(&client->workers, settings.queue_count,
				    spin_policy_of(client->settings.poll), error);
	if (err < 0)
		return err;

	struct client_session_world world = {
		.main_loop = client->service.main_loop,
		.workers = client->workers.loops,
		.state_store = &client->service.state.state_store,
		.events = &client_session_events,
		.context = client,
	};

	return client_session_start(&settings, &world, &client->session, error);
}

static void raise_shield(struct client *client)
{
	int err = shield_raise(&client->shield);

	if (err < 0 && client->needs_shield)
		log_warning(
			"cannot shield the client from the OOM killer and from reclaim (%s), so "
			"a shortage of memory may stall the device; give it CAP_SYS_RESOURCE",
			strerror(-err));
}

int client_run(struct client *client)
{
	struct service *service = &client->service;
	struct error error;

	client->front_end_stopped.run = on_front_end_stopped;
	client->session_stopped.run = on_session_stopped;
	client->held_stop_timer.expired = on_held_stop_timer;
	raise_shield(client);
	client_settings_place(&client->settings);
	if (start(client, &error) < 0) {
		service_fail(service, &error);
	} else {
		loop_run(service->main_loop);
		if (client_session_destroy(client->session, &error) < 0 &&
		    service->exit_status == EXIT_OK)
			service_fail(service, &error);
	}
	workers_stop(&client->workers);
	keyring_destroy(client->keyring);
	return service_close(service);
}
